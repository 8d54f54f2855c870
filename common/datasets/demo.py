"""Generates the input files of the synthetic data set `demo`.

Each image has one object region among noise regions, in which an unreliable detector reports the
answers. Each question has two possible answers, and the majority answer of train is the minority
answer of test.
"""

from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from common.storage.files import atomic_write, write_json

SPLIT_SIZES = {"train": 10000, "test": 8000}
NUM_REGIONS = 4
MAJORITY_PROBABILITY = 0.85  # that the split's majority answer is correct
DETECTION_PROBABILITY = 0.4  # that the detector reports the correct answer instead of guessing
OBJECTS = "ball car kite bird boat dog cat bus horse plane train cow".split()
COLORS = "red green blue yellow white black brown gray orange pink purple tan".split()
LOCATIONS = "park street beach field sky lake garden yard bridge farm forest hill".split()


class QuestionTemplate(NamedTuple):
    answer_type: str
    text: str
    answers: list[str]


TEMPLATES = [
    QuestionTemplate("other", "What color is the {}?", COLORS),
    QuestionTemplate("other", "Where is the {}?", LOCATIONS),
    QuestionTemplate("number", "How many {}s are there?", [str(count) for count in range(12)]),
    QuestionTemplate("yes/no", "Is the {} moving?", ["yes", "no"]),
    QuestionTemplate("yes/no", "Is there a person near the {}?", ["no", "yes"]),
]


def _sample_image(
    rng: np.random.RandomState, object_index: int, split_name: str
) -> tuple[list[str], np.ndarray]:
    """Return the correct answer for each template, and features of shape (regions, feature_dim)."""
    correct_answers = []
    one_hot_vectors = [np.eye(len(OBJECTS))[object_index]]
    for template in TEMPLATES:
        num_answers = len(template.answers)
        candidates = [object_index % num_answers, (object_index + 1) % num_answers]
        majority, minority = candidates if split_name == "train" else reversed(candidates)
        correct = majority if rng.rand() < MAJORITY_PROBABILITY else minority
        detected = correct if rng.rand() < DETECTION_PROBABILITY else rng.choice(candidates)
        correct_answers.append(template.answers[correct])
        one_hot_vectors.append(np.eye(num_answers)[detected])
    object_region = 6 * np.concatenate(one_hot_vectors)
    features = np.abs(rng.normal(0, 0.5, (NUM_REGIONS, len(object_region))))
    features[rng.randint(NUM_REGIONS)] += object_region
    return correct_answers, features


def _write_features(path: Path, images: list[np.ndarray], rng: np.random.RandomState) -> None:
    corners = rng.randint(0, 50, (len(images), NUM_REGIONS, 2))
    with atomic_write(path) as stream, h5py.File(stream, "w") as file:
        file["ids"] = np.arange(len(images))
        file["features"] = np.array(images, np.float32)
        file["boxes"] = np.concatenate([corners, corners + 50], 2)
        file["widths"] = np.full(len(images), 100)
        file["heights"] = np.full(len(images), 100)


def write_demo(directory: Path) -> Path:
    """Write the input files into `directory` unless they exist, and return `directory`."""
    if any(directory.glob("test*.json")):
        return directory
    rng = np.random.RandomState(0)  # this generator's stream is the same in every NumPy release
    images: list[np.ndarray] = []
    rows_by_split: dict[str, list[dict[str, object]]] = {name: [] for name in SPLIT_SIZES}
    for split_name, size in SPLIT_SIZES.items():
        for _ in range(size):
            object_index = rng.randint(len(OBJECTS))
            template_index = rng.randint(len(TEMPLATES))
            correct_answers, features = _sample_image(rng, object_index, split_name)
            template = TEMPLATES[template_index]
            question = template.text.format(OBJECTS[object_index])
            row = {
                "question_id": len(images),
                "image_id": len(images),
                "question": question,
                "answer_type": template.answer_type,
                "question_type": question.lower().rstrip("?"),
                "answers": [correct_answers[template_index]] * 10,
            }
            rows_by_split[split_name].append(row)
            images.append(features)
    _write_features(directory / "features.h5", images, rng)
    for split_name, rows in rows_by_split.items():
        write_json(directory / f"{split_name}.json", rows)
    return directory
