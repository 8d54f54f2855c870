"""The distribution of answers within one question type, as stacked bars."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from common.errors import InputError, format_items, sanitize_text
from common.evaluation.evaluator import Evaluator, load_evaluator
from common.evaluation.inference import predict_batches
from common.evaluation.probabilities import TEMPERATURE, compute_log_probabilities
from common.evaluation.results import read_results
from common.runtime.device import select_device
from common.utils.figures import BAR_COLORS, wrap_label
from data import Split, soft_labels
from tools.plot.runs import PlottedRun, load_unchanged_dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_LEGEND_PERCENT = 2  # an answer's segments must sum to more than this to get a color
MIN_LABELED_PERCENT = 5  # a narrower segment has no room for its number
REMAINDER_COLOR = "#cccccc"


def select_question_type(split: Split, requested_type: str | None) -> str:
    """Return `requested_type` if `split` has it. The default is the most frequent type."""
    question_types = [name for name, _ in Counter(split.question_types).most_common()]
    if not requested_type:
        return question_types[0]
    if requested_type not in question_types:
        examples = format_items(map(repr, question_types))
        raise InputError(
            f"no {split.name} question has the type {requested_type!r}; try {examples}"
        )
    return requested_type


def draw_stacked_bars(
    figure: Figure, weights_by_label: Mapping[str, Mapping[str, float]], title: str, xlabel: str
) -> None:
    """Draw a bar for each label, with its answers' weights normalized to 100%."""
    # A bar has no weight if its split lacks the question type, or none of its answers is a class.
    weights_by_label = {
        label: weights for label, weights in weights_by_label.items() if any(weights.values())
    }
    answers = list(dict.fromkeys(chain(*weights_by_label.values())))
    rows = [[weights.get(answer, 0) for answer in answers] for weights in weights_by_label.values()]
    percents = 100 * np.array(rows) / np.sum(rows, 1, keepdims=True)  # (bars, answers)
    totals = percents.sum(0)
    top_indices = np.argsort(-totals, kind="stable")[: len(BAR_COLORS)]
    top_indices = top_indices[totals[top_indices] > MIN_LEGEND_PERCENT]
    top_percents = percents[:, top_indices]
    segment_widths = [*top_percents.T, 100 - top_percents.sum(1)]
    colors = [*BAR_COLORS[: len(top_indices)], REMAINDER_COLOR]

    axes = figure.subplots()
    left = np.zeros(len(rows))
    legend_handles = []
    for widths, color in zip(segment_widths, colors):
        bars = axes.barh(range(len(rows)), widths, left=left, color=color)
        numbers = [f"{width:.0f}" if width >= MIN_LABELED_PERCENT else "" for width in widths]
        axes.bar_label(bars, numbers, label_type="center")
        legend_handles.append(bars[0])
        left = left + widths
    axes.set(title=sanitize_text(title), xlabel=xlabel, xlim=(0, 100))
    axes.set_yticks(range(len(rows)), map(wrap_label, weights_by_label))
    axes.invert_yaxis()
    legend_labels = [sanitize_text(answers[index]) for index in top_indices]
    figure.legend(legend_handles, [*legend_labels, "the rest"], loc="outside right center")
    figure.set_size_inches(8, max(1.4 + 0.5 * len(rows), 2.6))


def draw_answers(figure: Figure, runs: Sequence[PlottedRun], args: Namespace) -> None:
    """TDS's Figs. 1, 3 and 5: the answers in train, in test, and from each run on test."""
    dataset = load_unchanged_dataset(runs, args.root)
    question_type = select_question_type(dataset.test, args.type)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for split in (dataset.train, dataset.test):
        if split.annotations:
            has_type = split.question_types == question_type
            counts[f"truth in {split.name}"].update(split.annotations.main_answers[has_type])
    has_type = dataset.test.question_types == question_type
    for run in runs:
        if run.flags.get("split", "test") != "test":  # its question ids may also occur in test
            raise InputError(
                f"{run.directory} answered --split {run.flags['split']}; pass a run on test"
            )
        predictions = read_results(run.directory / "results.json", dataset.test)
        counts[f"{run.label} on test"].update(compress(predictions, has_type))
    title = f'Answers to "{question_type} ..." in {dataset.title}'
    draw_stacked_bars(figure, counts, title, "fraction of the questions, %")


def compute_mean_label(evaluator: Evaluator, split: Split) -> dict[str, float]:
    """Return the mean of the soft labels, which are first normalized for each question."""
    answers = evaluator.checkpoint.answers
    labels = soft_labels(split.typed_annotations, answers)
    examples = replace(evaluator.make_examples(split), labels=labels, num_answers=len(answers))
    a = torch.from_numpy(examples.make_dense_labels(np.arange(len(split))))
    return dict(zip(answers, F.normalize(a, p=1).mean(0).tolist()))


def compute_mean_prediction(evaluator: Evaluator, split: Split) -> dict[str, float]:
    """Return the mean of the sigmoids, which are first normalized for each question."""
    checkpoint = evaluator.checkpoint
    type_indices = evaluator.infer_question_types(split)
    total = torch.zeros(len(checkpoint.answers), device=type_indices.device)
    for indices, logits in predict_batches(checkpoint, evaluator.make_examples(split)):
        offsets: torch.Tensor | float = 0
        if checkpoint.offsets is not None:
            offsets = checkpoint.offsets.to(logits.device)[type_indices[indices]]
        log_probabilities = compute_log_probabilities(logits, offsets)
        total += (TEMPERATURE * log_probabilities).softmax(1).sum(0)  # undoes the temperature
    return dict(zip(checkpoint.answers, (total / len(split)).tolist()))


def draw_priors(figure: Figure, runs: Sequence[PlottedRun], args: Namespace) -> None:
    """GenB's Fig. 1: a question type's mean label and each model's mean prediction, on train."""
    dataset = load_unchanged_dataset(runs, args.root)
    if not dataset.train:
        raise InputError(f"{dataset.title} has no train split; draw answers instead")
    question_type = select_question_type(dataset.train, args.type)
    split = dataset.train.take(dataset.train.question_types == question_type)
    device_config = select_device(None, "float32")
    weights: dict[str, Counter[str]] = defaultdict(Counter)
    for run in runs:
        evaluator = load_evaluator(
            run.directory, dataset.name, device_config, args.root, trust_features=True
        )
        if not weights:
            weights["mean label"].update(compute_mean_label(evaluator, split))
        weights[f"{run.label}, mean prediction"].update(compute_mean_prediction(evaluator, split))
    title = f'Priors of "{question_type} ..." in {dataset.title} train'
    draw_stacked_bars(figure, weights, title, "probability, %")
