"""Records a checkpoint's training data, and rejects features that were extracted differently."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from common.checkpoint import Checkpoint
from common.datasets.dataset import PreparedDataset
from common.errors import InputError
from common.evaluation import probes
from common.evaluation.feature_statistics import compute_statistics, describe_difference
from common.evaluation.probes import compute_image_vectors, project_vectors
from common.evaluation.train_overlap import (
    hash_question_contents,
    hash_question_pairs,
    load_training_dataset,
)
from data import Split

MAX_SAMPLED_IMAGES = 512  # for the statistics of one data set
RETRAIN_HINT = "use features like those of its training, or train again"


def _sample_image_ids(image_ids: Iterable[str], max_count: int) -> list[str]:
    """Return at most `max_count` of the distinct ids, evenly spaced in sorted order."""
    distinct_ids = sorted(set(image_ids))
    return distinct_ids[:: math.ceil(len(distinct_ids) / max_count)]


def _record_features(checkpoint: Checkpoint, dataset: PreparedDataset, train: Split) -> None:
    probed_ids = _sample_image_ids(train.image_ids, probes.PROBE_COUNT)
    vectors = compute_image_vectors(dataset.features, probed_ids)
    checkpoint.probes = dict(zip(probed_ids, project_vectors(vectors).tolist()))
    checkpoint.probe_norms = dict(zip(probed_ids, np.linalg.norm(vectors, axis=1).tolist()))
    sampled_ids = _sample_image_ids(train.image_ids, MAX_SAMPLED_IMAGES)
    vectors = compute_image_vectors(dataset.features, sampled_ids)
    checkpoint.feature_statistics = compute_statistics(vectors)
    checkpoint.feature_checksum = dataset.features.checksum


def record_training_data(checkpoint: Checkpoint, dataset: PreparedDataset, train: Split) -> None:
    """Store in `checkpoint` the hashes of the questions in `train`, and feature summaries."""
    _record_features(checkpoint, dataset, train)
    pair_hashes = hash_question_pairs(train)
    content_hashes = hash_question_contents(dataset, train)
    checkpoint.trained_pair_hashes = torch.from_numpy(np.unique(pair_hashes))
    checkpoint.trained_content_hashes = torch.from_numpy(np.unique(content_hashes))


def _add_missing_summaries(
    checkpoint: Checkpoint, dataset: PreparedDataset, root: Path
) -> Checkpoint:
    """Formats 1 to 3 have no statistics. Compute them if the training data is still the same."""
    if checkpoint.feature_statistics:
        return checkpoint
    try:
        training_dataset = load_training_dataset(checkpoint, dataset, root)
    except InputError:  # it is prepared, but out of date
        return checkpoint
    if training_dataset is None:
        return checkpoint
    features = training_dataset.features
    if features.feature_dim != checkpoint.architecture["width"]:
        return checkpoint
    lacks_probed_images = checkpoint.probes and not probes.find_probed_ids(checkpoint, features)
    if lacks_probed_images or probes.has_changed_probes(checkpoint, features):
        return checkpoint
    completed = replace(checkpoint)
    _record_features(completed, training_dataset, training_dataset.train)
    return completed


def _describe_encoder_mismatch(checkpoint: Checkpoint, dataset: PreparedDataset) -> str | None:
    recorded = checkpoint.encoder or {}
    current = dataset.encoder or {}
    changed_keys = [key for key in recorded if key != "name" and recorded[key] != current.get(key)]
    if bool(recorded) != bool(current) or "weights" in changed_keys:
        return (
            f"the checkpoint had features from {recorded.get('name', 'ready-made files')}, "
            f"but {dataset.title} has others, from {current.get('name', 'ready-made files')}"
        )
    if changed_keys:
        key = changed_keys[0]
        return (
            f"{dataset.title}'s photos are preprocessed differently from the checkpoint's "
            f"({key} {current.get(key)}, not {recorded[key]})"
        )
    return None


def _describe_probe_mismatch(checkpoint: Checkpoint, dataset: PreparedDataset) -> str | None:
    """Compare the images whose ids were also in the training data."""
    if not probes.has_changed_probes(checkpoint, dataset.features):
        return None
    if probes.has_correlated_norms(checkpoint, dataset.features):
        return "its training images have the same ids here, but transformed values"
    if dataset.name == checkpoint.dataset_name or not checkpoint.probe_norms:
        return "ids of its training images have other values here, which may be other images"
    return None  # another data set's ids may collide by chance


def _describe_statistics_mismatch(checkpoint: Checkpoint, dataset: PreparedDataset) -> str | None:
    """Compare each split's images with the training images, whatever their ids."""
    reference = checkpoint.feature_statistics
    if reference is None:
        if not checkpoint.probes:
            return None
        reference = compute_statistics(np.array(list(checkpoint.probes.values())))
    for split in (dataset.test, dataset.val, dataset.train):
        if not split:
            continue
        image_ids = _sample_image_ids(split.image_ids, MAX_SAMPLED_IMAGES)
        vectors = compute_image_vectors(dataset.features, image_ids)
        if checkpoint.feature_statistics is None:
            vectors = project_vectors(vectors)
        if difference := describe_difference(reference, compute_statistics(vectors)):
            return f"{difference}, which very different images could also cause"
    return None


def check_features(
    checkpoint: Checkpoint,
    dataset: PreparedDataset,
    root: Path,
    trust_features: bool = False,
) -> None:
    """Raise InputError if `dataset`'s features were extracted differently from the checkpoint's.

    `root` locates the training data of an old checkpoint. `trust_features` skips the checks that
    rest on the features' values, since those cannot be certain.
    """
    expected_dim = checkpoint.architecture["width"]
    actual_dim = dataset.features.feature_dim
    if actual_dim != expected_dim:
        cause = f"the checkpoint takes width {expected_dim}, but {dataset.title} has {actual_dim}"
        raise InputError(f"{cause}; {RETRAIN_HINT}")
    if mismatch := _describe_encoder_mismatch(checkpoint, dataset):
        raise InputError(f"{mismatch}; {RETRAIN_HINT}")
    if checkpoint.encoder or trust_features:
        return

    checkpoint = _add_missing_summaries(checkpoint, dataset, root)
    if dataset.features.checksum == checkpoint.feature_checksum:
        return
    mismatch = _describe_probe_mismatch(checkpoint, dataset)
    mismatch = mismatch or _describe_statistics_mismatch(checkpoint, dataset)
    if mismatch:
        raise InputError(
            f"{dataset.title} seems to have other features than the checkpoint ({mismatch}); "
            f"{RETRAIN_HINT}, or if the extractor is the same, add --trust-features"
        )
