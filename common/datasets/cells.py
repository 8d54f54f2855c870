"""Converts a table's cells to ids, text and answers, in the same way for every file format.

Text keeps its spelling: whether "2.0" equals "2" is decided by the normalizers in eval.py. Each
function raises ValueError for a cell of an unsupported shape.
"""

import ast
import json
import re
import sys
import warnings
from contextlib import suppress

Id = str | int
References = tuple[str, ...]

MAX_REFERENCES = 100  # per question
MAX_LITERAL_LENGTH = 2**16  # a longer cell is not parsed as a list
# How databases, pandas and spreadsheets write a missing value. "none" and "n/a" are answers.
MISSING_MARKERS = frozenset(["", "null", "NULL", "nan", "NaN", "<NA>", "#N/A", r"\N"])
FLOAT_ID_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,14})\.0+")
STRING_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A tuple of numbers, such as (1, 2), is text: it is usually a coordinate.
LITERAL_START_PATTERN = re.compile(r"""[\[{]|\(\s*(?:['"{]|np\.)""")
# Text that is evidently a collection, even if it cannot be parsed.
COLLECTION_PATTERN = re.compile(
    rf"""\[\s*(?:[\w.]+,\s*)*(?:[\w.]+\()?['"{{].*\]|\{{\s*['"].*\}}"""
    rf"|\(\s*{STRING_LITERAL}\s*,.*\)|array\(\[.*\)",
    re.DOTALL,
)
# NumPy prints an array as ['a' 'b'], without commas, and a scalar as np.str_('a').
STRING_LITERAL_PATTERN = re.compile(rf"""({STRING_LITERAL})(\s+(?=['"]))?""")
NUMPY_TYPE_PATTERN = re.compile(rf"({STRING_LITERAL})|np\.(?:str_|u?int\d+|float\d+)(?=\()")


def is_missing(text: str) -> bool:
    return text.strip() in MISSING_MARKERS


def is_blank_cell(value: object) -> bool:
    """Return whether the cell is a missing value or an empty list."""
    if isinstance(value, str):
        return is_missing(value) or value.strip() == "[]"
    return value is None or value != value or value == []


def _convert_integral_float(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _format_scalar(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN differs from itself
        return ""
    if isinstance(value, int | float):
        return str(_convert_integral_float(value)).lower()
    raise ValueError(f"contains a {'list' if isinstance(value, list) else 'nested object'}")


def convert_text(value: object) -> str:
    """Return the cell as text, or "" for a missing value."""
    text = _format_scalar(value)
    return "" if is_missing(text) else text


def convert_id(value: object) -> Id:
    """Return an integer or text. A column with a missing value makes pandas write 7 as 7.0."""
    value = _convert_integral_float(value)
    if type(value) is int:
        return value
    text = convert_text(value).strip()
    match = FLOAT_ID_PATTERN.fullmatch(text)
    return int(match[1]) if match else text


def parse_literal(value: object) -> object:
    """Return the list or dict that `value` spells in JSON or Python syntax, or else `value`.

    A tuple becomes a list.
    """
    if not isinstance(value, str) or len(value) > MAX_LITERAL_LENGTH:
        return value
    text = value.strip()
    if not (LITERAL_START_PATTERN.match(text) and text.endswith(("]", "}", ")"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    text = STRING_LITERAL_PATTERN.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    text = NUMPY_TYPE_PATTERN.sub(r"\1", text)
    parse_errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*parse_errors), warnings.catch_warnings(action="ignore"):
        literal = ast.literal_eval(text)  # evaluates no code
        if isinstance(literal, list | dict):
            return literal
        if isinstance(literal, tuple) and text.startswith("("):
            return list(literal)
    return value


def _convert_list_element(element: object) -> str:
    if isinstance(element, dict) and "answer" in element:  # VQA's layout
        element = element["answer"]
    return sys.intern(_format_scalar(element))


def convert_references(value: object) -> References:
    """Return a question's reference answers, or ("",) if it has none.

    The elements of a list are literal text. Ten or more keep their blanks, as they do officially.
    """
    value = parse_literal(value)
    if isinstance(value, str) and COLLECTION_PATTERN.fullmatch(value.strip()):
        raise ValueError("contains a list that is neither valid JSON nor a Python literal")
    if not isinstance(value, list):
        return (convert_text(_convert_list_element(value)).strip(),)
    if len(value) > MAX_REFERENCES:
        raise ValueError(f"contains {len(value):,} answers, not 1 to {MAX_REFERENCES}")
    references = tuple([x if type(x) is str else _convert_list_element(x) for x in value])
    if len(references) >= 10 and any(map(str.strip, references)):
        return references
    return tuple(filter(None, map(str.strip, references))) or ("",)


def convert_verbatim_prediction(value: object) -> str:
    """Return a model's answer without parsing it. It may be a missing-value marker, as "nan" is."""
    return _format_scalar(value).strip()


def convert_prediction(value: object) -> str:
    """Return a model's answer. A list is read as references are, and must have one answer."""
    value = parse_literal(value)
    if not isinstance(value, list | dict):
        return convert_verbatim_prediction(value)
    answers = convert_references(value)
    if len(answers) > 1:
        raise ValueError(f"is a list of {len(answers)} answers")
    return answers[0]
