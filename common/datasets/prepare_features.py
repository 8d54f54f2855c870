"""Selects a data set's feature sources, converts them, and matches questions to their images."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common.datasets import feature_files, features, photos, store
from common.datasets.discovery import DiscoveredFiles
from common.datasets.features import FeatureSource, FeatureStore
from common.datasets.input_files import InputFile, describe_skipped_files
from common.datasets.questions import to_object_array
from common.errors import InputError, format_items, sanitize_text
from common.storage.digests import FileDigests, compute_file_digests
from data import Split

RMS_SAMPLE_SIZE = 2**26  # feature values on which the root mean square is measured


def prepare_features(splits: list[Split], discovered: DiscoveredFiles) -> store.FeatureMetadata:
    """Convert COCO's labels, feature files or photos, in that order of preference."""
    source_metadata = discovered.feature_source_metadata
    if source_metadata:
        return {
            "origins": source_metadata["origins"],
            "encoder": source_metadata.get("encoder"),
            "labels": source_metadata.get("labels"),
        }
    options = discovered.options
    benchmark = discovered.benchmark
    required_ids = {image_id for split in splits for image_id in split.image_ids}
    photo_files = []
    if not options.features:
        photo_files = [file for file in discovered.image_files if photos.is_photo(file)]
    other_files = []
    if not options.requests_photos:
        other_files = [file for file in discovered.image_files if not photos.is_photo(file)]
    sources = feature_files.find_feature_sources(
        other_files, required_ids.__contains__, discovered.skipped_files
    )
    prefers_labels = benchmark.uses_coco_boxes and not options.features
    if prefers_labels or not (sources or photo_files):
        label_sources = feature_files.find_coco_label_sources(other_files, required_ids)
        if label_sources:
            origins = _convert_sources(label_sources, discovered)
            return {"origins": origins, "encoder": None, "labels": True}
    if sources:
        sources.sort(key=lambda source: benchmark.priority_marker not in Path(source.name).name)
        return {"origins": _convert_sources(sources, discovered), "encoder": None, "labels": None}
    return _encode_photos(splits, required_ids, photo_files, discovered)


def _encode_photos(
    splits: list[Split],
    required_ids: set[str],
    photo_files: list[InputFile],
    discovered: DiscoveredFiles,
) -> store.FeatureMetadata:
    """Encode the photos, after checking for missing ones: encoding can take hours."""
    options = discovered.options
    photo_by_id = photos.match_split_photos(splits, photo_files)
    missing_ids = sorted(required_ids - photo_by_id.keys())
    if missing_ids and not (photo_by_id and options.skip_missing):
        if photo_by_id:
            hint = "add those photos, or exclude their questions with --skip-missing"
        else:
            hint = "put each photo's file name in image_id, or pass --features or --images"
        if options.name in store.list_prepared_datasets(options.root):
            hint += f". To keep its current features, add --features {options.root / options.name}"
        raise InputError(
            f"found no features, and {len(missing_ids):,} images have no photo (such as "
            f"{missing_ids[0]}) among {format_items(photo_files or discovered.image_files, 5)}; "
            f"{hint}{describe_skipped_files(discovered.skipped_files)}"
        )
    print(f"encoding {len(photo_by_id):,} photos", flush=True)
    from common.datasets.encoder import Encoder  # only photos need torch and transformers

    encoder = Encoder(options.encoder or photos.DEFAULT_ENCODER, options.device)
    source = photos.make_photo_source(photo_by_id, encoder, options.root)
    origins = _convert_sources([source], discovered)
    return {"origins": origins, "encoder": encoder.settings, "labels": None}


def _convert_sources(
    sources: list[FeatureSource], discovered: DiscoveredFiles
) -> dict[str, FileDigests]:
    """Return the input file digests of each converted part that adds at least one image."""
    options = discovered.options
    origins: dict[str, FileDigests] = {}
    for source in sources:
        part = features.convert_source(source, options.root, options.regions)
        print("read", sanitize_text(source.name), flush=True)
        combined = FeatureStore(options.root, [*origins, part])
        new_part = combined.parts[-1]
        features.check_same_shape(source.name, new_part.shape[1:], combined.parts[0].shape[1:])
        if not discovered.benchmark.features:  # published files have differing copies
            _check_duplicates_equal(combined, source.name)
        first_new_index = len(combined.ids) - len(new_part)
        if combined.find_indices(combined.ids).max() >= first_new_index:
            origins[part] = compute_file_digests(source.files, options.root)
    return origins


def _check_duplicates_equal(feature_store: FeatureStore, source_name: str) -> None:
    for index in feature_store.duplicate_indices:
        image_id = feature_store.ids[index]
        if not np.array_equal(feature_store.get_by_index(index), feature_store.get_by_id(image_id)):
            raise features.make_duplicate_id_error(f"{source_name}, image {image_id}")


def match_features(split: Split, feature_store: FeatureStore, discovered: DiscoveredFiles) -> Split:
    """Return the questions whose image has features. Others are an error without --skip-missing."""
    # photos.match_split_photos qualifies an id that names another photo in each split.
    qualified_ids = to_object_array([f"{split.name}:{image_id}" for image_id in split.image_ids])
    is_qualified = feature_store.find_indices(qualified_ids) >= 0
    split = replace(split, image_ids=np.where(is_qualified, qualified_ids, split.image_ids))
    has_features = feature_store.find_indices(split.image_ids) >= 0
    if has_features.all():
        return split
    if has_features.any() and discovered.options.skip_missing:
        return split.take(has_features)
    if has_features.any():
        hint = "skip their questions with --skip-missing"
    else:
        hint = "use the same ids in both"
    raise InputError(
        f"{(~has_features).sum():,} questions whose image has no features (such as image "
        f"{split.image_ids[has_features.argmin()]} of {split.name}; the features' ids are "
        f"{format_items(feature_store.ids, 3)}); add those images, or {hint}"
        f"{describe_skipped_files(discovered.skipped_files)}"
    )


def compute_feature_rms(feature_store: FeatureStore, image_ids: np.ndarray) -> float:
    """Return the root mean square of these images' features, or of an evenly spaced sample."""
    unique_ids = sorted(set(image_ids))
    value_count = len(unique_ids) * feature_store.num_regions * feature_store.feature_dim
    stride = 1 + value_count // RMS_SAMPLE_SIZE
    mean_squares = [
        np.square(feature_store.get_by_id(image_id), dtype=np.float32).mean()
        for image_id in unique_ids[::stride]
    ]
    return float(np.sqrt(np.mean(mean_squares, dtype=float)))
