"""Reads and writes `ROOT/NAME/prepared.npz`: a data set's questions, annotations and metadata."""

import hashlib
import json
import math
import os
import shutil
import time
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from common.datasets import features
from common.datasets.benchmarks import get_benchmark
from common.datasets.glove import WordVectors
from common.datasets.questions import to_object_array
from common.errors import InputError
from common.storage.digests import FileDigests, relocate_path
from common.storage.files import atomic_write
from common.storage.format import FORMAT_VERSION
from common.storage.migration import migrate_metadata, migrate_shift_flags
from data import Split
from eval import EXACT_NORMALIZERS, LENIENT_NORMALIZERS, OFFICIAL_NORMALIZERS, Annotations

PREPARED_FILE = "prepared.npz"
SPLIT_NAMES = ("train", "test", "val")
UNUSED_PART_RETENTION_SECONDS = 7 * 86400  # an interrupted preparation may still reuse the part
NORMALIZERS_BY_NAME = {
    "official": OFFICIAL_NORMALIZERS,
    "own": LENIENT_NORMALIZERS,
    "exact": EXACT_NORMALIZERS,
}
Arrays = dict[str, np.ndarray]


class FeatureMetadata(TypedDict):
    """The origin of a data set's features."""

    origins: dict[str, FileDigests]  # the input files of each converted part
    encoder: NotRequired[dict[str, Any] | None]  # the encoder's settings, if computed from photos
    labels: NotRequired[bool | None]  # whether they are COCO's labeled boxes


class Metadata(FeatureMetadata):
    """The JSON object stored under the key "about"."""

    features: list[str]  # the converted parts, as directory names
    flags: list[str]  # the data.py flags that prepare it again
    sources: FileDigests  # the question, annotation and GloVe files
    spelling: str  # a key of NORMALIZERS_BY_NAME
    min_count: int
    rms: NotRequired[float]  # root mean square of the training features
    scale: NotRequired[float]
    skipped: NotRequired[dict[str, int]]  # per split, the questions dropped by --skip-missing
    cut: NotRequired[list[Any]]  # the flags of tools.shift, if that wrote the data set
    # write_dataset adds the following keys.
    format: NotRequired[int]
    digest: NotRequired[str]  # of the questions, annotations and word vectors
    root: NotRequired[str]


def _encode_json(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _decode_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def _encode_values(key: str, values: Iterable[object], shape: tuple[int, ...]) -> Arrays:
    """Dictionary-encode `values`: the distinct ones as JSON, and an array of indices into those."""
    index_by_value: dict[object, int] = defaultdict(count().__next__)
    indices = np.fromiter(map(index_by_value.__getitem__, values), np.int32, math.prod(shape))
    return {f"values:{key}": _encode_json(list(index_by_value)), key: indices.reshape(shape)}


def _encode_column(key: str, values: np.ndarray) -> Arrays:
    return _encode_values(key, values, values.shape)


def _decode_column(arrays: Arrays, key: str) -> np.ndarray:
    distinct_values = to_object_array(_decode_json(arrays[f"values:{key}"]))
    return distinct_values[arrays[key]]


def _encode_references(key: str, references: np.ndarray) -> Arrays:
    """Encode the tuples as a matrix, padded with None."""
    width = max(map(len, references), default=0)
    padded_rows = (row + (None,) * (width - len(row)) for row in references)
    return _encode_values(key, chain.from_iterable(padded_rows), (len(references), width))


def _decode_references(arrays: Arrays, key: str) -> np.ndarray:
    distinct_values = _decode_json(arrays[f"values:{key}"])
    padding_index = distinct_values.index(None) if None in distinct_values else -1
    is_answer = arrays[key] != padding_index
    answers = iter(to_object_array(distinct_values)[arrays[key][is_answer]])
    return to_object_array([tuple(islice(answers, n)) for n in is_answer.sum(1).tolist()])


def _encode_split(split: Split) -> Arrays:
    name = split.name
    arrays = _encode_column(f"{name}:ids", split.ids)
    arrays |= _encode_column(f"{name}:text", split.questions)
    arrays |= _encode_column(f"{name}:images", split.image_ids)
    annotations = split.annotations
    if annotations:
        arrays |= _encode_references(f"{name}:given", annotations.references)
        arrays |= _encode_column(f"{name}:main", annotations.main_answers)
        arrays |= _encode_column(f"{name}:types", annotations.question_types)
        for subset, mask in annotations.subset_masks.items():
            arrays[f"{name}:group:{subset}"] = mask
    return arrays


def _decode_split(arrays: Arrays, name: str, normalizers_name: str) -> Split:
    annotations = None
    if f"{name}:given" in arrays:
        prefix = f"{name}:group:"
        annotations = Annotations(
            references=_decode_references(arrays, f"{name}:given"),
            main_answers=_decode_column(arrays, f"{name}:main"),
            question_types=_decode_column(arrays, f"{name}:types"),
            subset_masks={
                key.removeprefix(prefix): mask
                for key, mask in arrays.items()
                if key.startswith(prefix)
            },
            normalizers=NORMALIZERS_BY_NAME[normalizers_name],
        )
    return Split(
        name=name,
        ids=_decode_column(arrays, f"{name}:ids"),
        questions=_decode_column(arrays, f"{name}:text"),
        image_ids=_decode_column(arrays, f"{name}:images"),
        annotations=annotations,
    )


def write_dataset(
    directory: Path, metadata: Metadata, splits: list[Split], glove: WordVectors
) -> None:
    """Write the prepared file atomically."""
    arrays = {
        "glove": np.array(list(glove.values()), np.float32),
        "words": _encode_json(list(glove)),
    }
    for split in splits:
        arrays |= _encode_split(split)
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(array.ravel().data)
    stored_metadata: Metadata = {
        **metadata,
        "format": FORMAT_VERSION,
        "digest": digest.hexdigest()[:16],
        "root": os.path.abspath(directory.parent),
    }
    arrays["about"] = _encode_json(stored_metadata)
    with atomic_write(directory / PREPARED_FILE) as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def _update_metadata(stored: dict[str, Any], directory: Path) -> Metadata:
    """Migrate `stored` to the current format, and relocate its paths if the root has moved."""
    if stored["format"] > FORMAT_VERSION:
        raise InputError(f"{directory / PREPARED_FILE} is from a later release; upgrade this code")
    if stored["format"] == 1:
        features_directory = directory.parent / features.FEATURES_DIRECTORY
        normalizers_name = get_benchmark(directory.name).normalizers_name
        stored = migrate_metadata(stored, features_directory, normalizers_name)
    metadata = cast(Metadata, migrate_shift_flags(stored))
    roots = metadata["root"], os.path.abspath(directory.parent)

    def relocate_files(digests: FileDigests) -> FileDigests:
        return {relocate_path(path, *roots): digest for path, digest in digests.items()}

    metadata["flags"] = [relocate_path(argument, *roots) for argument in metadata["flags"]]
    metadata["sources"] = relocate_files(metadata["sources"])
    for part, digests in metadata["origins"].items():
        metadata["origins"][part] = relocate_files(digests)
    return metadata


def _read_prepared_file(directory: Path, metadata_only: bool) -> tuple[Metadata, Arrays]:
    path = directory / PREPARED_FILE
    try:
        with path.open("rb") as stream, np.load(stream) as archive:
            stored_metadata = _decode_json(archive["about"])
            arrays = {} if metadata_only else dict(archive)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is truncated or corrupt ({error})") from None
    return _update_metadata(stored_metadata, directory), arrays


def read_metadata(directory: Path) -> Metadata:
    metadata, _ = _read_prepared_file(directory, metadata_only=True)
    return metadata


def read_dataset(directory: Path) -> tuple[Metadata, dict[str, Split], WordVectors]:
    metadata, arrays = _read_prepared_file(directory, metadata_only=False)
    splits = {
        name: _decode_split(arrays, name, metadata["spelling"])
        for name in SPLIT_NAMES
        if f"{name}:ids" in arrays
    }
    glove = dict(zip(_decode_json(arrays["words"]), arrays["glove"]))
    return metadata, splits, glove


def list_prepared_datasets(root: Path) -> dict[str, Metadata]:
    """Return the metadata of each readable data set under `root`, by name."""
    metadata_by_name = {}
    for path in sorted(root.glob(f"*/{PREPARED_FILE}")):
        with suppress(InputError):
            metadata_by_name[path.parent.name] = read_metadata(path.parent)
    return metadata_by_name


def remove_unused_features(root: Path, replaced_parts: list[str]) -> None:
    """Remove each converted part that no data set uses, if it is expired or in `replaced_parts`."""
    metadata_by_name = list_prepared_datasets(root)
    if len(metadata_by_name) < len(list(root.glob(f"*/{PREPARED_FILE}"))):
        return  # an unreadable data set may use any part
    used_parts = {part for metadata in metadata_by_name.values() for part in metadata["features"]}
    for directory in (root / features.FEATURES_DIRECTORY).glob("[0-9a-f]" * 16 + "*"):
        is_expired = directory.stat().st_mtime < time.time() - UNUSED_PART_RETENTION_SECONDS
        if directory.name not in used_parts and (is_expired or directory.name in replaced_parts):
            shutil.rmtree(directory, ignore_errors=True)
