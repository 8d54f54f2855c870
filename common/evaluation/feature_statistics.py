"""A two-sample test of whether two sets of image vectors come from the same feature extractor.

Each tolerance is the larger of two terms. One covers sampling error, and shrinks as the samples
grow. The other is constant, since a test set may show other scenes than the training set.
"""

import math

import numpy as np

from common.checkpoint import FeatureStatistics

# The squared distance between the channel means, as a fraction of the channels' total variance.
MEAN_SHIFT_TOLERANCE = 0.25
MEAN_SHIFT_SAMPLING_FACTOR = 6  # times its expected value for samples of one distribution

# The logarithm of the ratio of the mean norms.
LOG_SCALE_TOLERANCE = 0.25
LOG_SCALE_STANDARD_ERRORS = 5


def compute_statistics(vectors: np.ndarray) -> FeatureStatistics:
    """Summarize `vectors`, which are (images, channels)."""
    norms = np.linalg.norm(vectors, axis=1)
    return FeatureStatistics(
        count=len(vectors),
        channel_means=vectors.mean(0).tolist(),
        total_variance=float(vectors.var(0).sum()),
        norm_mean=float(norms.mean()),
        norm_std=float(norms.std()),
    )


def describe_difference(reference: FeatureStatistics, sample: FeatureStatistics) -> str | None:
    """Return how `sample` differs from `reference` beyond the tolerances, or None."""
    samples = (reference, sample)
    degrees_of_freedom = reference["count"] + sample["count"] - 2
    if degrees_of_freedom == 0:
        return None
    sampling_factor = 1 / reference["count"] + 1 / sample["count"]

    if reference["norm_mean"] > 0 and sample["norm_mean"] > 0:
        scale = sample["norm_mean"] / reference["norm_mean"]
        squared_errors = sum(s["count"] * (s["norm_std"] / s["norm_mean"]) ** 2 for s in samples)
        standard_error = math.sqrt(sampling_factor * squared_errors / degrees_of_freedom)
        tolerance = max(LOG_SCALE_TOLERANCE, LOG_SCALE_STANDARD_ERRORS * standard_error)
        if abs(math.log(scale)) > tolerance:
            return f"their mean norm is {scale:.3g} times that of its training features"

    pooled_variance = sum(s["count"] * s["total_variance"] for s in samples) / degrees_of_freedom
    tolerance = max(MEAN_SHIFT_TOLERANCE, MEAN_SHIFT_SAMPLING_FACTOR * sampling_factor)
    distance = math.dist(reference["channel_means"], sample["channel_means"])
    if distance**2 > tolerance * pooled_variance:
        limit = math.sqrt(tolerance * pooled_variance)
        return f"their channel means are {distance:.3g} from its own, and the limit is {limit:.3g}"
    return None
