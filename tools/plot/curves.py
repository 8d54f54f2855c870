"""The terms of the runs' logs over time."""

import json
import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from common.errors import InputError
from common.utils.figures import LINE_COLORS, wrap_label
from tools.plot.runs import PlottedRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_COLUMN_COUNT = 4
TITLES = {"heldout": "held-out accuracy, %", "val": "val accuracy, %"}
TIMING_KEYS = ("seconds", "questions_per_second")


class Panel(NamedTuple):
    term: str
    time_unit: str  # "epoch" in training, and "step" at test time


def read_curves(run: PlottedRun) -> dict[Panel, list[tuple[int, float]]]:
    """Return the (time, value) points of each term in the run's log."""
    log_path = run.directory / "log.jsonl"
    if not log_path.exists():
        raise InputError(f"{log_path} does not exist; a run writes it after its first epoch")
    curves = defaultdict(list)
    for text in log_path.read_text().splitlines():
        line = json.loads(text)
        time_unit = "epoch" if "epoch" in line else "step"
        for term, value in line.items():
            if term not in (time_unit, *TIMING_KEYS):
                curves[Panel(term, time_unit)].append((line[time_unit], value))
    return curves


def draw_curves(figure: Figure, runs: Sequence[PlottedRun], args: Namespace) -> None:
    """Draw a panel for each term. A label has the same color in every panel."""
    colors = dict(zip(dict.fromkeys(run.label for run in runs), cycle(LINE_COLORS)))
    panels = defaultdict(list)
    for run in runs:
        for panel, points in read_curves(run).items():
            panels[panel].append((run.label, points))
    column_count = min(len(panels), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / column_count)
    legend_handles = {}
    for panel_number, (panel, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        for label, points in curves:
            (line,) = axes.plot(*zip(*points), color=colors[label], marker=".", markersize=3)
            legend_handles[label] = line
        axes.set(title=TITLES.get(panel.term, panel.term), xlabel=panel.time_unit)
        axes.locator_params("x", integer=True, nbins=5)
    figure.suptitle(runs[0].dataset_title)
    figure.legend(
        legend_handles.values(),
        map(wrap_label, legend_handles),
        loc="outside lower center",
        ncols=column_count,
    )
    figure.set_size_inches(3 * column_count + 0.5, 2.5 * row_count + 0.8)
