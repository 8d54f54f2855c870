"""Writes eval.py's --out: a CSV file with each question's prediction, references and score."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.datasets.csv_files import format_csv
from common.errors import InputError, sanitize_text
from common.evaluation.predictions import Prediction, flatten_answers
from common.storage.files import atomic_write
from data import Split
from eval import compute_accuracies

COLUMNS = ["question_id", "image_id", "question", "prediction", "truth", "all_answers", "score"]


def check_output_path(path: Path, input_paths: Sequence[Path] = ()) -> None:
    """Raise unless `path` is a new .csv file, or an earlier output that is not also an input."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out {path} must end in .csv")
    if not path.exists():
        return
    if any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise InputError(f"{path} is an input of this command; choose another --out")
    header = format_csv([COLUMNS]).rstrip()
    header_suffixes = {b"", b",trained_on", b",stream_answers", b",trained_on,stream_answers"}
    with path.open("rb") as stream:
        first_line = stream.readline(1024).rstrip()
    if first_line not in {header + suffix for suffix in header_suffixes}:
        raise InputError(f"{path} exists, and eval.py did not write it; choose another --out")


def _compute_question_scores(
    predictions: list[Prediction], split: Split, rule: str
) -> list[str | float]:
    """Return each question's accuracy in percent, or "" if the question is not scored."""
    annotations = split.annotations
    assert annotations
    answers, indices = flatten_answers(predictions)
    accuracies = compute_accuracies(answers, annotations.take(indices), rule)
    totals = np.bincount(indices, accuracies, len(split))
    counts = np.bincount(indices, minlength=len(split)) * annotations.is_answered.astype(int)
    return [
        round(100 * total / count, 1) if count else ""
        for total, count in zip(totals.tolist(), counts.tolist())
    ]


def write_answer_table(path: Path, split: Split, predictions: list[Prediction], rule: str) -> None:
    """Write the table. The columns trained_on and stream_answers exist only if a row has them."""
    columns: dict[str, Sequence[str | float]] = dict.fromkeys(COLUMNS, [""] * len(split))
    columns["question_id"] = list(map(str, split.ids))
    columns["image_id"] = split.image_ids.tolist()
    columns["question"] = split.questions.tolist()
    columns["prediction"] = [prediction.answer for prediction in predictions]
    annotations = split.annotations
    if annotations:
        columns["truth"] = annotations.main_answers.tolist()
        columns["all_answers"] = [" | ".join(filter(None, row)) for row in annotations.references]
        columns["score"] = _compute_question_scores(predictions, split, rule)
    if any(prediction.is_trained_on for prediction in predictions):
        columns["trained_on"] = [int(prediction.is_trained_on) for prediction in predictions]
    if any(prediction.stream_answers for prediction in predictions):
        columns["stream_answers"] = [json.dumps(p.stream_answers) for p in predictions]
    with atomic_write(path) as stream:
        stream.write(format_csv([list(columns), *zip(*columns.values())]))
    print(sanitize_text(f"wrote {path}"), file=sys.stderr)
