"""Score finished runs question by question, from their files and without their networks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import eval as metric
from common.datasets.dataset import PreparedDataset, load_dataset
from common.datasets.tables import read_json
from common.errors import InputError
from common.evaluation.predictions import Prediction, flatten_answers
from common.evaluation.run_results import find_source_run, restore_trained_on
from common.evaluation.statistics import Difference, estimate_difference
from common.storage.migration import read_metrics
from eval import Annotations


class ScoredAnswers(NamedTuple):
    """The answers behind a score. A question may have several answers, or none if excluded."""

    answers: list[str]
    question_indices: np.ndarray


def read_test_answers(directory: Path, dataset: PreparedDataset, root: Path) -> ScoredAnswers:
    """Return the answers that the test score of the run in `directory` counts."""
    metrics = read_metrics(directory)
    results_path = directory / "results.json"
    run = find_source_run(results_path)
    if not (run and metrics.get("test")):
        raise InputError(f"{directory} has no test score; pass runs on an annotated test split")
    predictions = [
        Prediction(
            question_key=str(row.get("question_id", row.get("questionId"))),
            answer=row.get("answer", row.get("prediction")),
            is_trained_on=row.get("trained_on", False),
            stream_answers=tuple(row.get("stream_answers", ())),
        )
        for row in read_json(results_path)
    ]
    keys = [prediction.question_key for prediction in predictions]
    is_same_data = metrics["inputs"].get("data", dataset.fingerprint) == dataset.fingerprint
    if not is_same_data or keys != list(map(str, dataset.test.ids)):
        raise InputError(
            f"{directory} does not answer the current test split of {dataset.name}; "
            "move it away and run it again"
        )
    predictions = restore_trained_on(predictions, run, dataset.name, root)
    return ScoredAnswers(*flatten_answers(predictions))


def compute_question_scores(
    scored: ScoredAnswers, annotations: Annotations, rule: str
) -> np.ndarray:
    """Return each question's mean accuracy in percent, or NaN if it is excluded or unannotated."""
    indices = scored.question_indices
    accuracies = metric.compute_accuracies(scored.answers, annotations.take(indices), rule)
    is_answered = annotations.is_answered
    sums = np.bincount(indices, accuracies, minlength=len(is_answered))
    counts = np.bincount(indices, minlength=len(is_answered))
    return np.where(is_answered & (counts > 0), 100 * sums / counts.clip(1), np.nan)


def compare_runs(
    directories: Sequence[Path],
    baseline_directories: Sequence[Path],
    dataset_name: str,
    root: Path,
    rule: str = "official",
) -> dict[str, Difference | None]:
    """Return the gain in test accuracy over the baseline, for "all" and for each subset.

    Each list has one finished run for each seed, and both must be in the same order of seeds.
    """
    dataset = load_dataset(dataset_name, root)
    annotations = dataset.test.annotations

    def read_question_scores(directory: Path) -> np.ndarray:
        scored = read_test_answers(Path(directory), dataset, root)
        assert annotations  # since the run has a test score
        return compute_question_scores(scored, annotations, rule)

    scores = np.stack([read_question_scores(path) for path in directories])
    baseline_scores = np.stack([read_question_scores(path) for path in baseline_directories])
    image_ids = dataset.test.image_ids
    differences = {"all": estimate_difference(scores, baseline_scores, image_ids)}
    for name, mask in dataset.test.typed_annotations.subset_masks.items():
        differences[name] = estimate_difference(
            scores[:, mask], baseline_scores[:, mask], image_ids[mask]
        )
    return differences
