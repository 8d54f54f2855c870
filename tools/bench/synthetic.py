"""Synthetic questions and features with the statistics of VQA's."""

import json
from pathlib import Path

import h5py
import numpy as np
import torch

import data

# The fraction of VQA's questions with 3, 4, ... 14 words.
LENGTH_PROBABILITIES = np.array([32, 114, 256, 203, 190, 100, 50, 27, 14, 7, 4, 3]) / 1000
MIN_LENGTH = 3
WORD_COUNT = 18_000
IMAGES_PER_CHUNK = 256


def sample_zipf(rng: np.random.Generator, count: int, size: int | tuple[int, int]) -> np.ndarray:
    """Sample integers below `count`, with a probability inversely proportional to their rank."""
    weights = 1 / np.arange(1, count + 1)
    return rng.choice(count, size, p=weights / weights.sum())


def sample_questions(rng: np.random.Generator, count: int) -> tuple[list[str], list[str]]:
    """Return questions and their types. Each is a VQA question type followed by numbers."""
    type_indices = sample_zipf(rng, len(data.QUESTION_TYPES), count)
    question_types = [data.QUESTION_TYPES[index] for index in type_indices]
    lengths = MIN_LENGTH + rng.choice(len(LENGTH_PROBABILITIES), count, p=LENGTH_PROBABILITIES)
    suffixes = sample_zipf(rng, WORD_COUNT, (count, data.QUESTION_LENGTH)).tolist()
    questions = []
    for question_type, suffix, length in zip(question_types, suffixes, lengths):
        words = [*question_type.split(), *map(str, suffix)]
        questions.append(" ".join(words[:length]))
    return questions, question_types


def write_features(path: Path, shape: tuple[int, int, int], dtype: str = "float32") -> None:
    """Write (images, regions, width) features like a detector's. An image's id is its index."""
    image_count, *image_shape = shape
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(IMAGES_PER_CHUNK, *image_shape, generator=generator)
    chunk = 1.1 * (noise + 0.3).relu() ** 2
    chunk[..., 0] += 0.01  # data.py would take an all-zero region for padding
    with h5py.File(path, "w") as file:
        file["ids"] = np.arange(image_count)
        features = file.create_dataset("features", shape, dtype)
        for start in range(0, image_count, IMAGES_PER_CHUNK):
            # Scaling one chunk makes all images distinct, and is much faster than sampling them.
            images = chunk[: image_count - start] * (1 + start / image_count)
            features[start : start + len(images)] = images.to(getattr(torch, dtype)).numpy()


def write_split(
    directory: Path, name: str, question_ids: range, image_count: int, num_answers: int
) -> None:
    """Write NAME_questions.json and NAME_annotations.json in VQA-CP's format."""
    rng = np.random.default_rng(question_ids.start)
    count = len(question_ids)
    texts, question_types = sample_questions(rng, count)
    image_ids = rng.integers(image_count, size=count).tolist()
    answer_indices = sample_zipf(rng, num_answers, (count, 4))
    answer_indices[:num_answers, 0] = np.arange(num_answers)[:count]  # so that each is a class
    answer_names = np.array([f"thing {index}" for index in range(num_answers)], object)

    questions = []
    annotations = []
    for index, question_id in enumerate(question_ids):
        ids = {"question_id": question_id, "image_id": image_ids[index]}
        main_answer, *other_answers = answer_names[answer_indices[index]]
        answers = [{"answer": main_answer}] * 7 + [{"answer": other} for other in other_answers]
        annotation = {
            "question_type": question_types[index],
            "answer_type": "other",
            "multiple_choice_answer": main_answer,
            "answers": answers,
        }
        questions.append(ids | {"question": texts[index]})
        annotations.append(ids | annotation)
    (directory / f"{name}_questions.json").write_text(json.dumps(questions))
    (directory / f"{name}_annotations.json").write_text(json.dumps(annotations))
