"""Default hyperparameters for data sets too small for the papers' settings."""

import math

LARGE_DATASET_SIZE = 100_000  # questions, from which the papers' settings apply
ADAPTATION_STEPS = 430  # that TDS's paper takes over the test split of VQA-CP v2


def get_small_training_defaults(question_count: int, glove_dim: int) -> dict[str, float]:
    """Return a small network, and the power of two nearest √`question_count` as the batch size."""
    batch_size = 2 ** round(math.log2(question_count) / 2)
    learning_rate = 4e-3 if batch_size >= 128 else 2e-3
    return {"bs": batch_size, "lr": learning_rate, "hidden": 128, "embed": glove_dim or 64}


def get_small_adaptation_defaults(question_count: int) -> dict[str, float]:
    """Return the batch size that gives about ADAPTATION_STEPS steps."""
    if question_count >= LARGE_DATASET_SIZE:
        return {}
    return {"bs": max(1, round(question_count / ADAPTATION_STEPS))}
