"""Maps fields, such as image_id, to a table's columns: by --fields, or by their default names."""

import re
from collections.abc import Sequence

from common.datasets.input_files import InputFile
from common.datasets.tables import CONVERSION_HINT, Table, parse_table_file
from common.errors import InputError, format_items

FieldNames = dict[str, str]  # the column that --fields assigns to each field
Columns = dict[str, list[str]]  # the columns of each field that a table has, preferred first
DATA_FIELDS = (
    "question_id",
    "image_id",
    "question",
    "answer",
    "question_type",
    "answer_type",
    "multiple_choice_answer",
    "split",
)
RESULTS_FIELDS = (*DATA_FIELDS, "prediction")


def normalize_column_name(name: str) -> str:
    """Make "question_id", "questionId" and "Question ID" equal."""
    return re.sub(r"[\s_-]", "", name).lower()


# A JSON object that wraps the rows may have a "split" key itself.
HEADER_NAMES = {normalize_column_name(field) for field in RESULTS_FIELDS} - {"split"} | {"answers"}


def parse_field_names(arguments: Sequence[str], fields: Sequence[str] = DATA_FIELDS) -> FieldNames:
    """Parse the FIELD=NAME arguments of --fields."""
    field_names = {}
    for argument in arguments:
        field, _, name = argument.partition("=")
        if field not in fields or not name:
            raise InputError(f"--fields takes FIELD=NAME, with FIELD one of {', '.join(fields)}")
        field_names[field] = name
    return field_names


def read_table(file: InputFile, field_names: FieldNames, list_key: str = "") -> Table:
    """Read a table whose header has default column names or those in `field_names`."""

    def is_field_name(name: str) -> bool:
        return name in field_names.values() or normalize_column_name(name) in HEADER_NAMES

    return parse_table_file(file, is_field_name, list_key)


def find_field_columns(table: Table, field: str, field_names: FieldNames) -> list[str]:
    """Return the columns of `table` that hold `field`, preferred first."""
    if field in field_names:
        return [name for name in table.column_names if name == field_names[field]]
    default_names = ["answers", "answer"] if field == "answer" else [normalize_column_name(field)]
    return [
        name
        for default_name in default_names
        for name in table.column_names
        if normalize_column_name(name) == default_name
    ]


def find_columns(table: Table, field_names: FieldNames, required_fields: Sequence[str]) -> Columns:
    """Return the columns of every field. Raise if one of `required_fields` has none."""
    columns = {field: find_field_columns(table, field, field_names) for field in RESULTS_FIELDS}
    missing_fields = [field for field in dict.fromkeys(required_fields) if not columns[field]]
    if missing_fields:
        missing_names = " or ".join(field_names.get(field, field) for field in missing_fields)
        raise InputError(
            f"{table.file} has no {missing_names} among its fields "
            f"({format_items(table.column_names, 20)}); "
            f"{_format_hint(table, field_names, columns, missing_fields)}"
        )
    return columns


def _format_hint(
    table: Table, field_names: FieldNames, columns: Columns, missing_fields: list[str]
) -> str:
    """Suggest --fields only if enough unused columns exist whose cells are not nested."""
    used_names = {names[0] for names in columns.values() if names}
    unused_names = [name for name in table.column_names if name not in used_names]
    nested_names = [name for name in unused_names if _is_nested(table.rows[0].get(name))]
    # A list of objects can hold the answers, but no other field.
    answer_list_count = sum(isinstance(table.rows[0][name], list) for name in nested_names)
    usable_count = len(unused_names) - len(nested_names)
    if "answer" in missing_fields:
        usable_count += min(answer_list_count, 1)
    can_rename = usable_count >= len(missing_fields)

    kept_pairs = [f"{key}={name}" for key, name in field_names.items() if key not in missing_fields]
    new_pairs = [f"{field}=NAME" for field in missing_fields]
    rename_hint = f"specify it with --fields {' '.join(kept_pairs + new_pairs)}"
    if nested_names and can_rename:
        return f"if it is nested, as in {nested_names[0]}, {CONVERSION_HINT}; else {rename_hint}"
    if nested_names:
        return f"its rows are nested in {nested_names[0]}, so {CONVERSION_HINT}"
    if can_rename:
        return rename_hint
    if any(field in field_names for field in missing_fields):
        return "correct the name in --fields, or add that field"
    return f"add {' and '.join(missing_fields)} to each row"


def _is_nested(cell: object) -> bool:
    elements = cell if isinstance(cell, list) else [cell]
    return any(isinstance(element, dict) for element in elements)
