"""Time the methods on synthetic data, beside a baseline that does the work of the authors' code.

The baseline is the plain network in float32, with a step written as the authors wrote theirs and
one HDF5 read for each question. The tests check that both give the same gradients.

papers      a step with its data loading, at the papers' sizes
small       the same at minicp's sizes
launches    the kernels that a step would launch on a GPU, counted without one
commands    data.py, one epoch of genb.py, and tds.py at cpv2's size (37 GB in $TMPDIR)
tds         all of tds.py beside the baseline, at the papers' sizes with every question reliable
"""

import os
from argparse import Namespace
from collections.abc import Iterator
from unittest.mock import patch

import torch

from common import flags
from common.evaluation.report import format_markdown_table
from common.runtime.device import select_device
from tools.bench import commands, launches, steps

DEFAULT_PARTS = ["papers", "small", "launches"]
COMMAND_PARTS = {"commands": commands.measure_commands, "tds": commands.compare_tds_command}


def make_parser() -> flags.Parser:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    number = flags.make_number_type
    parts = [*DEFAULT_PARTS, *COMMAND_PARTS]
    add("--parts", nargs="+", choices=parts, default=DEFAULT_PARTS, help="what to measure")
    add("--rounds", type=number(int, 1), default=3, help="timed rounds for each step's median")
    questions_help = (
        f"test questions (default: {commands.CPV2_TEST_COUNT:,} for commands, "
        f"{commands.TDS_TEST_COUNT:,} for tds)"
    )
    add("--questions", type=number(int, 16, 10**6), help=questions_help)
    add("--width", type=number(int, 1, 4096), default=2048, help="feature size of a region")
    add("--hidden", type=number(int, 4, 16384), help="hidden size (default: the papers')")
    flags.add_device_flags(parser)
    parser.reject_flags("root", "here", lambda args: True)
    parser.reject_flags(
        "rounds", "without papers or small", lambda args: not steps.SIZES.keys() & args.parts
    )
    parser.reject_flags(
        "questions width hidden",
        "without commands or tds",
        lambda args: not COMMAND_PARTS.keys() & args.parts,
    )
    return parser


def measure_part(part: str, args: Namespace) -> Iterator[list[str]]:
    """Yield a table's header and rows."""
    if part in COMMAND_PARTS:
        return COMMAND_PARTS[part](args)
    if part == "launches":
        return launches.count_all_launches()
    return steps.measure_steps(part, args)


def run(argv: flags.Argv = None) -> None:
    args = make_parser().parse_args(argv)
    with patch.dict(os.environ):  # the baseline's process must not inherit the allocator's tuning
        device_config = select_device(args.device, args.precision)
    args.device = str(device_config.device)
    args.precision = device_config.describe()["precision"]
    if args.device == "cpu":
        hardware = f"{torch.get_num_threads()} CPU threads"
    else:
        hardware = torch.cuda.get_device_name(device_config.device)
    print(f"{hardware}, PyTorch {torch.__version__}, {args.precision}")
    for part in args.parts:
        print("", *format_markdown_table(measure_part(part, args)), sep="\n", flush=True)
