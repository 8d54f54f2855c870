"""Draw figures of runs. This needs: pip install ".[plot]"

python -m tools.plot answers RUN... --type "is this a"   # in train, in test, from each run
python -m tools.plot priors RUN... --type "how many"     # mean label and prediction on train
python -m tools.plot question RUN... --id 25014          # top answers and attention
python -m tools.plot bias RUN --id 25014                 # the same for GenB's bias model
python -m tools.plot tradeoff RUN...                     # test against held-out accuracy
python -m tools.plot curves RUN...                       # the logged terms over time
"""

from pathlib import Path

from common import flags
from common.errors import InputError
from common.utils.figures import open_figure
from tools.plot.curves import draw_curves
from tools.plot.distributions import draw_answers, draw_priors
from tools.plot.questions import SPLITS, draw_bias, draw_question
from tools.plot.runs import load_runs
from tools.plot.tradeoff import draw_tradeoff

FIGURES = {
    "answers": draw_answers,
    "priors": draw_priors,
    "question": draw_question,
    "bias": draw_bias,
    "tradeoff": draw_tradeoff,
    "curves": draw_curves,
}


def run(argv: flags.Argv = None) -> None:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("figure", choices=FIGURES, help="what to draw")
    add("runs", type=Path, nargs="+", metavar="RUN", help="the runs' directories")
    add("--labels", nargs="+", help="a label for each run; runs with the same label are pooled")
    add("--type", help="for answers and priors: a question type (default: the most frequent)")
    add("--id", help="for question and bias: a question id (default: the split's first)")
    add("--split", choices=SPLITS, help="the question's split (default: the first that has --id)")
    add("--photo", type=Path, help="for question and bias: the question's image")
    add("--out", type=Path, help="a .png, .pdf or .svg file (default: runs/FIGURE.png)")
    parser.reject_flags(
        "type",
        "except for answers and priors",
        lambda args: args.figure not in ("answers", "priors"),
    )
    parser.reject_flags(
        "id split photo",
        "except for question and bias",
        lambda args: args.figure not in ("question", "bias"),
    )
    args = parser.parse_args(argv)
    if args.labels and len(args.labels) != len(args.runs):
        parser.error(f"--labels needs {len(args.runs)} names, one for each run")
    if args.figure == "bias" and len(args.runs) > 1:
        parser.error(f"bias draws one run, not {len(args.runs)}")
    runs = load_runs(args.runs, args.root, args.labels)
    for plotted_run in runs:
        if not plotted_run.is_finished and args.figure != "curves":
            raise InputError(
                f"{plotted_run.directory} is not finished; draw its curves, or run it to the end"
            )
    with open_figure(args.out or Path("runs", f"{args.figure}.png"), args.photo) as figure:
        FIGURES[args.figure](figure, runs, args)
