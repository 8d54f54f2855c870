"""Test accuracy against held-out accuracy, beside the curve of logit adjustment."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from baselines import adjust
from common.datasets.dataset import is_prepared
from common.errors import InputError
from common.evaluation.evaluator import load_evaluator
from common.runtime.device import select_device
from common.storage.migration import read_metrics
from common.utils.figures import LINE_COLORS, wrap_label
from tools.plot.runs import PlottedRun, load_unchanged_dataset

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

SPLITS = ("heldout", "test")  # the x and y axes
TAUS = np.arange(0, 2.1, 0.25)
ANNOTATED_TAUS = (0.5, 1, 1.5, 2)
MARKERS = "osD^vP*X"
CURVE_COLOR = "#777777"


def read_accuracies(run: PlottedRun) -> list[float]:
    metrics = read_metrics(run.directory)
    if not all(metrics.get(split) for split in SPLITS):
        raise InputError(f"{run.directory} lacks a test or a held-out score; omit that run")
    return [metrics[split]["all"] for split in SPLITS]


def draw_adjustment_curve(axes: Axes, run: PlottedRun, root: Path) -> Line2D:
    """Draw the accuracies that logit adjustment gives the run's model, for each τ in TAUS."""
    dataset = load_unchanged_dataset([run], root)
    evaluator = load_evaluator(
        run.directory, dataset.name, select_device(None, None), root, trust_features=True
    )
    evaluator.preload_splits(*SPLITS)
    source = evaluator.checkpoint
    points = []
    for tau in TAUS:
        adjusted = replace(source, offsets=adjust.compute_offsets(source, tau))
        heldout_score, test_score = (
            evaluator.score(split, evaluator.predict(evaluator.splits[split], adjusted))
            for split in SPLITS
        )
        assert heldout_score and test_score  # `read_accuracies` has found both
        point = heldout_score["all"], test_score["all"]
        points.append(point)
        if tau in ANNOTATED_TAUS:
            axes.annotate(f"{tau:g}", point, (4, 4), textcoords="offset points", color=CURVE_COLOR)
    (line,) = axes.plot(*zip(*points), color=CURVE_COLOR, marker=".", zorder=0)
    return line


def draw_tradeoff(figure: Figure, runs: Sequence[PlottedRun], args: Namespace) -> None:
    """Draw a small marker for each run, and a large one for the mean of each label's runs."""
    points_by_label = defaultdict(list)
    for run in runs:
        points_by_label[run.label].append(read_accuracies(run))
    axes = figure.subplots()
    legend_handles: dict[str, Artist] = {}
    for label, color, marker in zip(points_by_label, cycle(LINE_COLORS), cycle(MARKERS)):
        x, y = np.transpose(points_by_label[label])
        axes.scatter(x, y, s=18, alpha=0.35, color=color, marker=marker)
        legend_handles[label] = axes.scatter(x.mean(), y.mean(), s=90, color=color, marker=marker)
    if is_prepared(runs[0].flags["data"], args.root):
        source_run = next((run for run in runs if run.lineage == "updn"), runs[0])
        curve = draw_adjustment_curve(axes, source_run, args.root)
        legend_handles["logit adjustment, by τ"] = curve
    axes.set(xlabel="held-out accuracy (training's priors), %", ylabel="test accuracy, %")
    axes.set_title(f"What debiasing costs on {runs[0].dataset_title}")
    axes.grid(alpha=0.3)
    figure.legend(
        legend_handles.values(), map(wrap_label, legend_handles), loc="outside right center"
    )
    figure.set_size_inches(8, 4.5)
