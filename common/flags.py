"""The argument parser, and the flags that the commands share."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from backbones import BACKBONES, BERT
from common.utils.shell import get_default_root
from data import HOLDOUT_FRACTION

Argv = Sequence[str] | None
Condition = Callable[[argparse.Namespace], object]


class _HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Shows the default of each flag that takes a value and has one."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default in (None, []) or action.nargs == 0:
            return action.help
        return super()._get_help_string(action)


class _Rejection(NamedTuple):
    flag: str
    description: str
    condition: Condition


class Parser(argparse.ArgumentParser):
    """Reports errors in one line, and records which flags the user passed explicitly."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=_HelpFormatter, allow_abbrev=False
        )
        self.explicit_flags: set[str] = set()
        # A method may set this to edit the defaults on small data, given the steps per epoch.
        self.adjust_small_data_defaults: Callable[[dict[str, float], float], None] | None = None
        self._rejections: list[_Rejection] = []
        root_help = "the directory of prepared data; also $VQA_DATA"
        self.add_argument("--root", type=Path, default=get_default_root(), help=root_help)

    def reject_flags(self, flags: str, description: str, condition: Condition) -> None:
        """Reject the space-separated `flags` where `condition(args)` says they do nothing."""
        self._rejections += [_Rejection(flag, description, condition) for flag in flags.split()]

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed_args = super().parse_args(args, namespace)
        # argparse applies no default to an attribute that the namespace already has.
        unset_args = argparse.Namespace(**dict.fromkeys(vars(parsed_args)))
        explicit_values = vars(super().parse_args(args, unset_args))
        self.explicit_flags = {flag for flag, value in explicit_values.items() if value is not None}
        for flag, description, condition in self._rejections:
            if flag in self.explicit_flags and condition(parsed_args):
                self.error(f"--{flag.replace('_', '-')} does nothing {description}, so omit it")
        return parsed_args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see --help\n")


def make_number_type[Number: (int, float)](
    number_type: type[Number], minimum: float, maximum: float = math.inf
) -> Callable[[str], Number]:
    """Return an argparse type for a finite int or float from `minimum` to `maximum`."""
    noun = "an integer" if number_type is int else "a number"
    bounds = f"from {minimum} to {maximum:,}" if maximum < math.inf else f"of at least {minimum}"

    def parse_number(text: str) -> Number:
        try:
            value = number_type(text)
            if minimum <= value <= maximum and math.isfinite(value):
                return value
        except ValueError, OverflowError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {bounds}")

    return parse_number


def parse_dataset_name(text: str) -> str:
    if not re.fullmatch(r"[^\W_][\w.-]{0,63}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not letters, digits and ._- "
            "(a directory gets a name from data.py NAME --from DIRECTORY)"
        )
    return text


def add_device_flags(parser: Parser) -> None:
    precision_help = "of matrix products (default: bfloat16 on a GPU that has it, else float32)"
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if available)")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), help=precision_help)


def add_trust_features_flag(parser: Parser) -> None:
    trust_help = "accept features whose values differ from those of the checkpoint's training"
    parser.add_argument("--trust-features", action="store_true", help=trust_help)


def add_split_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", type=parse_dataset_name, help="data set (default: the checkpoint's)")
    add("--split", choices=("test", "heldout", "val"), default="test", help="split to answer")
    add_trust_features_flag(parser)


def _add_run_flags(parser: Parser) -> None:
    parser.epilog = "Small data and the transformers have other defaults, which a run prints."
    add = parser.add_argument
    number = make_number_type
    add("--bs", type=number(int, 1, 65536), default=512, help="batch size")
    add("--seed", type=number(int, 0, 2**32 - 1), default=0, help="of weights, order and noise")
    add("--out", type=Path, help="run directory (default: under runs/, named after the flags)")
    add("--dry-run", action="store_true", help="check the flags, and run nothing")
    add("--reuse", action="store_true", help="in a call from Python, reuse or resume a stored run")
    add_device_flags(parser)
    add("--deterministic", action="store_true", help="on a GPU, repeat a seed's results exactly")


def _is_transformer(args: argparse.Namespace) -> bool:
    return BACKBONES[args.backbone].is_pretrained


def training(description: str | None, adds_layers: bool = True, **defaults: float) -> Parser:
    """Return the parser of a training script.

    `adds_layers` says whether the method has layers of its own for --hidden to size, and `defaults`
    are its paper's settings.
    """
    parser = Parser(description)
    add = parser.add_argument
    number = make_number_type
    holdout_help = "training questions to hold out: a fraction (at most 8,000), a count, or 0"
    add("--data", type=parse_dataset_name, default="demo", help="a data set of data.py")
    add("--epochs", type=number(int, 1, 100_000), default=25, help="passes over the training set")
    add("--lr", type=number(float, 0), default=1e-3, help="learning rate")
    add("--clip", type=number(float, 0), default=0.25, help="maximum gradient norm; 0 for no limit")
    add("--hidden", type=number(int, 4, 16384), default=1024, help="hidden size of the networks")
    add("--embed", type=number(int, 1, 4096), default=300, help="size of the word embeddings")
    add("--length", type=number(int, 1, 256), help="words per question (default: by the data)")
    add("--holdout", type=number(float, 0), default=HOLDOUT_FRACTION, help=holdout_help)
    add("--backbone", choices=BACKBONES, default="updn", help="the network")
    add("--pretrained", default=BERT, help="a transformer's initial weights: hub name or directory")
    _add_run_flags(parser)
    graph_help = (
        "replay each step as one CUDA graph; off by default, because a replay runs no Python "
        "and so skips any print, hook or counter in the step"
    )
    add("--cuda-graph", action="store_true", help=graph_help)
    parser.set_defaults(**defaults)
    size_flags = "embed" if adds_layers else "embed hidden"
    parser.reject_flags(size_flags, "for a transformer", _is_transformer)
    parser.reject_flags("pretrained", "on this network", lambda args: not _is_transformer(args))
    return parser


def adapting(description: str | None, lr: float | str | None, bs: int = 512) -> Parser:
    """Return the parser of a test-time script.

    `lr` is its default learning rate, a description of how that is computed, or None if the method
    updates no parameter.
    """
    parser = Parser(description)
    add = parser.add_argument
    add("--ckpt", type=Path, help="the model.pt to adapt, or its run directory")
    add_split_flags(parser)
    if isinstance(lr, str):
        add("--lr", type=make_number_type(float, 0), help=f"learning rate (default: {lr})")
    elif lr is not None:
        add("--lr", type=make_number_type(float, 0), default=lr, help="learning rate")
    if lr is not None:
        add("--classifier-only", action="store_true", help="freeze the rest (TDS's Table V)")
    _add_run_flags(parser)
    parser.set_defaults(bs=bs)
    return parser
