"""Probes: a checkpoint's summaries of a few training images, by which to recognize their ids."""

from collections.abc import Sequence

import numpy as np

from common.checkpoint import Checkpoint
from common.datasets.features import FeatureStore

PROBE_COUNT = 64
PROJECTION_DIM = 8
MAX_RELATIVE_DRIFT = 0.05  # one extractor's output varies a little between machines
MIN_CORRELATED_PROBES = 8  # fewer norms could correlate by chance
MIN_NORM_CORRELATION = 0.95


def compute_image_vectors(features: FeatureStore, image_ids: Sequence[str]) -> np.ndarray:
    """Return each image's mean over its regions, (images, feature_dim)."""
    return np.array([features.get_by_id(image_id).mean(0, np.float64) for image_id in image_ids])


def project_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return the fixed random projection of image vectors that a probe stores."""
    return vectors @ np.random.RandomState(0).randn(vectors.shape[1], PROJECTION_DIM)


def find_probed_ids(checkpoint: Checkpoint, features: FeatureStore) -> list[str]:
    return [image_id for image_id in checkpoint.probes if image_id in features.index_by_id]


def _get_projections(
    checkpoint: Checkpoint, features: FeatureStore, image_ids: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the recorded and the current projections of `image_ids`."""
    recorded = np.array([checkpoint.probes[image_id] for image_id in image_ids])
    return recorded, project_vectors(compute_image_vectors(features, image_ids))


def has_changed_probes(checkpoint: Checkpoint, features: FeatureStore) -> bool:
    """Whether `features` has other values for the id of any probe."""
    image_ids = find_probed_ids(checkpoint, features)
    if not image_ids:
        return False
    recorded, current = _get_projections(checkpoint, features, image_ids)
    drifts = np.linalg.norm(current - recorded, axis=1)
    return bool((drifts > MAX_RELATIVE_DRIFT * np.linalg.norm(recorded, axis=1)).any())


def has_correlated_norms(checkpoint: Checkpoint, features: FeatureStore) -> bool:
    """Whether the probes' ids name the same images, perhaps with permuted or scaled channels."""
    image_ids = find_probed_ids(checkpoint, features)
    if not checkpoint.probe_norms or len(image_ids) < MIN_CORRELATED_PROBES:
        return False
    recorded = np.array([checkpoint.probe_norms[image_id] for image_id in image_ids])
    current = np.linalg.norm(compute_image_vectors(features, image_ids), axis=1)
    covariance = np.cov(recorded, current, bias=True)[0, 1]
    return bool(covariance > MIN_NORM_CORRELATION * recorded.std() * current.std())


def has_unrelated_image_ids(checkpoint: Checkpoint, features: FeatureStore) -> bool:
    """Whether ids that `features` shares with the training data name other images."""
    image_ids = find_probed_ids(checkpoint, features)
    if not image_ids or not has_changed_probes(checkpoint, features):
        return False
    recorded, current = _get_projections(checkpoint, features, image_ids)
    mean_squared_distance = np.square(current - recorded).sum(1).mean()
    # Two unrelated images are, on average, twice this far apart.
    total_variance = np.var(list(checkpoint.probes.values()), axis=0).sum()
    return mean_squared_distance > total_variance and not has_correlated_norms(checkpoint, features)
