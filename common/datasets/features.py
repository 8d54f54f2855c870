"""The feature store: each source is converted to one directory of memory-mapped float16 arrays.

Such a directory is a "part". It contains features.npy, boxes.npy and index.json.
"""

import hashlib
import json
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from common.datasets.regions import ImageRegions, check_feature_shape
from common.errors import InputError
from common.storage.digests import compute_file_digests, compute_short_hash
from common.storage.files import atomic_write, write_json
from common.utils.prefetch import prefetch_items
from common.utils.progress import make_progress_bar

FEATURES_DIRECTORY = "_features"
MAX_SUGGESTED_REGIONS = 36
PREFETCH_IMAGE_COUNT = 16
FLOAT16_MAGNITUDE_MASK = 0x7FFF
FLOAT16_INFINITY_BITS = 0x7C00  # the bits of a NaN are higher


class FeatureSource(NamedTuple):
    """The input of one conversion: a file of many images, or many files of one image each."""

    name: str
    files: list[Path]  # the files whose content determines the result
    parameters: object  # JSON-serializable; everything else that determines the result
    read: Callable[[], Iterator[ImageRegions]]
    image_count: int | None = None


def _compute_crc(image_id: str, features: np.ndarray) -> int:
    return zlib.crc32(features.data, zlib.crc32(image_id.encode(errors="replace")))


def _compute_content_digest(features: np.ndarray) -> str:
    """Return a digest of float16 `features`, or an empty string if all of them are zero."""
    if not features.view(np.uint16).any():
        return ""
    return hashlib.sha256(features.data).hexdigest()[:16]


def _load_content_digests(directory: Path, features: np.ndarray) -> list[str]:
    """Return the digest of each image of one part, and cache them in digests.json."""
    path = directory / "digests.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    images = make_progress_bar(features, "comparing the images")
    digests = [_compute_content_digest(image) for image in images]
    with suppress(OSError):  # the root may be read-only
        write_json(path, digests)
    return digests


class FeatureStore:
    """Several parts as one table of images. A duplicate id resolves to its first occurrence."""

    def __init__(self, root: Path, part_names: Sequence[str]) -> None:
        self.directories = [root / FEATURES_DIRECTORY / name for name in part_names]
        self.parts: list[np.ndarray] = []  # each is (images, num_regions, feature_dim)
        self.ids: list[str] = []
        self._boxes: list[np.ndarray] = []
        self._image_sizes: list[list[float | None]] = []
        checksum = 0
        for directory in self.directories:
            try:
                metadata = json.loads((directory / "index.json").read_bytes())
                self.parts.append(np.asarray(np.load(directory / "features.npy", mmap_mode="r")))
                self._boxes.append(np.load(directory / "boxes.npy", mmap_mode="r"))
            except (OSError, ValueError, EOFError) as error:
                message = f"its converted features are missing or truncated ({error})"
                raise InputError(message) from None
            self.ids += metadata["ids"]
            self._image_sizes += metadata["sizes"]
            checksum += metadata["checksum"]
        self._part_offsets = np.cumsum([0, *map(len, self.parts)])
        self.num_regions, self.feature_dim = self.parts[0].shape[1:]

        self.index_by_id: dict[str, int] = {}
        self.duplicate_indices: list[int] = []
        for index, image_id in enumerate(self.ids):
            if image_id in self.index_by_id:
                self.duplicate_indices.append(index)
                checksum -= _compute_crc(image_id, self.get_by_index(index))
            else:
                self.index_by_id[image_id] = index
        self.checksum = checksum % 2**64  # independent of the images' order and of duplicates

    def get_by_index(self, index: int) -> np.ndarray:
        part_index = np.searchsorted(self._part_offsets, index, side="right") - 1
        return self.parts[part_index][index - self._part_offsets[part_index]]

    def get_by_id(self, image_id: str) -> np.ndarray:
        """Return the features of one image, (num_regions, feature_dim)."""
        return self.get_by_index(self.index_by_id[image_id])

    def find_indices(self, image_ids: Sequence[str] | np.ndarray) -> np.ndarray:
        """Return the index of each image, or -1 for a missing one."""
        indices = [self.index_by_id.get(image_id, -1) for image_id in image_ids]
        return np.array(indices, dtype=np.int64)

    def gather(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Copy features into the float16 array `out`, (len(indices), num_regions, feature_dim)."""
        if len(self.parts) == 1:
            # The default mode would copy through a temporary buffer.
            np.take(self.parts[0], indices, axis=0, out=out, mode="clip")
            return
        for destination, index in zip(out, indices.tolist()):
            destination[...] = self.get_by_index(index)

    def get_normalized_boxes(self) -> np.ndarray:
        """Return (images, num_regions, 4) corners divided by the image size; NaN if unknown."""
        sizes = np.array(self._image_sizes, dtype=np.float32)
        return np.concatenate(self._boxes) / np.tile(sizes, 2)[:, None]

    @cached_property
    def _content_digests(self) -> list[str]:
        digests = []
        for directory, features in zip(self.directories, self.parts):
            digests += _load_content_digests(directory, features)
        return digests

    def get_content_digests(self, image_ids: np.ndarray) -> list[str]:
        """Return a digest of each image's features, or the image's id if they are all zero."""
        digests = self._content_digests
        return [digests[self.index_by_id[image_id]] or image_id for image_id in image_ids]


def _make_region_count_error(location: str, cause: str, num_regions: int) -> InputError:
    suggested = min(num_regions, MAX_SUGGESTED_REGIONS)
    hint = f"add --regions {suggested} to truncate or repeat each image's regions to that count"
    return InputError(f"{location}: {cause}; {hint}")


def check_same_shape(location: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Raise unless two (num_regions, feature_dim) shapes are equal."""
    if shape[1] != expected[1]:
        raise InputError(
            f"{location}: feature dimension {shape[1]} after images with {expected[1]}; "
            "select the files of one extractor with --features"
        )
    if shape[0] != expected[0]:
        cause = f"{shape[0]} regions after images with {expected[0]}"
        raise _make_region_count_error(location, cause, max(shape[0], expected[0]))


def make_duplicate_id_error(location: str) -> InputError:
    hint = "if both are in use, give each a unique id; otherwise move the old copy away"
    return InputError(f"{location}: it differs from another image with that id; {hint}")


def _select_regions(image: ImageRegions, num_regions: int | None) -> ImageRegions:
    """Truncate or repeat the regions to `num_regions`. Trailing rows of zeros are padding."""
    check_feature_shape(image.location, image.features.shape)
    row_count = len(image.features)
    unpadded_count = row_count
    if not image.features[-1].any() and image.features.any():
        unpadded_count = int(np.flatnonzero(image.features.any(axis=1))[-1]) + 1
    if num_regions is not None:
        indices = np.arange(num_regions) % unpadded_count
        return image._replace(features=image.features[indices], boxes=image.boxes[indices])
    if unpadded_count < row_count:
        cause = f"{unpadded_count} regions are padded with zeros to {row_count}"
        raise _make_region_count_error(image.location, cause, row_count)
    return image


def _convert_to_float16(image: ImageRegions) -> np.ndarray:
    with np.errstate(over="ignore"):
        features = image.features.astype("<f2", order="C")
    # Comparing the bits is faster than np.isfinite on float16.
    if (features.view("<u2") & FLOAT16_MAGNITUDE_MASK).max() >= FLOAT16_INFINITY_BITS:
        value = image.features[~np.isfinite(features)][0]
        hint = "keep values within 65,504 of zero, and encode those in a TSV file as float32"
        raise InputError(f"{image.location}: {value:g} does not fit float16; {hint}")
    return features


def _write_npy_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    """NumPy pads a header so that it can be overwritten with a longer first axis."""
    file.seek(0)
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _prefetch_images(source: FeatureSource) -> Iterator[ImageRegions]:
    """Yield the images of `source`, which a background thread reads one block ahead."""

    def read_block(reader: Iterator[ImageRegions]) -> list[ImageRegions]:
        return list(islice(reader, PREFETCH_IMAGE_COUNT))

    for block in prefetch_items(read_block, repeat(source.read()), 1, 1):
        if not block:
            return
        yield from block


def _write_part(source: FeatureSource, directory: Path, num_regions: int | None) -> None:
    crc_by_id: dict[str, int] = {}
    image_sizes = []
    shape: tuple[int, ...] = ()  # (num_regions, feature_dim) of the first image
    title = Path(source.name).name
    images = make_progress_bar(_prefetch_images(source), title, source.image_count, unit=" images")
    with (
        atomic_write(directory / "features.npy") as features_file,
        atomic_write(directory / "boxes.npy") as boxes_file,
    ):

        def write_headers() -> None:
            _write_npy_header(features_file, "<f2", (len(crc_by_id), *shape))
            _write_npy_header(boxes_file, "<f4", (len(crc_by_id), shape[0], 4))

        for source_image in images:
            image = _select_regions(source_image, num_regions)
            if not shape:
                shape = image.features.shape
                write_headers()
            check_same_shape(image.location, image.features.shape, shape)
            features = _convert_to_float16(image)
            crc = _compute_crc(image.image_id, features)
            if image.image_id not in crc_by_id:
                crc_by_id[image.image_id] = crc
                features_file.write(features.data)
                boxes_file.write(image.boxes.astype("<f4").tobytes())
                image_sizes.append([float(side) if side > 0 else None for side in image.size])
            elif crc != crc_by_id[image.image_id]:
                raise make_duplicate_id_error(image.location)
        if not shape:
            raise InputError(f"{source.name} contains no image; replace it with a new copy")
        write_headers()
    metadata = {"checksum": sum(crc_by_id.values()), "ids": list(crc_by_id), "sizes": image_sizes}
    write_json(directory / "index.json", metadata)


def convert_source(source: FeatureSource, root: Path, num_regions: int | None = None) -> str:
    """Convert `source` unless its part exists. Return the part's name, a hash of the inputs."""
    file_digests = list(compute_file_digests(source.files, root).values())
    part_name = compute_short_hash([file_digests, source.parameters, num_regions])
    with suppress(InputError):  # the part is missing or truncated
        FeatureStore(root, [part_name])
        return part_name
    temporary_directory = root / FEATURES_DIRECTORY / "partial"
    part_directory = root / FEATURES_DIRECTORY / part_name
    _write_part(source, temporary_directory, num_regions)
    shutil.rmtree(part_directory, ignore_errors=True)
    temporary_directory.rename(part_directory)
    return part_name
