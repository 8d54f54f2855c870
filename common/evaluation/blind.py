"""Blind baselines, which answer from the training split's answer counts and never see an image."""

from collections import Counter, defaultdict

import numpy as np

from data import Split

MIN_ANSWER_FRACTION = 0.02  # an answer with a smaller fraction of its group counts as an outlier


def _select_answer(counts: Counter[str], rarest: bool) -> str:
    most_common = counts.most_common(1)[0][0]
    if not rarest:
        return most_common
    min_count = MIN_ANSWER_FRACTION * counts.total()
    candidates = [answer for answer, count in counts.items() if count >= min_count]
    return min(candidates, key=counts.__getitem__, default=most_common)


def predict_blind_answers(
    train: Split, train_groups: np.ndarray, query_groups: np.ndarray, rarest: bool = False
) -> list[str]:
    """For each of `query_groups`, return the most common training answer in that group.

    `train_groups` has each training question's group, such as its type. With `rarest`, the answer
    is the group's least common one, apart from outliers.
    """
    annotations = train.annotations
    assert annotations
    is_answered = annotations.is_answered
    counts_by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for group, answer in zip(train_groups[is_answered], annotations.main_answers[is_answered]):
        counts_by_group[group][annotations.normalizers.classes(answer)] += 1

    total_counts: Counter[str] = Counter()
    answer_by_group = {}
    for group, counts in counts_by_group.items():
        total_counts.update(counts)
        answer_by_group[group] = _select_answer(counts, rarest)
    default_answer = _select_answer(total_counts, rarest)  # for a group that `train` lacks
    return [answer_by_group.get(group, default_answer) for group in query_groups]
