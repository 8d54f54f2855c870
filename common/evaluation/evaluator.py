"""`Evaluator`: a checkpoint's predictions on the splits of a data set, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import eval as metric
from common.checkpoint import Checkpoint, find_checkpoint, load
from common.datasets.data_loader import FeatureLoader
from common.datasets.dataset import PreparedDataset, load_dataset
from common.errors import InputError
from common.evaluation.inference import predict_batches, predict_true_and_shuffled
from common.evaluation.probabilities import apply_offsets, compute_log_probabilities
from common.evaluation.provenance import check_features
from common.evaluation.train_overlap import compute_heldout_mask, compute_train_overlap_masks
from common.fast import accelerate
from common.runtime.device import DeviceConfig
from data import QUESTION_TYPES, Examples, Split, infer_question_types
from eval import Annotations, Score


@dataclass
class SplitCache:
    """What has been computed from one split's text. On a GPU, that takes longer than a pass."""

    split: Split  # referenced, so that no other split can reuse its id
    examples: Examples[FeatureLoader] | None = None
    question_types: Tensor | None = None
    ceilings: dict[str, float] = field(default_factory=dict)  # by accuracy rule

    @cached_property
    def annotations(self) -> Annotations:
        return self.split.typed_annotations


class Evaluator:
    """A checkpoint on the device, with compatible data. No trained-on question is scored.

    A method's `model` argument is an adapted copy of the checkpoint, to use in its place.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dataset: PreparedDataset,
        device_config: DeviceConfig,
        root: Path,
        trust_features: bool = False,
    ) -> None:
        check_features(checkpoint, dataset, root, trust_features)
        self.checkpoint = checkpoint
        self.dataset = dataset
        self.device_config = device_config
        self.root = root
        self.splits = dataset.make_splits(checkpoint.holdout)
        if dataset.name == checkpoint.dataset_name:  # questions may have been added or removed
            is_heldout = compute_heldout_mask(checkpoint, dataset.train)
            self.splits["heldout"] = dataset.train.take(is_heldout, self.splits["heldout"].name)
        self.evaluation_splits = [
            name for name, split in self.splits.items() if name != "train" and len(split)
        ]
        self.feature_loader = FeatureLoader(
            dataset.features, device_config, checkpoint.scale, checkpoint.backbone.needs_boxes
        )
        self._split_caches: dict[int, SplitCache] = {}
        checkpoint.network.to(device_config.device)

    def _get_cache(self, split: Split) -> SplitCache:
        return self._split_caches.setdefault(id(split), SplitCache(split))

    def preload_splits(self, *names: str) -> None:
        """Check that the splits exist, and keep their images on a GPU if they fit."""
        for name in names:
            if self.splits.get(name):
                continue
            if name == "heldout" and len(self.dataset.train):
                raise InputError("this model trained on every question; use --split test")
            raise InputError(f"{self.dataset.title} has no {name} split; use --split test")
        image_ids = np.concatenate([self.splits[name].image_ids for name in names])
        self.feature_loader.preload_if_memory_allows(image_ids)

    def make_examples(self, split: Split) -> Examples[FeatureLoader]:
        """Return the tokens and images of `split`, without labels."""
        cache = self._get_cache(split)
        if cache.examples is None:
            image_indices = self.dataset.features.find_indices(split.image_ids)
            tokens = self.checkpoint.tokenize(split.questions)
            cache.examples = Examples(self.feature_loader, image_indices, tokens)
        return cache.examples

    def infer_question_types(self, split: Split) -> Tensor:
        """Return each question's index in QUESTION_TYPES, from its words alone."""
        cache = self._get_cache(split)
        if cache.question_types is None:
            types = infer_question_types(split.questions)
            cache.question_types = torch.from_numpy(types).to(self.device_config.device)
        return cache.question_types

    def predict(self, split: Split, model: Checkpoint | None = None) -> list[str]:
        """Return the frozen model's answer to each question of `split`."""
        model = model or self.checkpoint
        types = self.infer_question_types(split)
        classes = torch.empty_like(types)
        for indices, logits in predict_batches(model, self.make_examples(split)):
            classes[indices] = apply_offsets(model, logits, types[indices]).argmax(1)
        return [model.answers[index] for index in classes.tolist()]

    def predict_with_shuffled_images(
        self, split: Split, model: Checkpoint | None = None
    ) -> tuple[list[str], list[str]]:
        """Return `predict`'s answers, and the answers when each question has another's image."""
        model = model or self.checkpoint
        types = self.infer_question_types(split)
        true_classes = torch.empty_like(types)
        shuffled_classes = torch.empty_like(types)
        examples = self.make_examples(split)
        for is_shuffled, indices, logits in predict_true_and_shuffled(model, examples):
            classes = shuffled_classes if is_shuffled else true_classes
            classes[indices] = apply_offsets(model, logits, types[indices]).argmax(1)
        answers = [model.answers[index] for index in true_classes.tolist()]
        shuffled_answers = [model.answers[index] for index in shuffled_classes.tolist()]
        return answers, shuffled_answers

    @cached_property
    def train_overlap_masks(self) -> dict[str, np.ndarray]:
        """For each evaluation split, a mask of the questions that the model was trained on."""
        splits = {name: self.splits[name] for name in self.evaluation_splits}
        return compute_train_overlap_masks(self.checkpoint, self.dataset, splits, self.root)

    def check_scorable(self) -> None:
        """Raise UnknownTrainingDataError now, if `score` would raise it after a long pass."""
        _ = self.train_overlap_masks

    def score(
        self,
        name: str,
        answers: Sequence[str],
        indices: np.ndarray | None = None,
        rule: str = "official",
        detailed: bool = False,
    ) -> Score | None:
        """Score `answers` to the questions at `indices`, or to all. None without annotations."""
        split = self.splits[name]
        if not split.annotations:
            return None
        if indices is None:
            indices = np.arange(len(split))
        is_trained_on = self.train_overlap_masks[name]
        is_scored = ~is_trained_on[indices]
        title = split.name
        if self.checkpoint.saw_vqa and self.dataset.benchmark.is_vqa_or_gqa:
            title += " (seen in pre-training)"
        scored_answers = np.array(answers, object)[is_scored].tolist()
        annotations = self._get_cache(split).annotations
        score = metric.score(scored_answers, annotations, title, rule, indices[is_scored], detailed)
        return score | {"trained_on": int(is_trained_on.sum())}

    def _compute_ceiling(self, name: str, rule: str) -> float:
        cache = self._get_cache(self.splits[name])
        if rule not in cache.ceilings:
            scored = cache.annotations.take(~self.train_overlap_masks[name])
            cache.ceilings[rule] = metric.compute_ceiling(self.checkpoint.answers, scored, rule)
        return cache.ceilings[rule]

    def predict_and_evaluate(
        self,
        name: str,
        model: Checkpoint | None = None,
        rule: str = "official",
        detailed: bool = False,
    ) -> tuple[list[str], Score | None]:
        """Return the frozen model's answers, and their score if the split has annotations.

        The score includes the accuracy with shuffled images, and the best reachable accuracy.
        """
        split = self.splits[name]
        if not split.annotations:
            return self.predict(split, model), None
        self.check_scorable()
        answers, shuffled_answers = self.predict_with_shuffled_images(split, model)
        score = self.score(name, answers, rule=rule, detailed=detailed)
        shuffled_score = self.score(name, shuffled_answers, rule=rule)
        if score and shuffled_score and score["questions"]:
            score["shuffled_images"] = shuffled_score["all"]
            score["image_gain"] = score["all"] - shuffled_score["all"]
            score["ceiling"] = self._compute_ceiling(name, rule)
        return answers, score

    def evaluate(
        self,
        name: str,
        model: Checkpoint | None = None,
        rule: str = "official",
        detailed: bool = False,
    ) -> Score | None:
        """Return `predict_and_evaluate`'s score, or None if the split has nothing to score."""
        split = self.splits[name]
        if not (len(split) and split.annotations):
            return None
        _, score = self.predict_and_evaluate(name, model, rule, detailed)
        return score

    def record_priors(self, train: Split) -> None:
        """Store the mean prediction and the answer frequencies of `train` in the checkpoint."""
        self.checkpoint.prior = self._compute_mean_predictions(train)
        self.checkpoint.answer_frequencies = self._compute_answer_frequencies(train)

    def _compute_mean_predictions(self, split: Split) -> Tensor:
        """Return the mean predicted distribution for each question type."""
        types = self.infer_question_types(split)
        totals = torch.zeros(len(QUESTION_TYPES), len(self.checkpoint.answers), device=types.device)
        for indices, logits in predict_batches(self.checkpoint, self.make_examples(split)):
            totals.index_add_(0, types[indices], compute_log_probabilities(logits).exp())
        totals += totals.sum(0) / len(split)  # smoothing: one average question for each type
        return (totals / totals.sum(1, keepdim=True)).cpu()

    def _compute_answer_frequencies(self, split: Split) -> Tensor:
        """Return how often each class is the main answer, for each question type."""
        assert split.annotations
        normalize = split.annotations.normalizers.classes
        answers = self.checkpoint.answers
        index_by_answer = {normalize(answer): index for index, answer in enumerate(answers)}
        main_answers = map(normalize, split.annotations.main_answers)
        classes = [index_by_answer.get(answer, len(answers)) for answer in main_answers]
        counts = np.zeros((len(QUESTION_TYPES), len(answers) + 1), np.float32)
        np.add.at(counts, (self.infer_question_types(split).cpu().numpy(), classes), 1)
        frequencies = counts[:, :-1] / counts.sum(1, keepdims=True).clip(1)
        return torch.from_numpy(frequencies)  # the last column counted answers that are not classes


def load_evaluator(
    checkpoint_path: Path | None,
    dataset_name: str | None,
    device_config: DeviceConfig,
    root: Path,
    trust_features: bool = False,
) -> Evaluator:
    """Load and accelerate a checkpoint. `dataset_name` defaults to its training data's.

    Pass `trust_features` for the data of a finished run, which has already accepted them.
    """
    checkpoint = load(find_checkpoint(checkpoint_path))
    accelerate(checkpoint.network)
    dataset = load_dataset(dataset_name or checkpoint.dataset_name, root)
    return Evaluator(checkpoint, dataset, device_config, root, trust_features)
