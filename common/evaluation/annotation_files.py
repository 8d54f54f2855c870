"""Reads eval.py's --annotations as a split."""

import sys
from collections import defaultdict
from dataclasses import replace

from common.datasets.cells import convert_id, is_missing
from common.datasets.fields import FieldNames, find_field_columns
from common.datasets.questions import (
    Record,
    check_unique_ids,
    convert_image_id,
    make_split,
    read_records,
    select_balanced,
)
from common.datasets.splits import parse_split_name
from common.datasets.tables import Table
from common.errors import InputError, find_duplicates, format_items
from common.evaluation.predictions import Prediction, select_question_fields
from data import Split


def find_id_columns(table: Table, field_names: FieldNames) -> list[str]:
    return find_field_columns(table, "question_id", select_question_fields(table, field_names, ""))


def read_annotation_records(tables: list[Table], field_names: FieldNames) -> list[Record]:
    """Return the rows of all tables. Only a single table may lack question ids."""
    per_file_fields = ("question_id", "question", "prediction")
    shared_names = {key: name for key, name in field_names.items() if key not in per_file_fields}
    required_fields = ["answer", *shared_names]
    if len(tables) > 1:
        required_fields.insert(0, "question_id")
    answer_name = field_names.get("answer", "")
    records = []
    for table in tables:
        question_names = select_question_fields(table, field_names, answer_name)
        records += read_records(table, shared_names | question_names, required_fields)
    return records


def _infer_predicted_splits(
    keys_by_split: dict[str, set[str]], predictions: list[Prediction]
) -> set[str]:
    """Return the splits that have a non-empty prediction, by the split field or else by the ids."""
    non_empty = [prediction for prediction in predictions if not is_missing(prediction.answer)]
    declared_names = {parse_split_name(prediction.split_name) or "" for prediction in non_empty}
    if declared_names <= keys_by_split.keys():
        return declared_names
    predicted_keys = {prediction.question_key for prediction in non_empty}
    names = {name for name, keys in keys_by_split.items() if keys & predicted_keys}
    if not _have_shared_keys(keys_by_split, names):
        return names
    # The ids restart in each split. Select the split that fits best; train loses a tie.
    result_keys = {prediction.question_key for prediction in predictions}
    equal_names = {name for name in names if keys_by_split[name] == result_keys}
    superset_names = {name for name in names if keys_by_split[name] >= result_keys}
    best_names = equal_names or superset_names
    return (best_names - {"train"}) or best_names or names


def _have_shared_keys(keys_by_split: dict[str, set[str]], names: set[str]) -> bool:
    return bool(find_duplicates(key for name in names for key in keys_by_split[name]))


def select_predicted_splits(
    source_name: str, records: list[Record], predictions: list[Prediction]
) -> tuple[list[Record], list[Prediction]]:
    """If every record is in train, val or test, drop the splits that have no prediction."""
    keys_by_split = defaultdict(set)
    for record in records:
        split_name = parse_split_name(record.split_name)
        if not split_name:
            return records, predictions
        keys_by_split[split_name].add(record.question_key)
    names = _infer_predicted_splits(keys_by_split, predictions)
    if _have_shared_keys(keys_by_split, names):
        raise InputError(
            f"the splits {format_items(sorted(names))} of {source_name} share question ids; "
            "pass results for one of them, with a split field that names it"
        )
    excluded_names = keys_by_split.keys() - names
    if not (names and excluded_names):
        return records, predictions
    print(f"only the rows whose split is {format_items(sorted(names))} are scored", file=sys.stderr)
    records = [record for record in records if parse_split_name(record.split_name) in names]
    predictions = [p for p in predictions if parse_split_name(p.split_name) not in excluded_names]
    return records, predictions


def make_annotated_split(name: str, records: list[Record]) -> Split:
    records = select_balanced(records, name)
    check_unique_ids(records, name)
    split = make_split(name, records, records)
    if split.annotations is None:
        raise InputError(f"every answer in {name} is blank; specify the annotated file")
    return replace(split, annotations=split.typed_annotations) if any(split.questions) else split


def _read_keys(table: Table, names: list[str]) -> list[str]:
    """Return the column as id text, or [] if it cannot hold ids."""
    try:
        return list(map(str, table.read_column(names, convert_id)))
    except InputError:
        return []


def check_row_numbering(annotations: Table, results: Table, field_names: FieldNames) -> None:
    """Raise if a column of `annotations` pairs the rows differently than their numbers do."""
    id_names = find_id_columns(results, field_names)
    content_fields = ["answer", "prediction"] + (["image_id", "question"] if id_names else [])
    content_names = set()
    for field in content_fields:
        content_names.update(find_field_columns(annotations, field, field_names))
    row_numbers = list(map(str, range(len(annotations.rows))))
    for name in annotations.column_names:
        keys = _read_keys(annotations, [name])
        if name in content_names or len(set(keys)) < len(row_numbers):
            continue
        result_keys = _read_keys(results, id_names or [name])
        keys_if_numbered = row_numbers if id_names else result_keys
        if set(keys) <= set(result_keys) and keys != keys_if_numbered:
            raise InputError(
                f"{annotations.file} has no question_id, and its field {name} pairs the rows "
                f"differently than their order does; add question_id={name} to --fields"
            )
    if not id_names:
        _check_same_order(annotations, results, field_names)


def _read_image_ids(table: Table, field_names: FieldNames) -> list[str]:
    """Return "" for each row without one. --fields may name another file's column."""
    names = find_field_columns(table, "image_id", field_names)
    names = names or find_field_columns(table, "image_id", {})
    return table.read_column(names, convert_image_id)


def _check_same_order(annotations: Table, results: Table, field_names: FieldNames) -> None:
    """Raise unless the tables have equal row counts, and equal image ids where both have one."""
    if len(results.rows) != len(annotations.rows):
        raise InputError(
            f"{results.file} has {len(results.rows):,} rows and {annotations.file} has "
            f"{len(annotations.rows):,}, so they cannot be paired by order; add question_id to both"
        )
    expected_ids = _read_image_ids(annotations, field_names)
    actual_ids = _read_image_ids(results, field_names)
    for row_number, (expected_id, actual_id) in enumerate(zip(expected_ids, actual_ids), 1):
        if expected_id and actual_id and expected_id != actual_id:
            raise InputError(
                f"row {row_number:,} has image {actual_id} in {results.file} and {expected_id} in "
                f"{annotations.file}, so they cannot be paired by order; add question_id to both"
            )
