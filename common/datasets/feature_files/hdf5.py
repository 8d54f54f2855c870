"""HDF5 files of many images, in the layouts that docs/data.md lists."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import repeat
from math import prod
from pathlib import Path

import h5py
import numpy as np

from common.datasets.questions import normalize_image_id
from common.datasets.regions import (
    UNKNOWN_SIZE,
    ImageRegions,
    check_feature_shape,
    make_regions_without_boxes,
)
from common.datasets.tables import read_json
from common.errors import InputError, format_items
from common.storage.safe_pickle import read_pickle

BLOCK_BYTES = 2**26
MAX_METADATA_BYTES = 2**28  # of each dataset that is read whole: ids, sizes and spans
MAX_BOX_COLUMNS = 16  # of "spatial_features", which usually has 6
MAX_LINK_DEPTH = 8
FEATURE_KEYS = ("features", "image_features")
BOX_KEYS = ("boxes", "image_bb")
ALL_KEYS = (*FEATURE_KEYS, *BOX_KEYS, "ids", "widths", "heights", "spatial_features", "pos_boxes")
INDEX_SUFFIXES = ("_imgid2idx.pkl", "_imgid2img.pkl", "_imgid2idx.json", "_imgid2img.json")


@contextmanager
def _open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path) as file:
            yield file
    except (OSError, ValueError, TypeError, KeyError, IndexError, RuntimeError) as error:
        if "unable to lock file" in str(error):
            # The file is not read regardless, because a writer's unflushed rows read as zeros.
            raise InputError(
                f"{path} is locked; close it in the program that is writing it, or if there is "
                "none, set HDF5_USE_FILE_LOCKING=FALSE"
            ) from None
        if isinstance(error, PermissionError):
            raise
        message = f"{path} is truncated or corrupt ({error}); replace it with a new copy"
        raise InputError(message) from None


def _load_filters(path: Path, dataset: h5py.Dataset) -> None:
    """Register the compression filters that `dataset` needs, or raise."""
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        filter_id = properties.get_filter(index)[0]
        if not h5py.h5z.filter_avail(filter_id):
            with suppress(ModuleNotFoundError):
                importlib.import_module("hdf5plugin")  # the import registers its filters
        if not h5py.h5z.filter_avail(filter_id):
            raise InputError(
                f"{path} needs the plugin for HDF5 compression filter {filter_id}; "
                "run pip install hdf5plugin, or save the file with gzip compression"
            )


def _find_index_file(path: Path) -> Path | None:
    """Return the file beside `path` that maps image ids to rows."""
    for suffix in INDEX_SUFFIXES:
        index_path = path.with_name(path.stem + suffix)
        if index_path.exists():
            return index_path
    return None


def _make_missing_ids_error(path: Path) -> InputError:
    return InputError(f'{path} has no "ids"; add them, or {path.stem}_imgid2idx.pkl or .json')


def _resolve_link(path: Path, target_name: str) -> Path | None:
    """Return the file that a link in `path` refers to, trying the locations that HDF5 tries."""
    if target_name == ".":
        return path
    candidates = (
        path.parent / target_name,
        path.resolve().parent / target_name,
        path.with_name(Path(target_name).name),
        Path(target_name),
    )
    return next(filter(Path.is_file, candidates), None)


def _list_linked_files(path: Path, key: str, depth: int = 0) -> list[Path]:
    """List the other files that store the dataset `key`. HDF5 reads a missing shard as zeros."""
    with _open_hdf5(path) as file:
        link = file.get(key, getlink=True)
        if link is None and depth > 0:
            raise InputError(f'{path} lacks "{key}", to which another file links; replace it')
        if isinstance(link, h5py.ExternalLink):
            targets = {(link.filename, link.path)}
        else:
            dataset = file.get(key)
            if not isinstance(dataset, h5py.Dataset):
                return []
            if not dataset.is_virtual:
                _load_filters(path, dataset)
                return [Path(name) for name, _offset, _size in dataset.external or []]
            targets = {(shard.file_name, shard.dset_name) for shard in dataset.virtual_sources()}
    linked_files = []
    for target_name, target_key in sorted(targets):
        target_path = _resolve_link(path, target_name)
        if target_path is None or depth > MAX_LINK_DEPTH:
            raise InputError(f"{path} links to {target_name}, which is missing; restore it")
        linked_files += [target_path, *_list_linked_files(target_path, target_key, depth + 1)]
    return linked_files


def list_hdf5_dependencies(path: Path) -> list[Path]:
    """List every file that determines the features. Raise if features or ids are missing."""
    with _open_hdf5(path) as file:
        keys = list(file)
    if set(keys).isdisjoint(FEATURE_KEYS):
        raise InputError(f'{path} has no "features", only {format_items(keys)}')
    dependencies = [path]
    if index_path := _find_index_file(path):
        dependencies.append(index_path)
    elif "ids" not in keys:
        raise _make_missing_ids_error(path)
    for key in ALL_KEYS:
        dependencies += _list_linked_files(path, key)
    return dependencies


def _get_dataset(path: Path, file: h5py.File, *keys: str) -> h5py.Dataset | None:
    """Return the first of `keys` that `file` has, without reading its values."""
    for key in keys:
        if key in file:
            dataset = file[key]
            if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
                raise InputError(f'{path}: "{key}" is not an array; save it with a row per image')
            return dataset
    return None


def _read_metadata(path: Path, dataset: h5py.Dataset) -> np.ndarray:
    if dataset.nbytes > MAX_METADATA_BYTES:
        raise InputError(
            f'{path}: "{dataset.name.lstrip("/")}" has {dataset.nbytes:,} bytes, which exceeds the '
            f"limit of {MAX_METADATA_BYTES:,}; save one entry per image"
        )
    return dataset[:]


def _decode_id(path: Path, value: object) -> object:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float):
        if not value.is_integer():
            raise InputError(f"{path} has the id {value}; use integers or strings")
        return int(value)
    return value


def _read_index_file(path: Path) -> list[object]:
    """Return the image ids in the order of their rows."""
    row_by_id = read_json(path) if path.suffix == ".json" else read_pickle(path)
    if not isinstance(row_by_id, dict) or set(row_by_id.values()) != set(range(len(row_by_id))):
        raise InputError(f"{path} does not map each image id to a unique row; replace it")
    return sorted(row_by_id, key=row_by_id.__getitem__)


def _read_image_ids(path: Path, file: h5py.File, image_count: int) -> list[str]:
    dataset = _get_dataset(path, file, "ids")
    if dataset is not None:
        values = _read_metadata(path, dataset).ravel().tolist()
        image_ids = [_decode_id(path, value) for value in values]
    elif index_path := _find_index_file(path):
        image_ids = _read_index_file(index_path)
    else:
        raise _make_missing_ids_error(path)
    if len(image_ids) != image_count:
        raise InputError(
            f"{path} has {image_count:,} images but {len(image_ids):,} ids; use matching files"
        )
    return [normalize_image_id(image_id) for image_id in image_ids]


def _read_image_sizes(path: Path, file: h5py.File, image_count: int) -> np.ndarray:
    """Return (image_count, 2) widths and heights; NaN if the file has none."""
    if "widths" not in file or "heights" not in file:
        return np.tile(UNKNOWN_SIZE, (image_count, 1))
    widths = _read_metadata(path, _get_dataset(path, file, "widths")).ravel()
    heights = _read_metadata(path, _get_dataset(path, file, "heights")).ravel()
    if len(widths) != image_count or len(heights) != image_count:
        raise InputError(f'{path} needs "widths" and "heights" for its {image_count:,} images')
    return np.stack([widths, heights], axis=1).astype(float)


def _is_channels_first(path: Path, features: h5py.Dataset, boxes: h5py.Dataset) -> bool:
    """Return whether the regions are the last axis, which the shape of `boxes` must decide."""
    fits_channels_first = boxes.shape == (len(features), 4, features.shape[-1])
    fits_channels_last = boxes.shape == (*features.shape[:-1], 4)
    if fits_channels_first == fits_channels_last:
        raise InputError(
            f"{path}: boxes {boxes.shape} do not determine which axis of {features.shape} is the "
            "regions; save (images, regions, feature_dim) without boxes"
        )
    return fits_channels_first


def _check_limits(
    path: Path, features: h5py.Dataset, spans: np.ndarray | None, transpose: bool
) -> None:
    """Check the shape of the largest image, before any features are read."""
    shape = features.shape[1:]
    if spans is not None:
        if spans.shape[1:] != (2,) or spans.min(initial=0) < 0:
            raise InputError(f'{path} needs "pos_boxes" with a start and an end row per image')
        shape = (int((spans[:, 1] - spans[:, 0]).max(initial=1)), *shape)
    check_feature_shape(str(path), shape[::-1] if transpose else shape)


def _get_normalized_boxes(
    path: Path, file: h5py.File, boxes: h5py.Dataset | None, transpose: bool
) -> h5py.Dataset | None:
    """Return "spatial_features" if it has the shape of `boxes`, with a few more columns.

    Its first four columns are the boxes divided by the image size.
    """
    dataset = _get_dataset(path, file, "spatial_features")
    if dataset is None or boxes is None or dataset.ndim != boxes.ndim:
        return None
    shape = list(dataset.shape)
    column_axis = 1 if transpose else -1
    if not 4 <= shape[column_axis] <= MAX_BOX_COLUMNS:
        return None
    shape[column_axis] = 4
    return dataset if tuple(shape) == boxes.shape else None


def _iterate_images(
    dataset: h5py.Dataset, spans: np.ndarray | None, transpose: bool
) -> Iterator[np.ndarray]:
    """Yield each image's values: one row of `dataset`, or in BAN's layout a span of rows."""
    if spans is not None:
        for start, end in spans:
            yield dataset[start:end]
        return
    rows_per_block = max(1, BLOCK_BYTES // (4 * prod(dataset.shape[1:])))
    for start in range(0, len(dataset), rows_per_block):
        for values in dataset[start : start + rows_per_block]:
            yield values.T if transpose else values


def _infer_image_size(boxes: np.ndarray, normalized_boxes: np.ndarray) -> tuple[float, float]:
    width, height = boxes[:, 2:].max(axis=0) / normalized_boxes[:, 2:4].max(axis=0).clip(1e-9)
    return width, height


def read_hdf5(path: Path) -> Iterator[ImageRegions]:
    with _open_hdf5(path) as file:
        features = _get_dataset(path, file, *FEATURE_KEYS)
        if features is None or features.ndim not in (2, 3, 4) or features.dtype.kind not in "fiub":
            raise InputError(f'{path} needs "features" of shape (images, regions, feature_dim)')
        span_dataset = _get_dataset(path, file, "pos_boxes")
        spans = None if span_dataset is None else _read_metadata(path, span_dataset)
        if spans is not None and features.ndim == 4:
            raise InputError(f'{path} has "pos_boxes", so it needs "features" with two axes')
        has_region_axis = features.ndim == (3 if spans is None else 2)
        boxes = _get_dataset(path, file, *BOX_KEYS) if has_region_axis else None
        transpose = boxes is not None and _is_channels_first(path, features, boxes)
        _check_limits(path, features, spans, transpose)
        normalized_boxes = _get_normalized_boxes(path, file, boxes, transpose)
        image_count = len(features if spans is None else spans)
        image_ids = _read_image_ids(path, file, image_count)
        image_sizes = _read_image_sizes(path, file, image_count)

        def iterate_optional(dataset: h5py.Dataset | None) -> Iterator[np.ndarray | None]:
            if dataset is None:
                return repeat(None, image_count)
            return _iterate_images(dataset, spans, transpose)

        images = zip(
            _iterate_images(features, spans, transpose),
            iterate_optional(boxes),
            iterate_optional(normalized_boxes),
            strict=True,
        )
        for row, (image_features, image_boxes, image_normalized_boxes) in enumerate(images):
            image_id = image_ids[row]
            location = f"{path}, row {row:,}, image {image_id}"
            if image_boxes is None:
                yield make_regions_without_boxes(location, image_id, image_features)
                continue
            size = image_sizes[row]
            if image_normalized_boxes is not None and np.isnan(size).all():
                size = _infer_image_size(image_boxes, image_normalized_boxes)
            yield ImageRegions(location, image_id, image_features, image_boxes, size)
