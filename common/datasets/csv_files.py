"""Reads CSV as spreadsheets and scripts save it, and writes CSV whose text cells stay text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from common.errors import InputError, find_duplicates, format_items

Row = dict[str, object]

DELIMITERS = ",;\t"
HEADER_SEARCH_LINES = 100
DELIMITER_LINE_PATTERN = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])')  # Excel's "sep=;"
INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,14}")
ESCAPED_FILE_COLUMNS = {"prediction", "all_answers"}  # they identify the output of eval.py --out

# A spreadsheet computes a formula, and rewrites a number, date, time, boolean or error value.
FORMULA_START = r"""['"\s]*[-+=@\uff0b\uff0d\uff1d\uff20]"""
MONTH_NAMES = """january february march april may june july august september october november
december sept jan feb mar apr jun jul aug sep oct nov dec""".split()
NUMBER_OR_DATE = rf"(?=.*\d)(?:[\W\d_]|{'|'.join(MONTH_NAMES)}|[ap]m?|[etz])++$"
REWRITTEN_PATTERN = re.compile(
    rf"{FORMULA_START}|['\t\r\n#]|\s*(?:true|false)\s*$|(?![1-9][0-9]{{0,10}}$|0$){NUMBER_OR_DATE}",
    re.IGNORECASE | re.DOTALL,
)
# Opened with another delimiter, the text after that character starts a cell of its own.
INNER_FORMULA_PATTERN = re.compile(rf"(?<=[,;|\t\r\n])(?={FORMULA_START})")
INNER_ESCAPE_PATTERN = re.compile(rf"(?<=[,;|\t\r\n])'(?={FORMULA_START})")


def escape_cell(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet would start a formula or rewrite the text."""
    text = INNER_FORMULA_PATTERN.sub("'", text)
    return f"'{text}" if REWRITTEN_PATTERN.match(text) else text


def unescape_cell(text: str) -> str:
    """Invert `escape_cell`."""
    if text.startswith("'") and REWRITTEN_PATTERN.match(text, 1):
        text = text[1:]
    return INNER_ESCAPE_PATTERN.sub("", text)


def format_csv(rows: Iterable[Sequence[str | float]]) -> bytes:
    """Return the rows as CSV with escaped text, and the byte order mark that Excel needs."""
    stream = io.StringIO()
    writer = csv.writer(stream)
    for row in rows:
        writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in row)
    return stream.getvalue().encode("utf-8-sig", "replace")


def _read_lines(text: str, delimiter: str) -> Iterator[list[str]]:
    """Parse leniently, as the header search does not know the delimiter yet."""
    stream = io.StringIO(text[: 2**20], newline="")
    return csv.reader(stream, delimiter=delimiter, skipinitialspace=True)


def _find_header(
    text: str, delimiters: str, is_field_name: Callable[[str], bool]
) -> tuple[str, int]:
    """Return the delimiter, and the index of the header among the parsed lines.

    The header has the most field names. Ties go to the line whose cell count most lines share, and
    then to the earlier delimiter and line. A title may therefore precede it.
    """
    best_rank = (0, 0)
    best_candidate = (delimiters[0], 0)
    for delimiter in delimiters:
        lines = list(islice(_read_lines(text, delimiter), HEADER_SEARCH_LINES))
        cell_counts = list(map(len, lines))
        for index, cells in enumerate(lines):
            names = {cell.strip() for cell in cells} - {""}
            rank = (sum(map(is_field_name, names)), cell_counts.count(len(cells)))
            if len(names) > 1 and rank > best_rank:
                best_rank = rank
                best_candidate = (delimiter, index)
    return best_candidate


def _make_row(header: list[str], cells: list[str], is_escaped: bool) -> Row:
    """A short line lacks its last fields, as a JSON object would. An integer keeps its type."""
    if any(cells[len(header) :]):
        raise csv.Error("it has more cells than the header")
    row: Row = {}
    for name, cell in zip(header, cells):
        text = unescape_cell(cell) if is_escaped else cell
        if name:
            row[name] = int(text) if INTEGER_PATTERN.fullmatch(text) else text
    return row


def parse_csv(text: str, file_name: str, is_field_name: Callable[[str], bool]) -> list[Row]:
    """Return the rows below the header, without empty lines and repetitions of the header."""
    csv.field_size_limit(2**31 - 1)
    delimiters = "\t,;" if ".tsv" in file_name.lower() else DELIMITERS
    delimiter_line = DELIMITER_LINE_PATTERN.match(text)
    if delimiter_line and delimiter_line[1] not in '"\r':
        delimiters = delimiter_line[1]
        text = text[delimiter_line.end() :]
    delimiter, header_index = _find_header(text, delimiters, is_field_name)
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    lines = ([cell.strip() for cell in line] for line in islice(reader, header_index, None))
    rows = []
    cells: list[str] = []  # after the loop, the last row
    try:
        header = next(lines, [])
        is_escaped = ESCAPED_FILE_COLUMNS.issubset(header)
        for cells in lines:
            if any(cells) and cells != header:
                rows.append(_make_row(header, cells, is_escaped))
    except csv.Error as error:
        raise InputError(
            f"{file_name}, line {reader.line_num:,}: {error}; enclose text that contains "
            f"{delimiter!r} or a double quote in double quotes, and double the quotes inside it"
        ) from None
    if any(cells) and len(cells) < len(header) and not text.endswith(("\r", "\n")):
        raise InputError(
            f"{file_name}, line {reader.line_num:,}: the last row has too few cells "
            f"({len(cells)} of {len(header)}), so the file is truncated; save it again"
        )
    duplicate_names = find_duplicates(filter(None, header))
    if duplicate_names:
        names = format_items(duplicate_names)
        raise InputError(f"{file_name} has two columns named {names}; rename one")
    return rows
