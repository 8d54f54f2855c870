"""Detecting feature files. Each format has a reader in this package, and none of them runs code."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import h5py

from common.datasets.feature_files.arrays import ARRAY_SUFFIXES, read_array_files
from common.datasets.feature_files.coco_labels import read_label_files
from common.datasets.feature_files.hdf5 import list_hdf5_dependencies, read_hdf5
from common.datasets.feature_files.tsv import is_feature_tsv, read_tsv
from common.datasets.features import FeatureSource
from common.datasets.input_files import PHOTO_SUFFIXES, InputFile, SkippedFiles, record_skipped_file
from common.datasets.questions import normalize_image_id
from common.errors import InputError

FEATURE_SUFFIXES = (".h5", ".hdf5", ".tsv", ".bin", ".mdb", ".tar")  # reported if unreadable
IGNORED_SUFFIXES = (
    ".json",
    ".jsonl",
    ".csv",
    ".jpg",
    ".jpeg",
    ".png",
    ".txt",
    ".pkl",
    ".py",
    ".md",
)
COCO_LABEL_PATH_PATTERN = re.compile(r"(?:^|/)labels/(?:train|val)2017/(\d{12})\.txt$")


def detect_feature_file(input_file: InputFile) -> FeatureSource | None:
    """Detect an HDF5 or TSV file by its content. Raise if only its suffix indicates features."""
    name = str(input_file)
    path = input_file.path
    if not input_file.is_compressed and h5py.is_hdf5(path):
        return FeatureSource(name, list_hdf5_dependencies(path), "", partial(read_hdf5, path))
    if is_feature_tsv(input_file):
        return FeatureSource(name, [path], input_file.member, partial(read_tsv, input_file))
    if input_file.name.endswith(FEATURE_SUFFIXES):
        raise InputError(f"{name} must be extracted, or has none of the layouts in docs/data.md")
    return None


def _match_image_id(stem: str, is_image_id: Callable[[str], object]) -> str | None:
    """Return the id of the image that an array file with this `stem` is named after."""
    base_name, suffix = os.path.splitext(stem)
    without_photo_suffix = base_name if suffix.lower() in PHOTO_SUFFIXES else stem
    without_leading_zeros = stem.lstrip("0") or "0"
    candidates = (normalize_image_id(stem), without_photo_suffix, without_leading_zeros)
    return next(filter(is_image_id, candidates), None)


def _make_array_source(name: str, files_by_id: dict[str, InputFile]) -> FeatureSource:
    paths = [input_file.path for input_file in files_by_id.values()]
    members = [(image_id, input_file.member) for image_id, input_file in files_by_id.items()]
    return FeatureSource(name, paths, members, partial(read_array_files, files_by_id), len(paths))


def find_feature_sources(
    files: list[InputFile], is_image_id: Callable[[str], object], skipped: SkippedFiles
) -> list[FeatureSource]:
    """Find the features among `files`. An array file is used if its name passes `is_image_id`."""
    sources = []
    array_groups: dict[str, dict[str, InputFile]] = defaultdict(dict)  # by directory and suffix
    for input_file in files:
        stem, suffix = os.path.splitext(input_file.name)
        if suffix in ARRAY_SUFFIXES:
            directory = str(input_file).rpartition(input_file.name)[0]
            files_by_id = array_groups[f"{directory}*{suffix}"]
            if image_id := _match_image_id(stem, is_image_id):
                files_by_id[image_id] = input_file
        elif suffix.lower() not in IGNORED_SUFFIXES:
            try:
                if source := detect_feature_file(input_file):
                    sources.append(source)
            except (InputError, OSError) as error:
                record_skipped_file(skipped, input_file, error)
    for pattern, files_by_id in array_groups.items():
        if files_by_id:
            sources.append(_make_array_source(pattern, files_by_id))
        else:
            skipped[Path(pattern)] = "no such file is named after an image id of the questions"
    for source in sources:
        for path in source.files:
            skipped.pop(path, None)  # an HDF5 shard is not a valid source by itself
    return sources


def find_coco_label_sources(
    files: list[InputFile], required_ids: Collection[str]
) -> list[FeatureSource]:
    """Return one source of COCO's labels if `files` label any of `required_ids`, else none."""
    label_files = {}
    for input_file in files:
        if match := COCO_LABEL_PATH_PATTERN.search(input_file.member or input_file.path.as_posix()):
            label_files[str(int(match[1]))] = input_file
    image_ids = sorted(filter(str.isdecimal, required_ids))
    files_by_id = {image_id: label_files.get(image_id) for image_id in image_ids}
    paths = list(dict.fromkeys(file.path for file in files_by_id.values() if file))
    if not paths:
        return []
    read = partial(read_label_files, files_by_id)
    return [FeatureSource(os.path.commonpath(paths), paths, image_ids, read, len(image_ids))]
