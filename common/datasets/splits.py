"""Reads splits from question files, annotation files and lists of question ids."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.datasets.fields import FieldNames, read_table
from common.datasets.input_files import InputFile
from common.datasets.questions import (
    Record,
    check_unique_ids,
    make_split,
    read_records,
    select_balanced,
)
from common.datasets.tables import Table, pause_garbage_collection, read_json
from common.errors import InputError, format_items, raise_if_any
from common.utils.progress import make_progress_bar
from data import Split

SPLIT_BY_FIELD_VALUE = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
}


def parse_split_name(value: str) -> str | None:
    """Return "train", "val" or "test", or None if the split field's `value` is none of them."""
    return SPLIT_BY_FIELD_VALUE.get(value.strip().lower())


def _check_single_split(file: InputFile, records: list[Record]) -> None:
    values = {record.split_name for record in records}
    split_names = sorted({parse_split_name(value) or "" for value in values} - {""})
    if len(split_names) > 1:
        raise InputError(
            f"{file} is read as one split, but its split field has {format_items(split_names)}; "
            "move each split's rows to that split's file, or to keep them together, remove the "
            "field from the file and from --fields"
        )


def _read_files(
    files: Sequence[InputFile], list_key: str, field_names: FieldNames, required_fields: list[str]
) -> list[Record]:
    records = []
    for file in make_progress_bar(files, list_key):
        table = read_table(file, field_names, list_key)
        file_records = read_records(table, field_names, required_fields)
        _check_single_split(file, file_records)
        records += file_records
    records = select_balanced(records, format_items(files))
    check_unique_ids(records, format_items(files))
    return records


def _sort_by_id(records: list[Record]) -> list[Record]:
    """Sort by length and then by text, which orders integers by value."""
    keys = [record.question_key for record in records]
    order = sorted(range(len(keys)), key=lambda index: (len(keys[index]), keys[index]))
    return [records[index] for index in order]


def _align_answers(
    questions: list[Record], answers: list[Record], question_source: str, answer_source: str
) -> list[Record]:
    """Return `answers` in the order of `questions`. Both must have the same ids and images."""
    answer_by_key = {record.question_key: record for record in answers}
    aligned_answers = []
    missing_keys = []
    mismatched_keys = []
    for question in questions:
        answer = answer_by_key.pop(question.question_key, None)
        if answer is None:
            missing_keys.append(question.question_key)
            continue
        aligned_answers.append(answer)
        if question.image_id and answer.image_id not in ("", question.image_id):
            mismatched_keys.append(question.question_key)
    problems = {
        "missing question ids": missing_keys,
        "unknown question ids": list(answer_by_key),
        "questions with another image": mismatched_keys,
    }
    hint = f"it must annotate exactly the questions of {question_source}"
    raise_if_any(answer_source, problems, hint)
    return aligned_answers


@pause_garbage_collection()
def read_split(
    name: str,
    question_files: list[InputFile],
    annotation_files: list[InputFile],
    field_names: FieldNames,
) -> Split:
    """Read one split. Its answers may be in the question files, and only train needs any."""
    question_fields = ["image_id", "question"]
    if annotation_files or "question_id" in field_names:
        question_fields.append("question_id")
    answer_fields = ["answer"]
    if name == "train":  # a misspelled name in --fields is an error
        answer_fields += [field for field in field_names if field not in question_fields]
        if not annotation_files:
            question_fields += answer_fields
    questions = _sort_by_id(_read_files(question_files, "questions", field_names, question_fields))
    if not annotation_files:
        return make_split(name, questions, questions)
    answer_fields.insert(0, "question_id")
    answers = _read_files(annotation_files, "annotations", field_names, answer_fields)
    sources = format_items(question_files), format_items(annotation_files)
    return make_split(name, questions, _align_answers(questions, answers, *sources))


def read_splits_by_field(table: Table, field_names: FieldNames) -> dict[str, Split]:
    """Divide one table into splits by its split field."""
    required_fields = ["image_id", "question", "answer", "split", *field_names]
    records = read_records(table, field_names, required_fields)
    for row_number, record in enumerate(records, 1):
        if not parse_split_name(record.split_name):
            raise InputError(
                f'{table.file}, row {row_number:,}: the split is "{record.split_name}"; '
                "change it to train, val or test"
            )
    records_by_split = defaultdict(list)
    for record in _sort_by_id(select_balanced(records, str(table.file))):
        records_by_split[SPLIT_BY_FIELD_VALUE[record.split_name.strip().lower()]].append(record)
    splits = {}
    for name, split_records in records_by_split.items():
        check_unique_ids(split_records, str(table.file))
        splits[name] = make_split(name, split_records, split_records)
    return splits


def read_id_mask(
    ids: np.ndarray, id_file: InputFile, allow_unknown_ids: bool = False
) -> np.ndarray:
    """Return a mask of the `ids` that `id_file` has as list elements or as object keys."""
    content = read_json(id_file)
    is_collection = isinstance(content, list | dict)
    if not is_collection or any(type(element) not in (int, str) for element in content):
        raise InputError(f"{id_file} is not a list of question ids; download it again")
    listed_keys = set(map(str, content))
    keys = list(map(str, ids))
    mask = np.array([key in listed_keys for key in keys])
    if not (allow_unknown_ids and mask.any()):
        unknown_keys = sorted(listed_keys.difference(keys))
        hint = "it belongs to another version of the data"
        raise_if_any(id_file, {"unknown question ids": unknown_keys}, hint)
    return mask


def add_vqa_ce_subsets(split: Split, counterexample_file: InputFile, hard_file: InputFile) -> Split:
    """Add VQA-CE's subsets: "counterexamples", and "easy" for the ids in neither file."""
    annotations = split.annotations
    assert annotations
    is_counterexample = read_id_mask(split.ids, counterexample_file)
    is_easy = ~(is_counterexample | read_id_mask(split.ids, hard_file))
    masks = annotations.subset_masks | {"counterexamples": is_counterexample, "easy": is_easy}
    return replace(split, annotations=replace(annotations, subset_masks=masks))
