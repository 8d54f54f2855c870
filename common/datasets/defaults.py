"""Defaults that depend on the data set: class threshold, question length and feature scale."""

import math
from collections.abc import Iterable

import numpy as np

from data import QUESTION_LENGTH, clean_questions

MAX_QUESTION_LENGTH = 128


def get_default_min_count(question_count: int) -> int:
    """Return the training questions that make an answer a class: 1 per 4,000, from 1 to 9."""
    return min(max(round(question_count / 4000), 1), 9)


def get_default_question_length(questions: Iterable[str], tokenizer_rule: str) -> int:
    """Return the token count that covers 99.9% of `questions`, from 14 to 128."""
    lengths = [len(question.split()) for question in clean_questions(questions, tokenizer_rule)]
    length = math.ceil(np.percentile(lengths, 99.9))
    return min(max(length, QUESTION_LENGTH), MAX_QUESTION_LENGTH)


def get_default_scale(rms: float) -> float:
    """Return the factor that brings the features' root mean square near the papers' value of 2."""
    return 1.0 if 1 <= rms <= 4 else float(f"{2 / rms:.2g}")
