"""Compare methods over several seeds, beside baselines that never see the image.

Runs what is missing, reuses what is finished in runs/, and prints a Markdown table. A method is a
training script, optionally followed by + and a test-time script; quote it to give either its own
flags. A script is a name, such as genb or rubi, or the path of a .py file that defines run(argv).
Flags that are not listed here, such as --epochs, go to every training script.

    python -m tools.compare --data cpv2 --methods updn genb mine.py "mine.py+tds --bs 64" --seeds 5
"""

import re
import shlex
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from common import flags
from common.datasets.dataset import PreparedDataset, load_dataset
from common.errors import InputError, command, sanitize_text
from common.evaluation.comparison import FinishedRun, build_table
from common.evaluation.comparison_table import check_output_path, format_markdown, write_table
from common.evaluation.run_scores import read_test_answers
from common.runtime.run_directory import TOP_LEVEL_METHODS, get_method_name
from common.runtime.script_process import run_script
from common.storage.migration import RELEASES, read_metrics
from common.utils.shell import REPO_DIRECTORY
from eval import ACCURACY_RULES

SHARED_FLAGS = ("data", "device", "precision", "root")  # passed to every stage
RESERVED_FLAGS = "--out --seed --ckpt --split --data --root --dry-run --help -h".split()
STAGE_MODULES = {"training": "common.train", "test-time": "common.adapt"}  # in the stages' order
# Quoted text and the sign of a number, as in 1e+0, belong to a stage; any other + ends it.
STAGE_PATTERN = re.compile(r"""(?:^|\+)((?:"[^"]*"|'[^']*'|(?<=[\s=eE])\+\d+\b|[^+])*)""")


class Stage(NamedTuple):
    """One command of a method."""

    script: str  # a name or a path, as typed
    arguments: list[str]


def split_words(text: str) -> list[str]:
    """Split as a shell does, but keep backslashes, which separate the parts of a Windows path."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""
    return list(lexer)


def parse_method(method: str) -> list[Stage]:
    """Return the training stage of `method`, and its test-time stage if it has one."""
    stages = []
    for text in STAGE_PATTERN.findall(method):
        try:
            script, *arguments = split_words(text) or [""]
        except ValueError as error:
            raise InputError(f"cannot parse the method {method!r}: {error}") from None
        stages.append(Stage(script, arguments))
    if sorted(stage.script for stage in stages[1:]) == ["prior", "tds"]:  # both run in one pass
        stages[1:] = [Stage("prior", ["--tds", *stages[1].arguments, *stages[2].arguments])]
    if len(stages) > len(STAGE_MODULES) or not all(stage.script for stage in stages):
        raise InputError(
            f"{method!r} is not a method; use TRAINING or TRAINING+TEST_TIME, such as updn+tds"
        )
    return stages


def find_script(script: str) -> Path:
    """Return the file of a built-in method's name, or of a path that ends in .py."""
    paths = {name: REPO_DIRECTORY / f"{name}.py" for name in TOP_LEVEL_METHODS}
    for path in sorted(REPO_DIRECTORY.glob("baselines/*.py")):
        if b"def run(" in path.read_bytes():
            paths[path.stem] = path
    if script in paths:
        return paths[script]
    path = Path(script).expanduser()
    if path.suffix == ".py" and path.is_file():
        return path
    raise InputError(
        f"the method {script!r} does not exist; use one of {', '.join(paths)}, or the path of a "
        ".py file, in quotes of its own if it contains a space or +"
    )


def check_stages(stages: list[Stage]) -> None:
    """Raise if a stage has a reserved flag, or if two scripts would replace each other's runs."""
    paths_by_name: dict[str, Path] = {}
    for stage in stages:
        path = find_script(stage.script).resolve()
        first_path = paths_by_name.setdefault(get_method_name(str(path)), path)
        if first_path != path:
            raise InputError(f"{first_path} and {path} would share run directories; rename one")
        for argument in stage.arguments:
            if argument.split("=")[0] in RESERVED_FLAGS:
                raise InputError(f"{argument} is not allowed in a method; remove it")


def dry_run_method(stages: list[Stage], shared_arguments: list[str]) -> None:
    """Have each stage validate its flags, and check that the stages are in the right order."""
    for stage, (kind, module_name) in zip(stages, STAGE_MODULES.items()):
        argv = [*stage.arguments, *shared_arguments, "--dry-run"]
        if module_name not in run_script(find_script(stage.script), argv).module_names:
            raise InputError(
                f"{stage.script} is not a {kind} method; "
                "use TRAINING or TRAINING+TEST_TIME, such as updn+tds"
            )


def run_stage(stage: Stage, extra_arguments: list[str]) -> Path:
    """Run `stage` unless it is finished, report that on stderr, and return its directory."""
    argv = [*stage.arguments, *extra_arguments]
    print(sanitize_text(shlex.join([stage.script, *argv])), file=sys.stderr, flush=True)
    start_time = time.time()
    directory = run_script(find_script(stage.script), [*argv, "--reuse"]).run_directory
    remarks = read_metrics(directory)["remarks"]
    if (directory / "metrics.json").stat().st_mtime < start_time:
        remarks.insert(0, f"nothing was run: {directory} was finished before")
    for remark in remarks:
        print(f"  {sanitize_text(remark)}", file=sys.stderr)
    return directory


def run_method(
    stages: list[Stage], arguments: list[str], dataset: PreparedDataset, root: Path
) -> FinishedRun:
    """Run each stage with `arguments`, which select one seed, and read the results."""
    directories = [run_stage(stages[0], arguments)]
    for stage in stages[1:]:
        directories.append(run_stage(stage, [f"--ckpt={directories[0] / 'model.pt'}", *arguments]))
    stage_metrics = [read_metrics(directory) for directory in directories]
    test_answers = None
    if dataset.test.annotations:
        test_answers = read_test_answers(directories[-1], dataset, root)
    return FinishedRun(
        directories[-1],
        stage_metrics[-1],
        test_answers,
        seconds=sum(metrics["seconds"] for metrics in stage_metrics),
        release=RELEASES.get(min(metrics["format"] for metrics in stage_metrics)),
    )


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    parser.add_argument(
        "--data", type=flags.parse_dataset_name, default="demo", help="a data set's name"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["updn", "genb", "updn+tds"],
        help="what to compare; differences are from the first",
    )
    parser.add_argument(
        "--seeds",
        type=flags.make_number_type(int, 1, 1000),
        default=3,
        help="the number of seeds, counted from 0",
    )
    parser.add_argument(
        "--rule", choices=ACCURACY_RULES, default="official", help="the accuracy, as in eval.py"
    )
    parser.add_argument("--out", type=Path, help="also write the table to a .md, .csv or .tex file")
    flags.add_device_flags(parser)
    return parser


def get_shared_arguments(args: Namespace) -> list[str]:
    return [f"--{name}={getattr(args, name)}" for name in SHARED_FLAGS if getattr(args, name)]


def run(argv: flags.Argv = None) -> None:
    args, training_arguments = make_parser().parse_known_args(argv)
    shared_arguments = get_shared_arguments(args)

    # Validate everything now, and not after hours of training.
    methods = {method: parse_method(method) for method in args.methods}
    for stages in methods.values():
        stages[0] = Stage(stages[0].script, [*training_arguments, *stages[0].arguments])
    check_stages([stage for stages in methods.values() for stage in stages])
    if args.out:
        check_output_path(args.out)
    dataset = load_dataset(args.data, args.root)  # here, as a child process cannot ask to download
    for stages in methods.values():
        dry_run_method(stages, shared_arguments)

    runs_by_label = defaultdict(list)
    for method, stages in methods.items():
        for seed in range(args.seeds):
            result = run_method(stages, [*shared_arguments, f"--seed={seed}"], dataset, args.root)
            label = f"{method} (from release {result.release})" if result.release else method
            runs_by_label[label].append(result)
    table = build_table(runs_by_label, dataset, args.root, args.rule)
    print(format_markdown(table))
    if args.out:
        write_table(table, args.out)
        print(sanitize_text(f"wrote {args.out}"), file=sys.stderr)


if __name__ == "__main__":
    command(run)()
