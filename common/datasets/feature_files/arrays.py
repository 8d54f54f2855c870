"""One NumPy or PyTorch file per image, which contains an array or a dict of arrays."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from math import prod
from typing import IO, Any

import numpy as np

from common.datasets.input_files import InputFile
from common.datasets.regions import (
    MAX_FEATURE_DIM,
    MAX_REGIONS,
    UNKNOWN_SIZE,
    ImageRegions,
    make_regions_without_boxes,
)
from common.errors import InputError, format_items
from common.storage.safe_pickle import read_torch_file

ARRAY_SUFFIXES = (".pth", ".pt", ".npz", ".npy")
MAX_FILE_BYTES = 2**28  # decompressed
MAX_ARRAY_VALUES = MAX_REGIONS * MAX_FEATURE_DIM
BLOCK_BYTES = 2**20
# In order of precedence.
FEATURE_KEYS = ("features", "image_feature", "image_features", "pooled_feat", "feat", "x")
BOX_KEYS = ("norm_rois", "boxes", "bbox", "rois", "image_bb")
SIZE_KEYS = (("image_w", "image_h"), ("img_w", "img_h"), ("width", "height"))
Arrays = Mapping[str, Any]  # a file may contain any value under any key


class LimitError(Exception):
    """A file's header declares more data than one image may have."""


def _check_value_count(shape: tuple[int, ...]) -> None:
    if prod(shape) > MAX_ARRAY_VALUES:
        raise LimitError(
            f"has an array of shape {tuple(shape)}, which exceeds the limit of "
            f"{MAX_REGIONS:,} regions of dimension {MAX_FEATURE_DIM:,}"
        )


def _check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise LimitError(f"exceeds the limit of {MAX_FILE_BYTES:,} bytes, decompressed")


def _check_npy_header(file: IO[bytes]) -> None:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    _check_value_count(shape)
    _check_byte_count(prod(shape) * dtype.itemsize)


def _convert_to_float32(value: Any) -> np.ndarray:
    _check_value_count(getattr(value, "shape", ()))  # a broadcast tensor is small only on disk
    if hasattr(value, "detach"):  # a torch.Tensor, which may be bfloat16 or require gradients
        value = value.detach().float()
    return np.asarray(value, np.float32)


def _find_feature_key(location: str, arrays: Arrays) -> str:
    for key in FEATURE_KEYS:
        if key in arrays:
            return key
    if len(arrays) != 1:
        raise InputError(
            f'{location} has no "features", only {format_items(arrays)}; save them under that key'
        )
    return next(iter(arrays))


def _get_image_size(arrays: Arrays) -> tuple[float, float]:
    for width_key, height_key in SIZE_KEYS:
        if width_key in arrays:
            width = _convert_to_float32(arrays[width_key])
            height = _convert_to_float32(arrays[height_key])
            return width.item(), height.item()
    return UNKNOWN_SIZE


def _parse_arrays(location: str, image_id: str, arrays: Arrays) -> ImageRegions:
    feature_key = _find_feature_key(location, arrays)
    features = _convert_to_float32(arrays[feature_key])
    while features.ndim > 2 and len(features) == 1:  # a batch of one
        features = features[0]
    if not 1 <= features.ndim <= 3:
        raise InputError(f"{location} has shape {features.shape}; save (regions, feature_dim)")
    box_key = next((key for key in BOX_KEYS if key in arrays), None)
    if box_key is None or features.ndim != 2:
        return make_regions_without_boxes(location, image_id, features)

    boxes = _convert_to_float32(arrays[box_key]).reshape(-1, 4)
    # A square matrix is ambiguous, but MCAN's "x" is always (feature_dim, regions).
    if features.shape[1] == len(boxes) and (len(features) != len(boxes) or feature_key == "x"):
        features = features.T
    if len(features) != len(boxes):
        raise InputError(
            f"{location} has {len(features)} regions but {len(boxes)} boxes; save a box per region"
        )
    size = (1, 1) if box_key == "norm_rois" else _get_image_size(arrays)
    return ImageRegions(location, image_id, features, boxes, size)


def _read_content(input_file: InputFile) -> io.BytesIO:
    _check_byte_count(input_file.get_size())
    buffer = io.BytesIO()
    with input_file.open() as file:
        while block := file.read(BLOCK_BYTES):
            buffer.write(block)
            _check_byte_count(buffer.tell())  # a gzip file has no reliable size in its header
    buffer.seek(0)
    return buffer


def _check_headers(buffer: io.BytesIO) -> None:
    """Check the sizes that the content declares, before NumPy or PyTorch allocates them."""
    signature = buffer.read(len(np.lib.format.MAGIC_PREFIX))
    buffer.seek(0)
    if signature == np.lib.format.MAGIC_PREFIX:
        _check_npy_header(buffer)
    elif signature.startswith(b"PK"):  # npz, or PyTorch's current format
        with zipfile.ZipFile(buffer) as archive:
            _check_byte_count(sum(member.file_size for member in archive.infolist()))
            for name in archive.namelist():
                if name.endswith(".npy"):
                    with archive.open(name) as member_file:
                        _check_npy_header(member_file)
    buffer.seek(0)


def _read_array_file(input_file: InputFile, image_id: str) -> ImageRegions:
    buffer = _read_content(input_file)
    try:
        _check_headers(buffer)
        is_numpy = input_file.name.endswith((".npz", ".npy"))
        content = np.load(buffer) if is_numpy else read_torch_file(buffer)
        arrays = content if isinstance(content, Mapping) else {"features": content}
        return _parse_arrays(str(input_file), image_id, arrays)
    except InputError, LimitError, MemoryError:
        raise
    except Exception as error:  # a corrupt file can raise nearly any type
        raise InputError(
            f"{input_file} is corrupt, or contains objects other than numeric arrays "
            f"({type(error).__name__}); save it again as plain arrays"
        ) from None


def read_array_files(files_by_id: dict[str, InputFile]) -> Iterator[ImageRegions]:
    for image_id, input_file in files_by_id.items():
        try:
            image = _read_array_file(input_file, image_id)
        except LimitError as error:
            raise InputError(f"{input_file} {error}; save one image's features per file") from None
        yield image
