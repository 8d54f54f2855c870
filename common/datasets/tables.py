"""Reads a CSV, JSON or JSON Lines file as a table of named columns."""

import gc
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from common.datasets.cells import is_blank_cell
from common.datasets.csv_files import Row, parse_csv
from common.datasets.input_files import InputFile
from common.errors import CorruptFileError, InputError, find_duplicates

SUFFIXES = (".csv", ".json", ".jsonl")
MAX_BYTES = 2 * 2**30
CONVERSION_HINT = 'convert it to JSON Lines, as "Other shapes" in docs/data.md shows'
BINARY_FORMATS = {b"PAR1": "Parquet", b"ARRO": "Arrow", b"PK\3\4": "a workbook or an archive"}
VQA_ANSWER_KEYS = ("answer", "answer_confidence", "answer_id")
UNUSED_GQA_KEYS = set("semantic semanticStr annotations entailed equivalent types groups".split())
NON_WHITESPACE_PATTERN = re.compile(r"\S")


@dataclass(frozen=True)
class Table:
    file: InputFile
    rows: list[Row]
    is_gqa: bool = False  # GQA's layout: objects with "imageId", keyed by their question ids

    @cached_property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.rows)))

    def read_column[T](
        self, names: Sequence[str], convert: Callable[[object], T], hint: str = CONVERSION_HINT
    ) -> list[T]:
        """Convert each row's first non-blank cell under `names`. `hint` ends an error message."""
        values: list[T] = []
        try:
            for row in self.rows:
                cell = row.get(_select_column(row, names)) if names else None
                values.append(convert(cell))
        except ValueError as error:
            location = self.locate_cell(len(values), names)
            raise InputError(f"{location} {error}; {hint}") from None
        return values

    def locate_cell(self, row_index: int, names: Sequence[str]) -> str:
        """Return the file, row and column, for an error message."""
        name = _select_column(self.rows[row_index], names)
        return f'{self.file}, row {row_index + 1:,}: "{name}"'


def _select_column(row: Row, names: Sequence[str]) -> str:
    """Return the first of `names` whose cell is not blank, or else the first."""
    if len(names) == 1:  # the fast path
        return names[0]
    return next((name for name in names if not is_blank_cell(row.get(name))), names[0])


def _exceeds_size_limit(file: InputFile) -> bool:
    """Check the uncompressed size without holding the content in memory."""
    if (file.member or file.path.name).endswith((".gz", ".gzip")):  # gzip's size field overflows
        with file.open() as stream:
            stream.seek(MAX_BYTES)
            return bool(stream.read(1))
    return file.get_size() > MAX_BYTES


def _read_text(file: InputFile) -> str:
    with file.open() as stream:
        binary_format = BINARY_FORMATS.get(stream.read(4))
    if binary_format:
        raise InputError(f"{file} is {binary_format}; {CONVERSION_HINT}")
    if _exceeds_size_limit(file):
        raise InputError(f"{file} is over the limit of 2 GiB for a table; remove unused fields")
    with file.open() as stream:
        content = stream.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 at byte {error.start}; save it as UTF-8") from None


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Keep the collector from repeatedly traversing millions of new rows, which have no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@pause_garbage_collection()
def _parse_json_values(file: InputFile, text: str, decoder: json.JSONDecoder) -> list[Any]:
    """Return each top-level value: one for JSON, several for JSON Lines."""
    values: list[Any] = []
    try:
        next_value = NON_WHITESPACE_PATTERN.search(text)
        if not next_value:
            raise ValueError("the file is empty")
        while next_value:
            value, end = decoder.raw_decode(text, next_value.start())
            values.append(value)
            next_value = NON_WHITESPACE_PATTERN.search(text, end)
    except (ValueError, RecursionError) as error:
        message = f"{file} is truncated or not valid JSON ({error}); repair it"
        raise CorruptFileError(file.path, message) from None
    return values


def read_json(file: InputFile | Path) -> Any:
    """Return a JSON file's value, or a JSON Lines file's list of values."""
    if isinstance(file, Path):
        file = InputFile(file)
    values = _parse_json_values(file, _read_text(file), json.JSONDecoder())
    return values if len(values) > 1 else values[0]


def _make_compact_object(pairs: list[tuple[str, object]]) -> Row | str:
    """Drop VQA's and GQA's unused fields during parsing, as they would occupy gigabytes."""
    if len(pairs) == 3:  # the fast path for VQA v2's 6.6 million answer objects
        (first_key, value), (second_key, _), (third_key, _) = pairs
        if (first_key, second_key, third_key) == VQA_ANSWER_KEYS and type(value) is str:
            return sys.intern(value)
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the id or key {find_duplicates(key for key, _ in pairs)[0]} is repeated")
    answer = row.get("answer")
    if type(answer) is str and len(row) > 1 and all(key in VQA_ANSWER_KEYS for key in row):
        return sys.intern(answer)
    if "imageId" in row:
        return {key: value for key, value in pairs if key not in UNUSED_GQA_KEYS}
    return row


def _is_row_list(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)


def _convert_json_object(
    file: InputFile, content: dict[str, Any], is_field_name: Callable[[str], bool], list_key: str
) -> Table:
    """The object is one row, or wraps a list of rows, or maps ids to rows or to answers."""
    row_lists = {key: value for key, value in content.items() if _is_row_list(value)}
    if any(is_field_name(key) for key in content if key not in row_lists):
        return Table(file, [content])
    if list_key in row_lists:
        return Table(file, row_lists[list_key])
    if len(row_lists) == 1:
        return Table(file, *row_lists.values())
    if all(isinstance(value, dict) for value in content.values()):
        rows = [{"question_id": key, **row} for key, row in content.items()]
        return Table(file, rows, is_gqa=all("imageId" in row for row in rows))
    if row_lists or any(isinstance(value, dict) for value in content.values()):
        return Table(file, [])
    return Table(file, [{"question_id": key, "answer": value} for key, value in content.items()])


def parse_table_file(
    file: InputFile, is_field_name: Callable[[str], bool], list_key: str = ""
) -> Table:
    """Read `file`. `is_field_name` locates the header, and `list_key` selects among JSON lists."""
    text = _read_text(file)
    name = file.name.lower()
    starts_like_json = re.match(r"\s*[\[{]", text) and not name.endswith((".csv", ".tsv"))
    if name.endswith((".json", ".jsonl")) or starts_like_json:
        decoder = json.JSONDecoder(object_pairs_hook=_make_compact_object)
        values = _parse_json_values(file, text, decoder)
        content = values if len(values) > 1 else values[0]
        if isinstance(content, dict):
            table = _convert_json_object(file, content, is_field_name, list_key)
        else:
            table = Table(file, content if isinstance(content, list) else [])
    else:
        table = Table(file, parse_csv(text, str(file), is_field_name))
    if not (table.rows and all(isinstance(row, dict) for row in table.rows)):
        raise InputError(f"{file} has no rows with named fields; if it has data, {CONVERSION_HINT}")
    return table
