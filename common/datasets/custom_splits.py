"""Reads the splits of a user's data set: from one file per split, or from one table for all."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain

from common.datasets.cells import convert_text
from common.datasets.discovery import DiscoveredFiles
from common.datasets.fields import FieldNames, find_field_columns, read_table
from common.datasets.input_files import InputFile, describe_skipped_files
from common.datasets.questions import make_annotations
from common.datasets.splits import SPLIT_BY_FIELD_VALUE, read_split, read_splits_by_field
from common.datasets.store import SPLIT_NAMES
from common.datasets.tables import CONVERSION_HINT, SUFFIXES, Table
from common.errors import InputError, format_items
from data import Split

MAX_SEARCHED_TABLES = 20  # with more in --from, none is opened in search of a split field


def read_custom_splits(
    discovered: DiscoveredFiles, field_names: FieldNames
) -> tuple[list[Split], list[InputFile]]:
    """Return train, test and any val, and their files.

    Without a test split, val is the test. Without a train split, train is empty.
    """
    files_by_split = {name: discovered.find_split_files(name) for name in SPLIT_NAMES}
    if files_by_split["val"] == files_by_split["test"]:
        files_by_split["val"] = []
    all_files = chain.from_iterable(files_by_split.values())
    files = list(dict.fromkeys(all_files))  # one table may be specified for several splits
    table = _find_combined_table(files, discovered, field_names)
    if table:
        files = [table.file]
        splits = read_splits_by_field(table, field_names)
    else:
        splits = {
            name: read_split(name, split_files[:1], split_files[1:], field_names)
            for name, split_files in files_by_split.items()
            if split_files
        }

    if "train" not in splits and (not splits or _has_unused_train_file(discovered, files)):
        raise _make_missing_split_error("train", discovered)
    if "test" not in splits:
        if "val" not in splits:
            raise _make_missing_split_error("test", discovered)
        splits["test"] = replace(splits.pop("val"), name="test")
    if "train" not in splits:
        empty_split = splits["test"].take(slice(0), "train")
        annotations = empty_split.annotations or make_annotations([])
        splits["train"] = replace(empty_split, annotations=annotations)
    return [splits[name] for name in SPLIT_NAMES if name in splits], files


def _find_combined_table(
    split_files: list[InputFile], discovered: DiscoveredFiles, field_names: FieldNames
) -> Table | None:
    """Return the table whose split field has several values, if no other question file exists."""
    if len(split_files) > 1:
        return None
    candidates = split_files or [f for f in discovered.local_files if f.name.endswith(SUFFIXES)]
    if len(candidates) > MAX_SEARCHED_TABLES:
        return None
    combined_tables = []
    for file in candidates:
        with suppress(InputError):  # reading it as a split reports the error
            table = read_table(file, field_names, "questions")
            names = find_field_columns(table, "split", field_names)
            values = {value.strip().lower() for value in table.read_column(names, convert_text)}
            if len(values) > 1 and not values.isdisjoint(SPLIT_BY_FIELD_VALUE):
                combined_tables.append(table)
    if len(combined_tables) > 1:
        first, second = (table.file for table in combined_tables[:2])
        raise InputError(f"both {first} and {second} have a split field; specify one with --train")
    return combined_tables[0] if combined_tables else None


def _has_unused_train_file(discovered: DiscoveredFiles, used_files: list[InputFile]) -> bool:
    """Return whether a file such as training.csv suggests that a train split was intended."""
    if discovered.options.test:
        return False
    suffixes = (*SUFFIXES, ".parquet", ".txt", ".xlsx")
    names = [file.name.lower() for file in discovered.local_files if file not in used_files]
    return any("train" in name and name.endswith(suffixes) for name in names)


def _make_missing_split_error(name: str, discovered: DiscoveredFiles) -> InputError:
    hint = f"specify the file with --{name}, or if it is neither format, {CONVERSION_HINT}"
    if name == "test":
        hint += ". If one table has all splits, add --fields split=NAME"
    else:
        hint += ". To prepare only a test split, specify its file with --test"
    return InputError(
        f"found no {name}.csv or {name}.json among {format_items(discovered.local_files)}; "
        f"{hint}{describe_skipped_files(discovered.skipped_files)}"
    )
