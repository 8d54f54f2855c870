"""Build the table of tools.compare from finished runs, and add the blind baselines to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import eval as metric
from common.checkpoint import Checkpoint
from common.datasets.dataset import PreparedDataset
from common.evaluation.blind import predict_blind_answers
from common.evaluation.comparison_table import RESERVED_COLUMNS, Measurement, Row, Table
from common.evaluation.evaluator import Evaluator
from common.evaluation.provenance import record_training_data
from common.evaluation.report import RULE_DESCRIPTIONS, describe_exclusions
from common.evaluation.run_scores import ScoredAnswers, compute_question_scores
from common.evaluation.statistics import CONFIDENCE, estimate_difference
from common.runtime.device import select_device
from data import HOLDOUT_FRACTION, Split
from eval import Score

RECORDED_RULE = "official"  # of the scores in metrics.json
SPLIT_COLUMNS = {"heldout": "held-out", "val": "val"}  # by key in metrics.json
TRAILING_COLUMNS = [
    "mean",
    "ceiling",
    "shuffled_images",
    "image_gain",
    "held-out",
    "val",
    "seconds",
]


@dataclass
class FinishedRun:
    """One seed of a method, with the directory, metrics and answers of its last stage."""

    directory: Path
    metrics: dict[str, Any]
    test_answers: ScoredAnswers | None  # None if the test split has no annotations
    seconds: float  # of all stages
    release: str | None  # the earlier release that ran a stage, if any


def get_answer_types(split: Split) -> np.ndarray:
    """Return each question's subset, such as yes/no; the first one if it is in several."""
    answer_types = np.full(len(split), "", object)
    subset_masks = split.annotations.subset_masks if split.annotations else {}
    for name, mask in reversed(subset_masks.items()):
        answer_types[mask] = name
    return answer_types


def predict_blind_baselines(train: Split, split: Split) -> dict[str, list[str]]:
    """Return the answers to `split` of each baseline that reads no image, by its name."""
    question_types = (train.question_types, split.question_types)
    answer_types = (get_answer_types(train), get_answer_types(split))
    return {
        "training prior of the question type": predict_blind_answers(train, *question_types),
        "that prior inverted": predict_blind_answers(train, *question_types, True),
        "one answer per answer type": predict_blind_answers(train, *answer_types),
    }


def make_blind_evaluator(dataset: PreparedDataset, holdout: float, root: Path) -> Evaluator:
    """Return an evaluator that excludes the same questions as a model trained with `holdout`.

    No run's checkpoint is loaded for this, because its network may exist only in a user's script.
    """
    splits = dataset.make_splits(holdout)
    model = Checkpoint(
        nn.Identity(),
        {"backbone": "blind", "width": dataset.features.feature_dim},
        vocabulary=[],
        answers=[],
        tokenizer_rule=dataset.benchmark.tokenizer_rule,
        dataset_name=dataset.name,
        holdout=holdout,
        heldout_ids=list(map(str, splits["heldout"].ids)),
        encoder=dataset.encoder,
    )
    train = splits["train"]
    record_training_data(model, dataset, train.take(train.typed_annotations.is_answered))
    return Evaluator(model, dataset, select_device("cpu", None), root)


def extract_values(scores: Mapping[str, Score | None], suffix: str = "") -> dict[str, float]:
    """Return the columns' values from the scores whose keys are a split's name and `suffix`."""
    test_score = scores.get(f"test{suffix}") or {}
    values = {"all": test_score.get("all")}
    for name in test_score.get("counts", []):
        column = f"{name} (subset)" if name in (*RESERVED_COLUMNS, *TRAILING_COLUMNS) else name
        values[column] = test_score[name]
    for name in ("mean", "ceiling", "shuffled_images", "image_gain"):
        values[name] = test_score.get(name)
    for split_name, column in SPLIT_COLUMNS.items():
        values[column] = (scores.get(split_name + suffix) or {}).get("all")
    return {column: value for column, value in values.items() if value is not None}


def measure_run(run: FinishedRun, test: Split, rule: str) -> Measurement:
    """Return the run's scores under `rule`. Only its test answers are stored, and so rescored."""
    scores = run.metrics if rule == RECORDED_RULE else {}
    question_scores = None
    if run.test_answers and test.annotations:
        question_scores = compute_question_scores(run.test_answers, test.annotations, rule)
        if rule != RECORDED_RULE:
            answers, indices = run.test_answers
            scores = {"test": metric.score(answers, test.annotations, test.name, rule, indices)}
    values = extract_values(scores) | {"seconds": run.seconds}
    return Measurement(values, question_scores, run.metrics["flags"]["seed"], run.directory)


def make_method_rows(label: str, runs: list[FinishedRun], test: Split, rule: str) -> dict[str, Row]:
    """Return a method's row and, after a test-time method, a row for its final model.

    `shuffled_images` needs a frozen model, so it belongs beside that model's accuracy, and not
    beside the online accuracy. The two rows merge if those are equal, as for logit adjustment.
    """
    measurements = [measure_run(run, test, rule) for run in runs]
    rows = {label: Row(measurements)}
    frozen_values = [extract_values(run.metrics, "_after") for run in runs]
    if rule != RECORDED_RULE or not any(frozen_values):
        return rows
    pairs = list(zip(measurements, frozen_values))
    if all(online.values.get("all", np.nan) == frozen.get("all") for online, frozen in pairs):
        for online, frozen in pairs:
            online.values = frozen | online.values
    else:
        rows[f"{label}, frozen afterwards"] = Row(
            [Measurement(frozen, None, online.seed, online.directory) for online, frozen in pairs]
        )
    return rows


def make_blind_rows(evaluator: Evaluator, rule: str) -> dict[str, Row]:
    train = evaluator.splits["train"]
    test = evaluator.splits["test"]
    split_names = evaluator.evaluation_splits if rule == RECORDED_RULE else ["test"]
    answers = {name: predict_blind_baselines(train, evaluator.splits[name]) for name in split_names}
    rows = {}
    for baseline, test_answers in answers["test"].items():
        scores = {
            name: evaluator.score(name, answers[name][baseline], rule=rule) for name in answers
        }
        measurement = Measurement(extract_values(scores))
        if test.annotations:  # estimate_difference excludes the questions that the first row does
            scored = ScoredAnswers(test_answers, np.arange(len(test)))
            measurement.question_scores = compute_question_scores(scored, test.annotations, rule)
        rows[f"blind: {baseline}"] = Row([measurement])
    return rows


def add_differences(rows: list[Row], image_ids: np.ndarray) -> None:
    """Set the difference from the first row on each later row that has per-question scores."""
    baseline_scores = rows[0].stack_question_scores()
    for row in rows[1:]:
        scores = row.stack_question_scores()
        if scores is not None and baseline_scores is not None:
            row.difference = estimate_difference(scores, baseline_scores, image_ids)


def describe_table(first_runs: list[FinishedRun], rows: list[Row], rule: str) -> Iterator[str]:
    """Yield the sentences that precede the table."""
    split_names = ["test", *SPLIT_COLUMNS] if rule == RECORDED_RULE else ["test"]
    scores = list(filter(None, map(first_runs[0].metrics.get, split_names)))
    sizes = [f"{score['split']} ({score['questions']:,} questions)" for score in scores]
    seed_count = len(first_runs)
    yield f"Accuracy in percent on {' and '.join(sizes) or 'no split'}; seeds: {seed_count}."
    if rule != RECORDED_RULE:
        yield f"The rule is {RULE_DESCRIPTIONS[rule]}. Columns that need a model are left out."
    if any(len(row.measurements) > 1 for row in rows):
        yield "A cell has the mean ± the standard deviation over the seeds."
    if any(row.difference for row in rows):
        interval = f"The difference from the first row has a {CONFIDENCE:.0%} interval"
        if seed_count > 1:
            yield f"{interval} over seeds and test images."
        else:
            yield f"{interval} over test images only: with one seed, another may differ by more."
    for score in scores:
        yield from describe_exclusions(score)


def build_table(
    runs_by_label: dict[str, list[FinishedRun]], dataset: PreparedDataset, root: Path, rule: str
) -> Table:
    rows: dict[str, Row] = {}
    for label, runs in runs_by_label.items():
        rows |= make_method_rows(label, runs, dataset.test, rule)
    first_runs = next(iter(runs_by_label.values()))
    metrics = first_runs[0].metrics
    holdout = (metrics.get("training_flags") or metrics["flags"]).get("holdout", HOLDOUT_FRACTION)
    rows |= make_blind_rows(make_blind_evaluator(dataset, holdout, root), rule)
    add_differences(list(rows.values()), dataset.test.image_ids)

    names: dict[str, float] = {}
    for row in rows.values():
        for measurement in row.measurements:
            names |= measurement.values
    columns = [name for name in names if name not in TRAILING_COLUMNS]
    columns += [name for name in TRAILING_COLUMNS if name in names]
    return Table(rows, columns, rule, list(describe_table(first_runs, list(rows.values()), rule)))
