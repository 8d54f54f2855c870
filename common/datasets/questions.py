"""Converts a table's rows to one record per question, and records to a split."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from common.datasets.cells import Id, References, convert_id, convert_references, convert_text
from common.datasets.fields import FieldNames, find_columns
from common.datasets.tables import Table
from common.errors import InputError, find_duplicates, raise_if_any, sanitize_text
from data import Split
from eval import EXACT_NORMALIZERS, OFFICIAL_NORMALIZERS, SCORE_KEYS, Annotations

VQA_ANSWER_TYPES = ("yes/no", "number", "other")
GQA_OOD_SUBSETS = ("tail", "head")
MAX_ANSWER_TYPES = 20  # a column with more distinct values is not scored by subset
COCO_NAME_PATTERN = re.compile(r"COCO_[a-z]+\d{4}_0*(\d+)(\.jpg)?")
GQA_OOD_SUBSET_PATTERN = re.compile(r"(?<![a-z])(head|tail)(?![a-z])")


class Record(NamedTuple):
    """One row. A field without a value is ""."""

    question_id: Id
    image_id: str
    question: str
    references: References
    main_answer: str
    question_type: str
    answer_type: str
    split_name: str
    is_gqa: bool
    is_balanced: bool

    @property
    def question_key(self) -> str:
        """The id as text, so that 7 in one file matches "7" in another."""
        return str(self.question_id)


def to_object_array(values: Sequence[object]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))


def normalize_image_id(image_id: object) -> str:
    """Return the id as text. A COCO file name becomes its number."""
    text = str(image_id)
    match = COCO_NAME_PATTERN.fullmatch(text)
    return match[1] if match else text


def convert_image_id(cell: object) -> str:
    if type(cell) is int:
        return sys.intern(str(cell))
    return sys.intern(normalize_image_id(convert_id(cell)))


def check_no_blanks(table: Table, names: list[str], values: Sequence[object]) -> None:
    if "" in values:
        raise InputError(f"{table.locate_cell(values.index(''), names)} is empty; fill it in")


def read_question_ids(table: Table, names: list[str]) -> list[Id]:
    """Return the ids in the columns `names`. Without such a column, rows are numbered from 0."""
    if not names:
        message = f"{table.file} has no question_id, so its rows are numbered from 0"
        print(sanitize_text(message), file=sys.stderr)
        return list(range(len(table.rows)))
    question_ids = table.read_column(names, convert_id)
    check_no_blanks(table, names, question_ids)
    return question_ids


def read_records(table: Table, field_names: FieldNames, required_fields: list[str]) -> list[Record]:
    columns = find_columns(table, field_names, required_fields)

    def read_text(field: str) -> list[str]:
        if not columns[field]:
            return [""] * len(table.rows)
        return list(map(sys.intern, table.read_column(columns[field], convert_text)))

    question_ids = read_question_ids(table, columns["question_id"])
    questions = read_text("question")
    if "question" in required_fields:
        check_no_blanks(table, columns["question"], questions)
    answer_types = read_text("answer_type")
    subset_match = GQA_OOD_SUBSET_PATTERN.search(table.file.name)
    if table.is_gqa and subset_match:
        answer_types = [subset_match[1]] * len(table.rows)
    references = table.read_column(columns["answer"], convert_references)
    fields = zip(
        question_ids,
        table.read_column(columns["image_id"], convert_image_id),
        questions,
        references,
        map(_select_main_answer, references, read_text("multiple_choice_answer")),
        read_text("question_type"),
        answer_types,
        read_text("split"),
        repeat(table.is_gqa),
        [row.get("isBalanced") is not False for row in table.rows],
    )
    return list(map(Record._make, fields))


def _select_main_answer(references: References, annotated_main_answer: str) -> str:
    if len(references) == 1:
        return references[0] and (annotated_main_answer or references[0])
    if annotated_main_answer:
        return annotated_main_answer
    return Counter(filter(str.strip, references)).most_common(1)[0][0]


def select_balanced(records: list[Record], source_name: str) -> list[Record]:
    """Drop GQA's unbalanced questions, as its evaluator does."""
    balanced_records = [record for record in records if record.is_balanced]
    if not balanced_records:
        raise InputError(f"{source_name} has no balanced question; use GQA's balanced files")
    if len(balanced_records) < len(records):
        count = len(records) - len(balanced_records)
        print(f"{count:,} unbalanced questions are excluded", file=sys.stderr)
    return balanced_records


def check_unique_ids(records: list[Record], source_name: str) -> None:
    duplicate_keys = find_duplicates(record.question_key for record in records)
    hint = "give each question its own question_id, and put its answers in one row, as a list"
    raise_if_any(source_name, {"repeated question ids": duplicate_keys}, hint)


def _make_subset_masks(answer_types: list[str], defaults: Sequence[str]) -> dict[str, np.ndarray]:
    """Return a mask for each answer type. A name that is a key of a score gets a suffix."""
    subset_by_type = {}
    for answer_type in set(answer_types):
        subset = sanitize_text(answer_type).strip().lower()[:40]
        subset_by_type[answer_type] = f"{subset} (type)" if subset in SCORE_KEYS else subset
    extra_subsets = sorted(set(subset_by_type.values()) - {"", *defaults})
    if len(extra_subsets) > MAX_ANSWER_TYPES:
        extra_subsets = []
    subsets = to_object_array([subset_by_type[answer_type] for answer_type in answer_types])
    return {subset: subsets == subset for subset in (*defaults, *extra_subsets)}


def make_annotations(records: list[Record]) -> Annotations:
    is_gqa = bool(records) and all(record.is_gqa for record in records)
    answer_types = [record.answer_type for record in records]
    default_subsets = GQA_OOD_SUBSETS if is_gqa else VQA_ANSWER_TYPES
    return Annotations(
        references=to_object_array([record.references for record in records]),
        main_answers=to_object_array([record.main_answer for record in records]),
        question_types=to_object_array([record.question_type for record in records]),
        subset_masks=_make_subset_masks(answer_types, default_subsets),
        normalizers=EXACT_NORMALIZERS if is_gqa else OFFICIAL_NORMALIZERS,
    )


def make_split(name: str, questions: list[Record], answers: list[Record]) -> Split:
    """Combine two aligned lists. The split has no annotations if every answer is blank."""
    has_answers = any(record.main_answer for record in answers)
    return Split(
        name=name,
        ids=to_object_array([record.question_id for record in questions]),
        questions=to_object_array([record.question for record in questions]),
        image_ids=to_object_array([record.image_id for record in questions]),
        annotations=make_annotations(answers) if has_answers else None,
    )
