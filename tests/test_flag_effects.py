"""Every flag of every command changes the result, or is listed with the reason why it must not.

The flags are read from each command's parser, so a new flag fails until it has a line in CASES.
A result is weights, answers, prepared data, printed scores or image bytes, never recorded flags.
"""

import argparse
import hashlib
import io
import pickle
import re
import shlex
import shutil
import tempfile
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from conftest import (
    IMAGE_COUNT,
    REPO,
    Trace,
    make_tiny_features,
    make_tiny_split,
    read_json,
    run_command,
    write_features,
    write_json,
    write_raw_files,
)
from raw_files import install_fake_encoder, make_photo_bytes

from common import checkpoint
from common.datasets.dataset import load_dataset
from tools.bench import commands, steps


class Case(NamedTuple):
    """Compares the run with `arguments` appended against the run without them."""

    arguments: str | None  # None if the flag cannot be compared that way
    context: str = ""  # further arguments of both runs
    invariant: str = ""  # the reason why the result must not change
    base: str | None = None  # replaces the command's BASE_ARGUMENTS in both runs
    replace: str = ""  # `arguments` replace this text instead of being appended


# Each run has a working directory inside the `workspace` fixture, so inputs are under "../".
TRAINING_BASE = "--data tiny --epochs 1 --bs 64 --lr 0.02 --hidden 8 --embed 6"
ADAPTATION_BASE = "--ckpt ../trained --bs 32"
TRAINING_CASES = {
    "--data": Case("--data other"),
    "--epochs": Case("--epochs 2"),
    "--lr": Case("--lr 0.01"),
    "--clip": Case("--clip 0.001"),
    "--hidden": Case("--hidden 12"),
    "--embed": Case("--embed 4"),
    "--length": Case("--length 3"),
    "--holdout": Case("--holdout 0.3"),
    "--backbone": Case("--backbone san"),
    "--cuda-graph": Case(None, invariant="needs a GPU; see test_cuda_graph.py"),
    "--pretrained": Case(
        "--pretrained ../bert1",
        base="--data tiny --epochs 1 --bs 128 --backbone lxmert --pretrained ../bert0",
    ),
}
ROOT_CASE = {"--root": Case("--root ../data_copy", invariant="a copy of the data is equivalent")}
DEVICE_CASE = {"--device": Case("--device cpu", invariant="selects only the hardware")}
OUTPUT_CASE = {"--out": Case("--out output", invariant="selects only the output directory")}
PRECISION_CASE = {"--precision": Case("--precision bfloat16")}
TRUST_CASE = {"--trust-features": Case(None, invariant="only skips a check; see test_provenance")}
TIED_PRECISION_CASE = {"--precision": Case("--precision bfloat16", "--ckpt ../tied.pt")}
RUN_CASES = {
    **ROOT_CASE,
    **DEVICE_CASE,
    **OUTPUT_CASE,
    **PRECISION_CASE,
    "--bs": Case("--bs 24"),
    "--seed": Case("--seed 1"),
    "--deterministic": Case("--deterministic", invariant="a CPU is always deterministic"),
    "--reuse": Case("--reuse", invariant="only permits reusing a stored run; see test_reuse.py"),
    "--dry-run": Case(None, invariant="produces no result; see test_dry_run_writes_no_file"),
}
TRAINING_CASES |= RUN_CASES
GENB_CASES = {
    **TRAINING_CASES,
    "--recipe": Case("--recipe paper"),
    "--no-gan": Case("--no-gan"),
    "--no-distill": Case("--no-distill"),
    "--distill-weight": Case("--distill-weight 1"),
    "--bce-weight": Case("--bce-weight 0"),
    "--debias-input": Case("--debias-input noise"),
    "--disc-lr": Case("--disc-lr 0.001"),
}
INFERENCE_CASES = {
    **TRUST_CASE,
    **RUN_CASES,
    "--ckpt": Case("--ckpt ../undertrained"),
    "--data": Case("--data other"),
    "--split": Case("--split heldout"),
}
ADAPTATION_CASES = {
    **INFERENCE_CASES,
    "--lr": Case("--lr 0.05"),
    "--classifier-only": Case("--classifier-only"),
}
ANNOTATED_RESULTS = "--results ../trained/results.json --annotations ../raw/test_annotations.json"
QUESTION_PLOT = "question ../trained"

CASES = {
    "updn": TRAINING_CASES,
    "genb": GENB_CASES,
    "baselines.lmh": TRAINING_CASES,
    "baselines.rubi": {**TRAINING_CASES, "--loss": Case("--loss bce")},
    "baselines.gge": {**TRAINING_CASES, "--variant": Case("--variant d")},
    "baselines.genb_variants": {
        **GENB_CASES,
        "--bias-model": Case("--bias-model question"),
        "--loss": Case("--loss rubi"),
    },
    "tds": {
        **ADAPTATION_CASES,
        "--alpha": Case("--alpha 1"),
        "--without": Case("--without entropy-filter"),
        "--entropy-weight": Case("--entropy-weight 0", "--alpha 1"),
        "--debias-weight": Case("--debias-weight 0", "--alpha 1"),
    },
    "baselines.prior": {
        **INFERENCE_CASES,
        "--tds": Case("--tds"),
        "--lr": Case("--lr 0.05", "--tds"),
        "--alpha": Case("--alpha 1", "--tds"),
        "--without": Case("--without entropy-filter", "--tds"),
        "--classifier-only": Case("--classifier-only", "--tds"),
        "--entropy-weight": Case("--entropy-weight 0", "--tds --alpha 1"),
        "--debias-weight": Case("--debias-weight 0", "--tds --alpha 1"),
    },
    "baselines.cotta": ADAPTATION_CASES,
    "baselines.eta": ADAPTATION_CASES,
    "baselines.tent": ADAPTATION_CASES,
    "baselines.tpt": ADAPTATION_CASES,
    "baselines.lame": {
        **INFERENCE_CASES,
        **TIED_PRECISION_CASE,
        "--ckpt": Case("--ckpt ../trained"),
    },
    "baselines.adjust": {
        **INFERENCE_CASES,
        **TIED_PRECISION_CASE,
        "--tau": Case("--tau 2"),
        "--bs": Case("--bs 24", invariant="each question is answered independently"),
        "--seed": Case("--seed 1", invariant="only reorders independently answered questions"),
    },
    "data": {
        "name": Case("renamed", replace="prepared", invariant="only names the data set"),
        "--root": Case("--root output", invariant="selects only the output directory"),
        "--from": Case("--from ../raw_other"),
        "--train": Case("--train ../extra.csv"),
        "--test": Case("--test ../extra.csv"),
        "--val": Case("--val ../extra.csv"),
        "--features": Case("--features ../raw_other/features.h5"),
        "--images": Case("--images ../photos"),
        "--fields": Case("--fields answer=alternative", "--train ../extra.csv --test ../extra.csv"),
        "--encoder": Case("--encoder other", "--images ../photos"),
        "--device": Case("--device cpu", "--images ../photos", "selects only the hardware"),
        "--skip-missing": Case("--skip-missing", "--test ../missing_image.csv"),
        "--regions": Case("--regions 2"),
        "--scale": Case("--scale 3"),
        "--min-count": Case("--min-count 30"),
        "--mirror": Case(None, invariant="serves the same files from another URL"),
    },
    "eval": {
        **TRUST_CASE,
        **ROOT_CASE,
        **DEVICE_CASE,
        **TIED_PRECISION_CASE,
        "--ckpt": Case("--ckpt ../undertrained"),
        "--data": Case("--data other"),
        "--split": Case("--split heldout"),
        "--rule": Case("--rule any", "--ckpt ../undertrained"),
        "--json": Case("--json"),
        "--out": Case("--out answers.csv", invariant="writes a file; the scores are the same"),
        "--results": Case("--results ../undertrained/results.json", base=ANNOTATED_RESULTS),
        "--annotations": Case("--annotations ../relabeled.json", base=ANNOTATED_RESULTS),
        "--fields": Case(
            "--fields prediction=guess",
            "--results ../guesses.json --fields prediction=answer",
            base=ANNOTATED_RESULTS,
        ),
    },
    "tools.ask": {
        **TRUST_CASE,
        **ROOT_CASE,
        **DEVICE_CASE,
        "photo": Case("4", replace="3"),
        "question": Case("How many dogs", replace="Is the dog wet"),
        "--ckpt": Case("../undertrained", replace="../trained"),
        "--plot": Case("--plot attention.png"),
    },
    "tools.bench": {
        **DEVICE_CASE,
        **PRECISION_CASE,
        "--root": Case(None, invariant="is rejected, because the benchmark generates its data"),
        "--parts": Case("--parts papers"),
        "--questions": Case("--questions 100"),
        "--width": Case("--width 8"),
        "--hidden": Case("--hidden 8"),
        "--rounds": Case("--rounds 1"),
    },
    "tools.compare": {
        **ROOT_CASE,
        **DEVICE_CASE,
        **PRECISION_CASE,
        "--data": Case("--data other"),
        "--methods": Case("--methods lmh"),
        "--seeds": Case("--seeds 2"),
        "--rule": Case("--rule any", invariant="rescores only the table; see test_compare.py"),
        "--out": Case("--out table.md", invariant="only writes the table to a file"),
    },
    "tools.import_checkpoint": {
        **ROOT_CASE,
        **DEVICE_CASE,
        **OUTPUT_CASE,
        **PRECISION_CASE,
        "authors": Case("tds", replace="genb"),
        "ckpt": Case("../released1.pth", replace="../released0.pth"),
        "--words": Case("--words ../words_reversed.pkl"),
        "--answers": Case("--answers ../answers_reversed.pkl"),
        "--data": Case("--data unprepared"),
    },
    "tools.plot": {
        **ROOT_CASE,
        "figure": Case("curves", replace="answers"),
        "runs": Case("../undertrained", replace="../trained"),
        "--labels": Case("--labels renamed"),
        "--type": Case("--type 'how many'", "--type 'is the'"),
        "--id": Case("--id 2001", base=QUESTION_PLOT),
        "--split": Case("--split train", base=QUESTION_PLOT),
        "--photo": Case("--photo ../photo.png", base=QUESTION_PLOT),
        "--out": Case("--out output.png", invariant="selects only the output file"),
    },
    "tools.shift": {
        **ROOT_CASE,
        "--data": Case("--data wide"),
        "--name": Case("--name renamed", invariant="only names the data set"),
        "--seed": Case("--seed 1"),
        "--minority": Case("--minority 0.2"),
    },
}
BASE_ARGUMENTS = {
    **{command: TRAINING_BASE for command in CASES if "--epochs" in CASES[command]},
    **{command: ADAPTATION_BASE for command in CASES if "--split" in CASES[command]},
    "baselines.lame": "--ckpt ../undertrained --bs 8",
    "data": "prepared --from ../raw --root data",
    "eval": "--ckpt ../trained",
    "tools.ask": "3 'Is the dog wet?' --ckpt ../trained",
    "tools.bench": "--parts small commands",
    "tools.compare": f"{TRAINING_BASE} --methods updn --seeds 1",
    "tools.import_checkpoint": (
        "genb ../released0.pth --words ../words.pkl --answers ../answers.pkl --data wide"
    ),
    "tools.plot": "answers ../trained",
    "tools.shift": "--data other --name shifted",
}


def find_commands():
    paths = [*REPO.glob("*.py"), *REPO.glob("baselines/*.py"), *REPO.glob("tools/**/*.py")]
    scripts = [path for path in paths if '__name__ == "__main__"' in path.read_text()]
    modules = [".".join(path.relative_to(REPO).with_suffix("").parts) for path in scripts]
    return sorted(module.removesuffix(".__main__") for module in modules)


def capture_parser(command):
    """Return the command's parser, and stop the command before it parses."""
    parse_patch = patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with parse_patch as parse_mock, pytest.raises(SystemExit):
        run_command(command)
    return parse_mock.call_args.args[0]


def write_datasets():
    """Prepare "other" and "wide", which have enough question types for tools.shift."""
    wide_features = np.random.RandomState(0).rand(IMAGE_COUNT, 3, 32)
    for name, features, type_count in (
        ("other", make_tiny_features()[::-1], 5),
        ("wide", wide_features, 4),
    ):
        directory = write_raw_files(Path(f"raw_{name}"))
        write_features(directory / "features.h5", features)
        annotations = read_json(directory / "train_annotations.json")
        for index, annotation in enumerate(annotations):
            annotation["question_type"] += "." * (index % type_count)
        write_json(directory / "train_annotations.json", annotations)
        run_command("data", name, "--from", directory, "--root", "data")


def write_tables():
    header = "question_id,image_id,question,answer,alternative\n"
    rows = "1,1,Is it dry?,yes,no\n2,2,Is it dry?,no,yes\n"
    Path("extra.csv").write_text(header + rows)
    Path("missing_image.csv").write_text(header + rows + "3,999,Is it dry?,no,yes\n")
    results = read_json("trained/results.json")
    write_json("guesses.json", [result | {"guess": "yes"} for result in results])
    _, annotations = make_tiny_split(range(2000, 2065))
    for annotation in annotations:
        annotation["answers"] = [{"answer": "yes"}] * 10
    write_json("relabeled.json", annotations)


def write_checkpoints():
    run_command("updn", *TRAINING_BASE.split(), "--root", "data", "--out", "undertrained")
    model = checkpoint.load(Path("trained/model.pt"))
    model.network.classifier[2].bias.data -= 4096  # bfloat16 rounds these logits to ties
    model.save(Path("tied.pt"))
    released_weights = Trace("genb").get_original_state_dict("init/target/")
    torch.save(released_weights, "released0.pth")
    torch.save({name: 2 * value for name, value in released_weights.items()}, "released1.pth")
    words = "is the dog cat man wet how many dogs cats mans are there what color 's hat a b c"
    answers = "yes no 1 2 red blue a b c d e"
    for name, text in (("words", words), ("answers", answers)):
        Path(f"{name}.pkl").write_bytes(pickle.dumps(text.split()))
        Path(f"{name}_reversed.pkl").write_bytes(pickle.dumps(text.split()[::-1]))


@pytest.fixture(scope="module")
def workspace(shared_directory, tmp_path_factory):
    """A directory with every input that CASES names, except those that need an extra."""
    directory = tmp_path_factory.mktemp("flag_effects")
    with chdir(directory), patch.object(torch.cuda, "is_available", return_value=False):
        shutil.copytree(shared_directory / "updn", "trained")
        shutil.copytree(shared_directory / "raw", "raw")
        shutil.copytree(shared_directory / "data", "data")
        write_datasets()
        shutil.copytree("data", "data_copy")
        write_tables()
        write_checkpoints()
        Path("photos").mkdir()
        for image_id in range(IMAGE_COUNT):
            Path(f"photos/{image_id}.jpg").write_bytes(make_photo_bytes(image_id))
    return directory


@cache
def write_bert_models(workspace):
    transformers = pytest.importorskip("transformers")
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] is the dog wet ?".split()
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=8,
        intermediate_size=16,
        num_attention_heads=2,
        num_hidden_layers=1,
    )
    for name in ("bert0", "bert1"):
        transformers.BertModel(config).save_pretrained(workspace / name)
        (workspace / name / "vocab.txt").write_text("\n".join(tokens))


def run_and_capture(command, arguments):
    """Return the command's standard output."""
    with redirect_stdout(io.StringIO()) as output:
        run_command(command, *arguments)
    return output.getvalue()


def hash_tensors(tensors):
    contents = [tensor.numpy().tobytes() for tensor in tensors if tensor is not None]
    return hashlib.sha256(b"".join(contents)).hexdigest()


def collect_models(command, arguments):
    run_command(command, *arguments)
    results = []
    for path in Path().rglob("model.pt"):
        model = checkpoint.load(path)
        tensors = [*model.network.state_dict().values(), model.offsets]
        if command == "tools.import_checkpoint":  # it computes these, and writes no answers
            results.append(hash_tensors([*tensors, model.prior, model.answer_frequencies]))
        else:
            results.append(hash_tensors(tensors) + path.with_name("results.json").read_text())
    return sorted(results)


def collect_dataset(command, arguments):
    parsed = capture_parser(command).parse_args(arguments)
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_fake_encoder(monkeypatch)
        try:
            run_command(command, *arguments)
        except SystemExit as error:
            if "--skip-missing" not in str(error):
                raise
            return ["rejected: missing images"]
    dataset = load_dataset(parsed.name, parsed.root)
    result = [dataset.scale, dataset.min_count, dataset.features.get_by_id("1").tolist()]
    for split in filter(None, (dataset.train, dataset.test, dataset.val)):
        result.append(
            [split.ids.tolist(), split.questions.tolist(), split.annotations.references.tolist()]
        )
    return result


def collect_scores(command, arguments):
    """The printed lines, without those that repeat a flag's value."""
    lines = run_and_capture(command, arguments).splitlines()
    markers = ("../", "answers.csv", "is scored by", "saved ")
    scores = [line for line in lines if not any(marker in line for marker in markers)]
    if "--json" not in arguments:
        scores = [[word for word in line.split() if word[0].isdigit()] for line in scores]
    return scores + [hashlib.sha256(path.read_bytes()).digest() for path in Path().rglob("*.png")]


def collect_benchmark_requests(command, arguments):
    """The measurements that the benchmark requests, none of which is executed."""
    measure = Mock(side_effect=lambda variants, _: [steps.Measurement(1, 0)] * len(variants))
    time_command = Mock(return_value=commands.Timing(0, 1, (0, 0)))
    prepare = Mock(return_value=1)
    with (
        patch.multiple(steps, measure_variants=measure, write_inputs=Mock()),
        patch.multiple(commands, time_in_new_process=time_command, prepare_dataset=prepare),
    ):
        run_command(command, *arguments)
    requests = repr([mock.call_args_list for mock in (measure, time_command, prepare)])
    return re.sub(r"Path\(.*?\)| at 0x\w+", "", requests)


COLLECTORS = {
    "data": collect_dataset,
    "eval": collect_scores,
    "tools.ask": collect_scores,
    "tools.bench": collect_benchmark_requests,
    "tools.plot": collect_scores,
    "tools.shift": collect_dataset,
}


@cache
def compute_result(workspace, command, *arguments):
    collect_result = COLLECTORS.get(command, collect_models)
    with chdir(tempfile.mkdtemp(dir=workspace)):
        result = collect_result(command, list(arguments))
    assert result, f"{command} {shlex.join(arguments)} produced no result"
    return result


def test_every_command_has_cases():
    assert find_commands() == sorted(CASES)


@pytest.mark.parametrize("command", CASES)
def test_every_flag_has_a_case(command):
    actions = capture_parser(command)._actions
    flags = {max(action.option_strings, key=len, default=action.dest) for action in actions}
    assert flags - {"--help"} == set(CASES[command])
    for flag, case in CASES[command].items():
        assert case.arguments or case.invariant, f"{flag} needs arguments or an invariant"


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (command, flag)
        for command in CASES
        for flag in CASES[command]
        if CASES[command][flag].arguments
    ],
)
def test_flag_changes_the_result_unless_invariant(workspace, monkeypatch, command, flag):
    monkeypatch.setenv("VQA_DATA", str(workspace / "data"))
    if flag == "--pretrained":
        write_bert_models(workspace)
    if command == "tools.plot" or flag == "--plot":
        image_module = pytest.importorskip("matplotlib.image")
        image_module.imsave(workspace / "photo.png", np.zeros((48, 64, 3)))
    case = CASES[command][flag]
    before = f"{case.base or BASE_ARGUMENTS[command]} {case.context}"
    if case.replace:
        after = before.replace(case.replace, case.arguments)
    else:
        after = f"{before} {case.arguments}"
    reference = compute_result(workspace, command, *shlex.split(before))
    result = compute_result(workspace, command, *shlex.split(after))
    if case.invariant:
        assert result == reference, f"{flag} must not change the result: {case.invariant}"
    else:
        assert result != reference, f"{flag} has no effect on {command}"


@pytest.mark.parametrize("command", [name for name in CASES if "--dry-run" in CASES[name]])
def test_dry_run_writes_no_file(workspace, monkeypatch, command):
    monkeypatch.setenv("VQA_DATA", str(workspace / "data"))
    monkeypatch.chdir(tempfile.mkdtemp(dir=workspace))
    run_command(command, *shlex.split(BASE_ARGUMENTS[command]), "--dry-run")
    assert list(Path().iterdir()) == []
