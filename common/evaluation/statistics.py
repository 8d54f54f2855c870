"""A confidence interval for the difference between two methods' accuracies.

An accuracy has two sources of error: the seeds and the test questions are both samples. Their
variances are estimated separately, as in Obuchowski and Rockette's (1995) analysis of readers and
cases. Questions about one image are correlated, so the jackknife resamples whole images. Each
variance is weighted by the t quantile of its own degrees of freedom (Banerjee, 1961), because a
bootstrap or a pooled quantile over a few seeds gives intervals that are too narrow.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
INTEGRATION_STEP_COUNT = 100_000


class Difference(NamedTuple):
    """A difference between mean scores, and the bounds of its confidence interval."""

    mean: float
    low: float
    high: float


@cache
def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the t for which P(|T| < t) = CONFIDENCE under Student's distribution.

    With t = sqrt(df) tan(θ), the density of θ on [0, π/2] is proportional to cos(θ) ** (df - 1).
    """
    angles = np.linspace(0, np.pi / 2, INTEGRATION_STEP_COUNT)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    cumulative = np.cumulative_sum(density[:-1] + density[1:], include_initial=True)
    angle = np.interp(CONFIDENCE * cumulative[-1], cumulative, angles)
    return float(np.sqrt(degrees_of_freedom) * np.tan(angle))


def compute_jackknife_variance(scores: np.ndarray, image_indices: np.ndarray) -> float:
    """Return the variance of `scores.mean()`, estimated by omitting one image at a time."""
    image_sums = np.bincount(image_indices, scores)
    image_sizes = np.bincount(image_indices)
    means = (scores.sum() - image_sums) / (len(scores) - image_sizes)
    return float((len(means) - 1) * means.var())


def estimate_difference(
    scores: np.ndarray, baseline_scores: np.ndarray, image_ids: np.ndarray
) -> Difference | None:
    """Estimate mean(`scores`) - mean(`baseline_scores`); None if under two images are scored.

    Both arrays are (seeds, questions), and `image_ids` is (questions,). A question that is NaN in
    any row is excluded from all rows. If the numbers of seeds are equal, row i is paired with row
    i, so that shared randomness, such as a source model, cancels. Otherwise the methods' seeds
    count as independent. A method with one row contributes no variance over seeds.
    """
    is_scored = ~np.isnan(np.concatenate([scores, baseline_scores])).any(0)
    unique_ids, image_indices = np.unique(image_ids[is_scored], return_inverse=True)
    if len(unique_ids) < 2:
        return None
    if len(scores) == len(baseline_scores):
        terms = [scores[:, is_scored] - baseline_scores[:, is_scored]]
    else:
        terms = [scores[:, is_scored], -baseline_scores[:, is_scored]]

    differences = np.sum([term.mean(0) for term in terms], 0)  # (questions,)
    image_variance = compute_jackknife_variance(differences, image_indices)
    squared_margin = 0.0
    for term in terms:
        seed_count = len(term)
        if seed_count == 1:
            continue
        seed_variance = term.mean(1).var(ddof=1) / seed_count
        squared_margin += compute_t_quantile(seed_count - 1) ** 2 * seed_variance
        # Both variances contain the seed-by-image interaction, which must count only once.
        residuals = term - term.mean(0)
        interaction = sum(compute_jackknife_variance(row, image_indices) for row in residuals)
        image_variance -= interaction / (seed_count * (seed_count - 1))
    squared_margin += compute_t_quantile(len(unique_ids) - 1) ** 2 * max(image_variance, 0)

    mean = float(differences.mean())
    margin = float(np.sqrt(squared_margin))
    return Difference(mean, mean - margin, mean + margin)
