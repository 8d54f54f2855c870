"""Convert an UpDn checkpoint that GenB's or TDS's authors released into a model.pt.

Their files hold no word or answer list, so this needs the pickles that the model was trained with.

    python -m tools.import_checkpoint genb model.pth --words dictionary.pkl \\
        --answers trainval_label2ans.pkl --data cpv2
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from common import checkpoint, flags
from common.checkpoint import Checkpoint
from common.datasets.dataset import is_prepared, load_dataset
from common.errors import InputError, command
from common.evaluation.evaluator import Evaluator
from common.evaluation.provenance import record_training_data
from common.evaluation.report import format_score_table
from common.fast import accelerate
from common.runtime.device import DeviceConfig, select_device
from common.storage.safe_pickle import read_pickle
from common.utils.shell import format_command

PARAMETER_RENAMES = {  # a substring of a released parameter's name -> its replacement
    "w_emb.emb.": "embedding.",
    "q_emb.rnn.": "gru.",
    "v_att.v_proj.main.0.": "key.0.",
    "v_att.q_proj.main.0.": "query.0.",
    "v_att.linear.": "score.",
    "v_net.main.0.": "image.0.",
    "q_net.main.0.": "question.0.",
    "classifier.main.0.": "classifier.0.0.",
    "classifier.main.3.": "classifier.2.",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
# The published test accuracies, converted to the official rule and rounded.
PUBLISHED_ACCURACIES = {"genb-cpv2": 59, "genb-cpv1": 63, "tds-cpv2": 40, "tds-cpv1": 38}


def convert_parameter_name(name: str) -> str:
    name = name.removeprefix("module.")
    for substring, replacement in PARAMETER_RENAMES.items():
        name = name.replace(substring, replacement)
    return name


def read_string_list(path: Path) -> list[str]:
    """Read a pickled list of strings, a dict from string to index, or a (dict, list) pair."""
    content = read_pickle(path)
    if isinstance(content, list | tuple) and len(content) == 2 and isinstance(content[0], dict):
        content = content[1]
    if isinstance(content, dict) and all(type(index) is int for index in content.values()):
        content = sorted(content, key=content.__getitem__)
    if not isinstance(content, list) or not all(isinstance(item, str) for item in content):
        raise InputError(f"{path} is not a list of words or answers; pass the authors' pickle")
    return content


def check_list_length(path: Path, flag_name: str, expected_count: int, items: list[str]) -> None:
    if len(items) != expected_count:
        raise InputError(
            f"{path} has {expected_count:,} {flag_name}, but --{flag_name} lists {len(items):,}; "
            "use the pickle that it was trained with"
        )


def convert_checkpoint(args: Namespace) -> Checkpoint:
    vocabulary = read_string_list(args.words)
    answers = read_string_list(args.answers)
    content = checkpoint.read_checkpoint_file(args.ckpt, "pass the authors' model.pth")
    try:
        state_dict = {
            convert_parameter_name(name): torch.tensor(np.asarray(value))
            for name, value in content.get("model_state", content).items()
        }
        hidden, feature_dim = state_dict[convert_parameter_name("key.0.weight_v")].shape
        num_embeddings, embed = state_dict["embedding.weight"].shape
        check_list_length(args.ckpt, "words", num_embeddings - 1, vocabulary)  # one row is padding
        check_list_length(args.ckpt, "answers", len(state_dict["classifier.2.bias"]), answers)
        architecture = {"backbone": "updn", "width": feature_dim, "hidden": hidden, "embed": embed}
        network = checkpoint.build_network(architecture, len(vocabulary), len(answers))
        network.load_state_dict(state_dict)
    except AttributeError, KeyError, TypeError, ValueError, RuntimeError:
        raise InputError(
            f"{args.ckpt} is not the authors' UpDn; pass model.pth, not genb.pth"
        ) from None
    return Checkpoint(
        network,
        architecture,
        vocabulary,
        answers,
        tokenizer_rule=args.authors,
        dataset_name=args.data,
        holdout=0,
        lineage=f"imported {args.authors}",
    )


def evaluate_and_record(model: Checkpoint, device_config: DeviceConfig, root: Path) -> None:
    """Print the test score of `model`, and record its priors and its training data in it."""
    dataset = load_dataset(model.dataset_name, root)
    accelerate(model.network)
    evaluator = Evaluator(model, dataset, device_config, root)
    evaluator.preload_splits("train", "test")
    print(format_score_table([("test", evaluator.evaluate("test"))]))
    evaluator.record_priors(evaluator.splits["train"])
    record_training_data(model, dataset, evaluator.splits["train"])


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    parser.add_argument(
        "authors", choices=("genb", "tds"), help="who released it, which selects the tokenizer"
    )
    parser.add_argument("ckpt", type=Path, help="their model.pth")
    parser.add_argument("--words", type=Path, required=True, help="dictionary.pkl")
    parser.add_argument(
        "--answers", type=Path, required=True, help="*_label2ans.pkl or *_ans2label.pkl"
    )
    parser.add_argument(
        "--data", type=flags.parse_dataset_name, default="cpv2", help="what it was trained on"
    )
    parser.add_argument(
        "--out", type=Path, help="a directory for model.pt (default: runs/imported-AUTHORS-DATA)"
    )
    flags.add_device_flags(parser)
    return parser


def run(argv: flags.Argv = None) -> None:
    args = make_parser().parse_args(argv)
    device_config = select_device(args.device, args.precision)
    model_name = f"{args.authors}-{args.data}"
    output_directory = args.out or Path("runs", f"imported-{model_name}")
    output_path = output_directory / "model.pt"
    if output_path.exists():
        raise InputError(f"{output_path} already exists; choose another --out, or delete it")
    model = convert_checkpoint(args)
    if is_prepared(args.data, args.root):
        evaluate_and_record(model, device_config, args.root)
        remark = ""
    else:
        remark = f", unscored since {args.data} is not prepared"
    model.save(output_path)
    print(f"saved {output_path}{remark}")
    if model_name in PUBLISHED_ACCURACIES:
        expected = f"about {PUBLISHED_ACCURACIES[model_name]}"
    else:
        expected = "its own test score"
    print(f"Expect {expected}. Far less means that the pickles are not in their training's order.")
    print("next:", format_command("eval", "--ckpt", output_path, root=args.root))


if __name__ == "__main__":
    command(run)()
