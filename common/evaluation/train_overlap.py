"""Finds the questions that a checkpoint was trained on, so that no score includes them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from common.checkpoint import Checkpoint
from common.datasets.benchmarks import BENCHMARKS
from common.datasets.dataset import PreparedDataset, is_prepared, load_dataset
from common.errors import InputError
from common.evaluation.probes import has_unrelated_image_ids
from common.utils.shell import format_command
from data import Split, clean_questions

MIN_HELDOUT_MATCH_FRACTION = 0.95  # of a checkpoint's held-out ids, in the same training split


class UnknownTrainingDataError(InputError):
    """The checkpoint can predict, but its training questions cannot be excluded from a score."""


def _hash_strings(keys: Iterable[str]) -> np.ndarray:
    digests = [
        hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest() for key in keys
    ]
    return np.array(digests, "S8").view("<i8")


def _is_in(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Like `np.isin`, which takes ten times as long on a benchmark's hashes."""
    reference = np.sort(reference_hashes)
    return reference.searchsorted(hashes, "right") > reference.searchsorted(hashes, "left")


def hash_question_pairs(split: Split) -> np.ndarray:
    """Return a hash of each question's image id and words, which is independent of the features."""
    texts = (" ".join(text.split()) for text in clean_questions(split.questions, "any script"))
    return _hash_strings(f"{image_id}\0{text}" for image_id, text in zip(split.image_ids, texts))


def hash_question_contents(dataset: PreparedDataset, split: Split) -> np.ndarray:
    """Return a hash of each question's features and words, which is independent of the ids."""
    return _hash_strings(dataset.make_question_keys(split))


def compute_heldout_mask(checkpoint: Checkpoint, train: Split) -> np.ndarray:
    heldout_ids = set(checkpoint.heldout_ids)
    return np.array([str(question_id) in heldout_ids for question_id in train.ids], bool)


def load_training_dataset(
    checkpoint: Checkpoint, dataset: PreparedDataset, root: Path
) -> PreparedDataset | None:
    """Return the data set that `checkpoint` names, which may be `dataset`, if it is prepared."""
    if dataset.name != checkpoint.dataset_name:
        if not is_prepared(checkpoint.dataset_name, root):
            return None
        dataset = load_dataset(checkpoint.dataset_name, root)
    return dataset if len(dataset.train) else None


def _get_trained_pair_hashes(
    checkpoint: Checkpoint, dataset: PreparedDataset, root: Path
) -> np.ndarray:
    """Return the recorded hashes, or for a checkpoint without them, those of its training data."""
    if checkpoint.trained_pair_hashes is not None:
        return checkpoint.trained_pair_hashes.numpy()
    name = checkpoint.dataset_name
    training_dataset = load_training_dataset(checkpoint, dataset, root)
    if training_dataset is None:
        source_flags = [] if name in BENCHMARKS else ["--from", "DIRECTORY"]
        raise UnknownTrainingDataError(
            f"the checkpoint does not record its training questions, and its training data {name} "
            f"is not prepared; to score it, run: "
            f"{format_command('data', name, *source_flags, root=root)}"
        )
    is_heldout = compute_heldout_mask(checkpoint, training_dataset.train)
    if is_heldout.sum() < MIN_HELDOUT_MATCH_FRACTION * len(checkpoint.heldout_ids):
        raise UnknownTrainingDataError(
            f"{name} is split differently than when the checkpoint was trained; "
            "prepare the original files again, or train again"
        )
    return hash_question_pairs(training_dataset.train)[~is_heldout]


def _follows_benchmark_protocol(
    checkpoint: Checkpoint, dataset: PreparedDataset, pair_hashes: np.ndarray
) -> bool:
    """Whether `dataset` is a benchmark, and `checkpoint` was trained only on its train split."""
    if not dataset.benchmark.question_files or dataset.name != checkpoint.dataset_name:
        return False
    return bool(_is_in(pair_hashes, hash_question_pairs(dataset.train)).all())


def compute_train_overlap_masks(
    checkpoint: Checkpoint, dataset: PreparedDataset, splits: dict[str, Split], root: Path
) -> dict[str, np.ndarray]:
    """Return a mask of the trained-on questions for each of `splits`.

    A benchmark's published splits stay complete for a model that follows its protocol.
    """
    pair_hashes = _get_trained_pair_hashes(checkpoint, dataset, root)
    follows_protocol = _follows_benchmark_protocol(checkpoint, dataset, pair_hashes)
    if checkpoint.trained_content_hashes is None:
        is_trained_on = _is_in(hash_question_pairs(dataset.train), pair_hashes)
        content_hashes = hash_question_contents(dataset, dataset.train.take(is_trained_on))
    else:
        content_hashes = checkpoint.trained_content_hashes.numpy()
        if has_unrelated_image_ids(checkpoint, dataset.features):
            pair_hashes = pair_hashes[:0]  # an equal id does not mean an equal image

    masks = {}
    for name, split in splits.items():
        if follows_protocol and name != "heldout":
            masks[name] = np.zeros(len(split), bool)
            continue
        has_trained_pair = _is_in(hash_question_pairs(split), pair_hashes)
        has_trained_content = _is_in(hash_question_contents(dataset, split), content_hashes)
        masks[name] = has_trained_pair | has_trained_content
    return masks
