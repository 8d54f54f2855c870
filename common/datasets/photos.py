"""Photos as a source of features: matching image ids to files, and encoding each photo once."""

import hashlib
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.datasets.features import FeatureSource
from common.datasets.input_files import PHOTO_SUFFIXES, InputFile
from common.datasets.questions import normalize_image_id
from common.datasets.regions import ImageRegions
from common.errors import InputError, raise_if_any
from common.storage.digests import compute_short_hash
from common.utils.prefetch import prefetch_items
from data import Split

if TYPE_CHECKING:
    from common.datasets.encoder import Encoder

DEFAULT_ENCODER = "facebook/dinov2-small"
CACHE_DIRECTORY = "_photos"  # each photo's features, shared by all datasets
DECODER_THREADS = min(8, os.cpu_count() or 1)
COCO_STEM_PATTERN = re.compile(r"(?:COCO_[A-Za-z]+\d*_)?(\d{12})")
SPLIT_PATTERNS = {"train": "train(ing)?", "test": "test(dev|ing)?", "val": "val(id|idation)?"}
ANY_SPLIT_PATTERN = "|".join(SPLIT_PATTERNS.values())


def is_photo(input_file: InputFile) -> bool:
    return input_file.name.lower().endswith(PHOTO_SUFFIXES)


def _split_path(path: str) -> list[str]:
    """Return the components of `path`, normalized across Linux, macOS and Windows."""
    components = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return [component for component in components if component not in ("", ".", "..")]


def _list_photo_names(photo: InputFile) -> list[str]:
    """List the photo's COCO number and each tail of its path, with and without the suffix."""
    path = os.path.abspath(photo.path).removesuffix(".zip")
    *directories, name = _split_path(f"{path}/{photo.member}")
    stem = name.rpartition(".")[0]
    names = [name, stem]
    if match := COCO_STEM_PATTERN.fullmatch(stem):
        names.append(str(int(match[1])))
    prefix = ""
    for directory in reversed(directories):
        prefix = f"{directory}/{prefix}"
        names += [prefix + name, prefix + stem]
    return names


def _contains_word(text: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in re.findall("[a-z]+", text.lower()))


def _filter_by_split(candidates: list[InputFile], split_pattern: str) -> list[InputFile]:
    """Keep the candidates whose path, where it differs from the others, names the split."""
    component_sets = [set(_split_path(str(photo))) for photo in candidates]
    shared_components = set.intersection(*component_sets)
    return [
        photo
        for photo, components in zip(candidates, component_sets)
        if _contains_word(" ".join(components - shared_components), split_pattern)
    ]


def _check_split_directory(directory: Path, split_pattern: str) -> None:
    """Raise if `directory` is another split's, and this split's has photos of the same names."""
    for ancestor in (directory, *directory.parents[:2]):
        is_split_directory = _contains_word(ancestor.name, ANY_SPLIT_PATTERN)
        if is_split_directory and not _contains_word(ancestor.name, split_pattern):
            break
    else:
        return
    photo_names = {path.name for path in directory.glob("*") if is_photo(InputFile(path))}
    for sibling in ancestor.parent.iterdir():
        expected = sibling / directory.relative_to(ancestor)
        if not _contains_word(sibling.name, split_pattern) or not expected.is_dir():
            continue
        if photo_names.intersection(os.listdir(expected)):
            raise InputError(
                f"a question would get its photo from {directory}, but its split's photos are in "
                f"{expected}; pass their common parent directory to --images, with no photo missing"
            )


def match_photos(
    image_ids: Iterable[str], photos: list[InputFile], split_pattern: str, prefix_length: int = 0
) -> dict[str, InputFile]:
    """Return the photo of each image id that has one.

    If an id matches both train/0.png and test/0.png, the regular expression `split_pattern` selects
    the directory. The first `prefix_length` directories of each id are ignored.
    """
    name_by_id = {
        image_id: normalize_image_id("/".join(_split_path(image_id)[prefix_length:]))
        for image_id in image_ids
    }
    required_names = set(name_by_id.values())
    candidates_by_name = defaultdict(list)
    for photo in dict.fromkeys(photos):
        for name in required_names.intersection(_list_photo_names(photo)):
            candidates_by_name[name].append(photo)

    photo_by_name = {}
    ambiguous = []
    for name, candidates in candidates_by_name.items():
        preferred = _filter_by_split(candidates, split_pattern) or candidates
        photo_by_name[name] = preferred[0]
        if len(preferred) > 1:
            ambiguous.append(f"{name}: {preferred[0]} and {preferred[1]}")
    hint = "include more of the path in each id, or move unused copies away"
    raise_if_any("the questions' image ids", {"match several photos": ambiguous}, hint)

    implicit_directories = {
        photo.path.parent
        for name, photo in photo_by_name.items()
        if "/" not in name and not photo.member
    }
    for directory in implicit_directories:
        _check_split_directory(Path(os.path.abspath(directory)), split_pattern)
    return {
        image_id: photo_by_name[name]
        for image_id, name in name_by_id.items()
        if name in photo_by_name
    }


def _iterate_prefix_lengths(image_ids: list[str], other_ids: set[str]) -> Iterator[int]:
    """Yield 0, then each number of leading directories that `image_ids` can lose unambiguously.

    Ids may be paths on another machine. A directory is dropped only if all of them share it, and if
    no id of another split has the same remaining path.
    """
    yield 0
    paths = [_split_path(image_id) for image_id in image_ids]
    other_paths = [_split_path(image_id) for image_id in other_ids.difference(image_ids)]
    other_tails = {tuple(path[start:]) for path in other_paths for start in range(len(path))}
    for length in count(1):
        prefixes = {tuple(path[:length]) for path in paths}
        if len(prefixes) != 1 or any(len(path) <= length for path in paths):
            return
        if any(tuple(path[length:]) in other_tails for path in paths):
            return
        yield length


def match_split_photos(splits: list[Split], photos: list[InputFile]) -> dict[str, InputFile]:
    """Return each image's photo. If a later split's id has another photo, its key is split:id."""
    split_patterns = dict(SPLIT_PATTERNS)
    if len(splits) < 3:  # the test split may have come from a val file
        split_patterns["test"] += "|" + SPLIT_PATTERNS["val"]
    photo_by_id: dict[str, InputFile] = {}
    all_ids = {image_id for split in splits for image_id in split.image_ids}
    for split in splits:
        image_ids = sorted(set(split.image_ids))
        for prefix_length in _iterate_prefix_lengths(image_ids, all_ids):
            matches = match_photos(image_ids, photos, split_patterns[split.name], prefix_length)
            if matches:
                break
        for image_id, photo in matches.items():
            is_conflict = photo_by_id.get(image_id, photo) != photo
            photo_by_id[f"{split.name}:{image_id}" if is_conflict else image_id] = photo
    return photo_by_id


def _encode_with_cache(
    batch: Sequence[np.ndarray], encoder: Encoder, cache_directory: Path
) -> list[np.ndarray]:
    """Return float16 features. The cache key is the pixels and the encoder's settings."""
    settings_hash = compute_short_hash({**encoder.settings, "name": ""})
    paths = []
    features_by_path = {}
    uncached_pixels = {}
    for pixels in batch:
        pixels_hash = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
        path = cache_directory / f"{settings_hash}-{pixels_hash}.npz"
        paths.append(path)
        try:
            features_by_path[path] = np.load(io.BytesIO(path.read_bytes()))["features"]
        except Exception:  # the file is missing, or an interrupted write has truncated it
            uncached_pixels[path] = pixels
    if uncached_pixels:
        encoded = encoder.encode(list(uncached_pixels.values())).astype(np.float16)
        for path, features in zip(uncached_pixels, encoded):
            features_by_path[path] = features
            np.savez(path, features=features)
    return [features_by_path[path] for path in paths]


def encode_photos(
    photo_by_id: dict[str, InputFile], encoder: Encoder, cache_directory: Path
) -> Iterator[ImageRegions]:
    """Yield the features of each photo, in the order of `photo_by_id`."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    entries = iter(photo_by_id.items())
    batch_size = encoder.batch_size
    decoded = prefetch_items(encoder.read, photo_by_id.values(), DECODER_THREADS, batch_size)
    for batch in batched(decoded, batch_size, strict=False):
        for features in _encode_with_cache(batch, encoder, cache_directory):
            image_id, photo = next(entries)
            yield ImageRegions(str(photo), image_id, features, encoder.boxes, (1.0, 1.0))


def make_photo_source(
    photo_by_id: dict[str, InputFile], encoder: Encoder, root: Path
) -> FeatureSource:
    paths = [photo.path for photo in photo_by_id.values()]
    index_by_path = {path: index for index, path in enumerate(dict.fromkeys(paths))}
    entries = [
        (image_id, index_by_path[photo.path], photo.member)
        for image_id, photo in photo_by_id.items()
    ]
    parameters = [encoder.settings, entries]
    read = partial(encode_photos, photo_by_id, encoder, root / CACHE_DIRECTORY)
    return FeatureSource(f"{len(paths):,} photos", paths, parameters, read, len(paths))
