"""Reads a model's predictions from a results file, and aligns them with a split's questions."""

import re
import sys
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.datasets.cells import (
    References,
    convert_prediction,
    convert_text,
    convert_verbatim_prediction,
    is_missing,
    parse_literal,
)
from common.datasets.fields import (
    FieldNames,
    find_columns,
    find_field_columns,
    normalize_column_name,
)
from common.datasets.questions import read_question_ids
from common.datasets.tables import Table
from common.errors import InputError, format_items, raise_if_any
from data import Split, normalize_questions

# Normalized names of columns that cannot hold a model's answer.
NON_PREDICTION_COLUMNS = """questionid imageid image question questiontype answertype split prompt
answerid modelid metadata trainedon streamanswers""".split()
MAX_MISMATCH_FRACTION = 0.1  # of questions with another text; above it, the files are unrelated
ANSWER_TABLE_COLUMNS = {"prediction", "truth", "all_answers", "score"}  # of eval.py --out
PREDICTION_LIST_HINT = (
    "give one answer. If the whole cell is one answer, make it the only string of a list, "
    'such as ["[1, 2]"], in both the predictions and the references'
)
FLOAT_INTEGER_PATTERN = re.compile(r"(-?[0-9]+)\.0")


class Prediction(NamedTuple):
    """One row of a results file. The defaults describe an unannotated question without a row."""

    question_key: str
    answer: str = ""
    question: str = ""
    is_trained_on: bool = False  # the run excluded it from its score
    stream_answers: tuple[str, ...] = ()  # every answer, if a test-time stream repeated it
    is_verbatim: bool = False  # a run or --out wrote `answer`, so it needs no conversion
    split_name: str = ""  # the value of the row's split field


def select_question_fields(table: Table, field_names: FieldNames, answer_name: str) -> FieldNames:
    """Return this table's names for question_id and question. --fields may name another file's."""
    selected: FieldNames = {}
    if not find_field_columns(table, "question", {}):
        for name in ("prompt", "text"):
            if name in table.column_names and name != answer_name:
                selected.setdefault("question", name)
    for field in ("question_id", "question"):
        if field_names.get(field) in table.column_names:
            selected[field] = field_names[field]
    return selected


def _find_prediction_column(table: Table, field_names: FieldNames, has_references: bool) -> str:
    """Return the column from --fields, or "prediction", or the only possible one.

    `has_references` means that the table is also the annotation file. The reference column must
    never be scored as the prediction.
    """
    names = find_field_columns(table, "prediction", field_names)
    name = field_names.get("prediction") or next(iter(names), None)
    reference_names = find_field_columns(table, "answer", field_names)[:1] if has_references else []
    if name and name not in reference_names:
        return name
    candidates = [
        name
        for name in table.column_names
        if normalize_column_name(name) not in NON_PREDICTION_COLUMNS and name not in reference_names
    ]
    unassigned = [name for name in candidates if name not in field_names.values()] or candidates
    if not has_references and [name.lower() for name in unassigned] in (["answer"], ["text"]):
        return unassigned[0]
    hint = "add prediction=NAME to --fields" if candidates else "add a field named prediction"
    raise InputError(
        f"it is unclear which field of {table.file} is the model's answer "
        f"({format_items(table.column_names, 20)}); {hint}"
    )


def _convert_boolean(cell: object) -> bool:
    return convert_text(cell).lower() in ("true", "1", "1.0")


def _convert_stream_answers(cell: object) -> tuple[str, ...]:
    answers = parse_literal(cell)
    return tuple(map(str, answers)) if isinstance(answers, list) else ()


def read_predictions(
    table: Table,
    field_names: FieldNames,
    is_from_run: bool,
    has_references: bool = False,
    needs_ids: bool = True,
) -> list[Prediction]:
    """Return a prediction for each row. Unless `needs_ids`, rows without ids are numbered."""
    name = _find_prediction_column(table, field_names, has_references)
    table_field_names = select_question_fields(table, field_names, name) | {"prediction": name}
    required_fields = ["question_id", "prediction"] if needs_ids else ["prediction"]
    columns = find_columns(table, table_field_names, required_fields)
    for row_index, row in enumerate(table.rows):
        if name not in row:
            hint = "put each row's prediction in that field; an empty one counts as wrong"
            raise InputError(f"{table.locate_cell(row_index, [name])} is missing; {hint}")
    is_verbatim = is_from_run or ANSWER_TABLE_COLUMNS.issubset(table.column_names)
    convert = convert_verbatim_prediction if is_verbatim else convert_prediction
    answers = table.read_column([name], convert, PREDICTION_LIST_HINT)
    if all(map(is_missing, answers)):
        hint = "add the predictions, or specify their field with --fields prediction=NAME"
        raise InputError(f'{table.file}: "{name}" is empty in every row; {hint}')
    if has_references and not columns["question_id"]:  # the annotations have reported it
        keys = map(str, range(len(answers)))
    else:
        keys = map(str, read_question_ids(table, columns["question_id"]))
    split_columns = find_field_columns(table, "split", field_names)
    fields = zip(
        keys,
        answers,
        table.read_column(columns["question"], convert_text),
        table.read_column(["trained_on"], _convert_boolean),
        table.read_column(["stream_answers"], _convert_stream_answers),
        repeat(is_verbatim),
        table.read_column(split_columns, str),
    )
    return list(map(Prediction._make, fields))


def _check_question_texts(path: Path, predictions: list[Prediction], split: Split) -> None:
    """Raise if the ids match by coincidence. A prompt may contain more than the question."""
    if not any(prediction.question for prediction in predictions):
        return
    prompts = normalize_questions(prediction.question for prediction in predictions)
    questions = normalize_questions(split.questions)
    mismatched_keys = [
        prediction.question_key
        for prediction, prompt, question in zip(predictions, prompts, questions)
        if question not in prompt and prompt not in question
    ]
    if len(mismatched_keys) > MAX_MISMATCH_FRACTION * len(split):
        hint = f"it answers other questions than those of {split.name}, so pass the matching files"
        raise_if_any(path, {"ids with another question": mismatched_keys}, hint)


def _restore_integer(prediction: Prediction, references: References) -> Prediction:
    """Read "3.0" from a column of floats as "3", which the official normalizer would not do."""
    if prediction.is_verbatim:
        return prediction
    match = FLOAT_INTEGER_PATTERN.fullmatch(prediction.answer)
    if match and len(references) >= 10 and prediction.answer not in references:
        return prediction._replace(answer=match[1])
    return prediction


def align_predictions(path: Path, predictions: list[Prediction], split: Split) -> list[Prediction]:
    """Return one prediction for each question of `split`, which must have annotations."""
    annotations = split.annotations
    assert annotations
    keys = list(map(str, split.ids))
    by_key = {prediction.question_key: prediction for prediction in predictions}
    answered_keys = map(str, split.ids[annotations.is_answered])
    conflicting_keys = [
        p.question_key for p in predictions if p.answer != by_key[p.question_key].answer
    ]
    problems = {
        "missing question ids": [key for key in answered_keys if key not in by_key],
        "questions with differing answers": list(dict.fromkeys(conflicting_keys)),
    }
    hint = "give one answer to each annotated question; an empty one counts as wrong"
    raise_if_any(path, problems, hint)
    aligned = [by_key.get(key) or Prediction(key) for key in keys]
    _check_question_texts(path, aligned, split)
    extra_count = len(by_key.keys() - keys)
    if extra_count:  # one file is often scored on several subsets
        print(f"{extra_count:,} answers are to other questions and are not scored", file=sys.stderr)
    return list(map(_restore_integer, aligned, annotations.references))


def flatten_answers(predictions: list[Prediction]) -> tuple[list[str], np.ndarray]:
    """Return every answer that is scored, and for each the index of its prediction."""
    answers: list[str] = []
    indices: list[int] = []
    for index, prediction in enumerate(predictions):
        if not prediction.is_trained_on:
            question_answers = prediction.stream_answers or (prediction.answer,)
            answers += question_answers
            indices += [index] * len(question_answers)
    return answers, np.array(indices, np.int64)
