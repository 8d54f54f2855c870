"""Loads a prepared data set, after checking that it is complete and up to date."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from common.datasets import store
from common.datasets.benchmarks import BENCHMARKS, get_benchmark
from common.datasets.defaults import get_default_question_length
from common.datasets.features import FeatureStore
from common.datasets.options import PrepareOptions
from common.datasets.prepare import prepare_dataset
from common.errors import InputError, format_items
from common.storage.digests import find_changed_files
from common.utils.shell import format_command
from data import QUESTION_LENGTH, Split, normalize_questions, split_holdout


def _format_prepare_command(name: str, root: Path, metadata: store.Metadata | None = None) -> str:
    """Return the command that prepares the data set, with its recorded flags if there are any."""
    if metadata is None:
        flags = [] if name in BENCHMARKS else ["--from", "DIRECTORY"]
        return format_command("data", name, *flags, root=root)
    if "cut" in metadata:
        return format_command("tools.shift", *metadata["cut"], root=root)
    return format_command("data", name, *metadata["flags"], root=root)


def _check_inputs_unchanged(metadata: store.Metadata, root: Path) -> None:
    for digests in (metadata["sources"], *metadata["origins"].values()):
        changed_paths = find_changed_files(digests, root)
        if changed_paths:
            raise InputError(f"{changed_paths[0]} has changed since it was prepared")


class PreparedDataset:
    """The splits, features and word vectors that data.py stored as `root/name`."""

    def __init__(self, name: str, root: Path) -> None:
        metadata = None
        try:
            metadata, splits, self.glove = store.read_dataset(root / name)
            self.features = FeatureStore(root, metadata["features"])
            _check_inputs_unchanged(metadata, root)
        except InputError as error:
            command = _format_prepare_command(name, root, metadata)
            raise InputError(f"{name}: {error}; run: {command}") from None
        self.name = name
        self.benchmark = get_benchmark(name)
        self.metadata: store.Metadata = metadata
        self.train = splits["train"]
        self.test = splits["test"]
        self.val = splits.get("val")
        self.min_count = metadata["min_count"]  # training questions that make an answer a class
        self.scale = metadata.get("scale", 1.0)  # the factor that a new model applies to features
        self.encoder = metadata.get("encoder")  # its settings, if the features are from photos
        self.title = (self.benchmark.title or name) + self._title_suffix

    @property
    def _title_suffix(self) -> str:
        """Marks scores that are not comparable with the papers'."""
        if self.name == "minicp" and self.metadata["format"] < 3:
            return " (the old, invented split)"
        if self.metadata.get("labels"):
            return " (on boxes)"
        if self.encoder and self.benchmark.is_vqa_or_gqa:
            return f" ({self.encoder['name']} features)"
        return ""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the content does."""
        fingerprint = f"{self.metadata['digest']}-{self.features.checksum:x}-{self.min_count}"
        return fingerprint if self.scale == 1 else f"{fingerprint}-{self.scale}"

    @cached_property
    def question_length(self) -> int:
        """The number of tokens per question for a new model."""
        if self.benchmark.uses_paper_settings or len(self.train) == 0:
            return QUESTION_LENGTH
        return get_default_question_length(self.train.questions, self.benchmark.tokenizer_rule)

    def make_question_keys(self, split: Split) -> list[str]:
        """Return a key per question. Equal features and normalized text give equal keys."""
        image_digests = self.features.get_content_digests(split.image_ids)
        questions = normalize_questions(split.questions)
        return [f"{digest}\0{question}" for digest, question in zip(image_digests, questions)]

    @cached_property
    def _train_question_keys(self) -> set[str]:
        return set(self.make_question_keys(self.train))

    def find_train_repeats(self, split: Split) -> np.ndarray:
        """Return a mask of the questions that train also asks of the same image."""
        keys = self.make_question_keys(split)
        return np.array([key in self._train_question_keys for key in keys], bool)

    def check_trainable(self) -> None:
        if len(self.train) == 0:
            raise InputError(
                f"{self.name} has only a test split, so nothing can train on it; prepare it with "
                "--train, or pass it to eval.py or tds.py with a trained --ckpt"
            )

    def make_splits(self, holdout: float) -> dict[str, Split]:
        """Return the splits train, heldout, test and, if it exists, val, with display names."""
        train_indices, heldout_indices = split_holdout(len(self.train), holdout)
        if len(train_indices) == 0 and len(self.train) > 0:
            raise InputError(
                f"--holdout {holdout:g} leaves none of {len(self.train):,} questions; lower it"
            )
        test_name = f"{self.title} test"
        if self.benchmark.test_name:
            test_name = self.benchmark.test_name + self._title_suffix
        splits = {
            "train": self.train.take(train_indices, f"{self.title} train"),
            "heldout": self.train.take(heldout_indices, f"{self.title} held-out"),
            "test": replace(self.test, name=test_name),
        }
        if self.val:
            splits["val"] = replace(self.val, name=f"{self.title} val")
        return splits


def is_prepared(name: str, root: Path) -> bool:
    return (root / name / store.PREPARED_FILE).exists()


def load_dataset(name: str, root: Path) -> PreparedDataset:
    """Load a data set. A benchmark is prepared first if needed; downloads need confirmation."""
    if is_prepared(name, root):
        return PreparedDataset(name, root)
    command = _format_prepare_command(name, root)
    if name not in BENCHMARKS:
        prepared_names = format_items(store.list_prepared_datasets(root))
        raise InputError(f"{root} has {prepared_names}, not {name}; run: {command}")
    has_terminal = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    can_confirm = has_terminal and "LOCAL_RANK" not in os.environ
    if get_benchmark(name).question_files and not can_confirm:
        raise InputError(f"{name} is not prepared; run: {command}")
    with redirect_stdout(sys.stderr):
        prepare_dataset(PrepareOptions(name, root), confirm_download=True)
    return PreparedDataset(name, root)
