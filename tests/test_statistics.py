"""The confidence interval for a difference between methods."""

import numpy as np
import pytest

from common.evaluation.statistics import compute_t_quantile, estimate_difference

TRUE_DIFFERENCE = 0.04


def simulate_scores(rng, seed_counts, image_count, seed_spread, image_spread, noise_fraction):
    """Return two methods' 0/1 scores, whose expected difference is TRUE_DIFFERENCE, and image ids.

    A method's accuracy varies by seed and by image. `noise_fraction` of the outcomes
    are drawn independently for each run, and the others are shared by all runs.
    """
    image_ids = np.repeat(np.arange(image_count), rng.integers(1, 10, image_count))
    shared_draws = rng.random(len(image_ids))
    methods = []
    for seed_count, accuracy in zip(seed_counts, (0.5 + TRUE_DIFFERENCE, 0.5)):
        shape = (seed_count, len(image_ids))
        seed_effects = rng.normal(0, seed_spread, (seed_count, 1))
        image_effects = rng.uniform(-image_spread, image_spread, image_count)[image_ids]
        draws = np.where(rng.random(shape) < noise_fraction, rng.random(shape), shared_draws)
        methods.append((draws < accuracy + seed_effects + image_effects).astype(float))
    return *methods, image_ids


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"),
    [(1, 12.7062), (2, 4.3027), (4, 2.7764), (30, 2.0423), (200_000, 1.96)],
)
def test_t_quantile_matches_tables(degrees_of_freedom, expected):
    assert compute_t_quantile(degrees_of_freedom) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("seed_counts", "seed_spread", "image_spread", "noise_fraction"),
    [
        pytest.param((3, 3), 0.08, 0, 0, id="seeds"),
        pytest.param((5, 5), 0, 0.4, 0, id="images"),
        pytest.param((5, 5), 0, 0, 1, id="interaction"),
        pytest.param((5, 5), 0.03, 0.3, 0.3, id="mixed"),
        pytest.param((5, 8), 0.08, 0.1, 0.3, id="unpaired"),
        pytest.param((1, 1), 0, 0.4, 0.3, id="single-seed"),
    ],
)
def test_coverage_is_near_nominal(seed_counts, seed_spread, image_spread, noise_fraction):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(600):
        sample = simulate_scores(rng, seed_counts, 60, seed_spread, image_spread, noise_fraction)
        difference = estimate_difference(*sample)
        is_covered.append(difference.low <= TRUE_DIFFERENCE <= difference.high)
    assert 0.93 <= np.mean(is_covered) <= 0.985


def test_single_seed_equals_paired_t_interval():
    scores = np.array([[1.0, 2, 3, 4, 5]])
    margin = 2.7764 * scores.std(ddof=1) / np.sqrt(5)
    difference = estimate_difference(scores, np.zeros((1, 5)), np.arange(5))
    assert difference == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)


def test_interaction_is_counted_once():
    scores = np.random.default_rng(0).normal(size=(200, 200))
    difference = estimate_difference(scores, np.zeros_like(scores), np.arange(200))
    assert difference.high - difference.mean == pytest.approx(1.96 / 200, rel=0.15)


def test_shared_seed_and_question_effects_cancel():
    baseline_scores = np.random.default_rng(0).random((3, 50))
    difference = estimate_difference(baseline_scores + 2, baseline_scores, np.arange(50))
    assert difference == pytest.approx((2, 2, 2))


def test_duplicate_questions_do_not_narrow_the_interval():
    sample = simulate_scores(np.random.default_rng(0), (3, 3), 40, 0.02, 0.3, 0.3)
    duplicated = [np.repeat(array, 4, axis=-1) for array in sample]
    assert estimate_difference(*duplicated) == pytest.approx(estimate_difference(*sample))


def test_nan_excludes_the_question_from_both_methods():
    sample = simulate_scores(np.random.default_rng(0), (3, 3), 40, 0.02, 0.3, 0.3)
    expected = estimate_difference(*(array[..., 10:] for array in sample))
    scores, baseline_scores, image_ids = sample
    scores[0, :5] = np.nan
    baseline_scores[2, 5:10] = np.nan
    assert estimate_difference(scores, baseline_scores, image_ids) == pytest.approx(expected)


def test_single_image_has_no_interval():
    assert estimate_difference(np.ones((3, 4)), np.zeros((3, 4)), np.zeros(4)) is None
