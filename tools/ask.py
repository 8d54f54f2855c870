"""Ask one trained model, or several side by side, a question about a photo.

    python -m tools.ask --ckpt runs/updn-slake-cp photo.jpg "Is the liver healthy?"
    python -m tools.ask --ckpt runs/updn-minicp --ckpt runs/genb-minicp 25 "How many giraffes?"

A model that was trained on precomputed features takes an image id of its data instead of a photo.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import zip_longest
from pathlib import Path

from common import flags
from common.checkpoint import find_checkpoint, load
from common.datasets.dataset import load_dataset
from common.errors import InputError, command, sanitize_text
from common.evaluation.provenance import check_features
from common.evaluation.report import format_grid
from common.runtime.device import select_device
from common.utils.figures import open_figure
from common.utils.shell import get_default_root
from tools.plot.attention import draw_predictions
from tools.prediction import Prediction, encode_photo, load_regions, make_features, predict_answers


def ask(
    ckpt: str | Path,
    photo: str | Path | int,
    question: str,
    root: str | Path | None = None,
    device: str | None = None,
    trust_features: bool = False,
) -> Prediction:
    """Answer `question` about a photo or an image id, with a checkpoint or a run's directory."""
    if not question.strip():
        raise InputError("the question is empty; pass it in quotes, after the photo")
    device_config = select_device(device, "float32")
    checkpoint = load(ckpt)
    if checkpoint.encoder:
        regions = encode_photo(checkpoint.encoder, Path(str(photo)), device)
    else:
        root = Path(root or get_default_root())
        dataset = load_dataset(checkpoint.dataset_name, root)
        check_features(checkpoint, dataset, root, trust_features)
        regions = load_regions(dataset, str(photo))
    checkpoint.network.to(device_config.device)
    features = make_features(checkpoint, regions)
    with device_config.autocast():
        return predict_answers(checkpoint, features, question, regions.boxes)


def print_predictions(names: Sequence[str], predictions: Sequence[Prediction]) -> None:
    columns = []
    for name, prediction in zip(names, predictions):
        cells = [f"{probability:6.1%}  {answer}" for answer, probability in prediction.top.items()]
        columns.append([name, *cells])
    print(format_grid(zip_longest(*columns, fillvalue=""), len(columns)))
    for name, prediction in zip(names, predictions):
        if prediction.unread:
            print(sanitize_text(f"{name} cannot read: {', '.join(prediction.unread)}"))


def run(argv: flags.Argv = None) -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("photo", help="a file, or an image id for a model on precomputed features")
    add("question", help="in quotes")
    add("--ckpt", type=Path, action="append", help="a run's directory or model.pt; may be repeated")
    add("--plot", type=Path, metavar="FILE", help="draw the attention into a .png, .pdf or .svg")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    flags.add_trust_features_flag(parser)
    args = parser.parse_args(argv)
    photo_path = Path(args.photo) if Path(args.photo).is_file() else None
    paths = args.ckpt or [find_checkpoint(None)]  # which raises, and lists the available ones
    names = [str(path) for path in paths]
    with open_figure(args.plot, photo_path) if args.plot else nullcontext() as figure:
        predictions = [
            ask(path, args.photo, args.question, args.root, args.device, args.trust_features)
            for path in paths
        ]
        print_predictions(names, predictions)
        if figure:
            draw_predictions(figure, names, predictions, args.question, photo_path)


def main() -> None:
    command(run)()


if __name__ == "__main__":
    main()
