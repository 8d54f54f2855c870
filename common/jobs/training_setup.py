"""What a training run starts from: its questions, its initial weights and a new checkpoint."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import nn

import data
from backbones import BACKBONES, Initialization
from common.checkpoint import Checkpoint, build_network
from common.datasets.dataset import PreparedDataset
from common.errors import InputError
from common.evaluation.evaluator import Evaluator
from common.evaluation.provenance import record_training_data
from common.jobs.run import Run
from common.runtime.run_directory import LOCATION_FLAGS
from common.storage.migration import RELEASES, restore_training_data


@dataclass(frozen=True)
class TrainingSet:
    """The questions that a run trains on, as text and as arrays."""

    split: data.Split
    examples: data.Examples


def make_glove_initialization(
    train: data.Split, glove: dict[str, np.ndarray], rule: str, hidden: int, embed: int
) -> Initialization:
    """The vocabulary is the training words, then the other words that `glove` has vectors for."""
    glove = {word: vector for word, vector in glove.items() if len(vector) == embed}
    vocabulary = data.word_list(train.questions, rule, glove)

    def initialize(network: nn.Module) -> None:
        if glove:
            zeros = np.zeros(embed, np.float32)
            vectors = np.array([glove.get(word, zeros) for word in vocabulary])
            cast(nn.Embedding, network.embedding).weight.data[:-1] = torch.from_numpy(vectors)

    origin = "GloVe" if glove else f"random values, with no {embed}-d GloVe"
    return Initialization(vocabulary, rule, {"hidden": hidden, "embed": embed}, origin, initialize)


class TargetFactory:
    """Derives the answer list, the vocabulary and the architecture from a run's data."""

    def __init__(self, run: Run, dataset: PreparedDataset) -> None:
        self.run = run
        self.dataset = dataset
        args = run.args
        splits = dataset.make_splits(args.holdout)
        self.heldout_ids = list(map(str, splits["heldout"].ids))
        self.split = splits["train"].take(splits["train"].typed_annotations.is_answered)
        rule = dataset.benchmark.tokenizer_rule
        if run.format in RELEASES:
            self.split, rule = restore_training_data(splits["train"], rule, run.format)
        self.answers = data.answer_list(self.split.typed_annotations, dataset.min_count)
        if len(self.answers) < 2:
            raise InputError("fewer than two answers are classes; lower data.py's --min-count")

        backbone = BACKBONES[args.backbone]
        feature_dim = dataset.features.feature_dim
        if backbone.is_pretrained:
            self.initialization = backbone.network_class.load_initialization(args, feature_dim)
        else:
            self.initialization = make_glove_initialization(
                self.split, dataset.glove, rule, args.hidden, args.embed
            )
        self.architecture = {"backbone": args.backbone, "width": feature_dim}
        self.architecture |= self.initialization.sizes

    def build_network(self) -> nn.Module:
        vocab_size = len(self.initialization.vocabulary)
        network = build_network(self.architecture, vocab_size, len(self.answers))
        self.initialization.initialize(network)
        return network

    def make_checkpoint(self, network: nn.Module) -> Checkpoint:
        flags = self.run.record["flags"]
        checkpoint = Checkpoint(
            network=network,
            architecture=self.architecture,
            vocabulary=self.initialization.vocabulary,
            answers=self.answers,
            tokenizer_rule=self.initialization.tokenizer_rule,
            dataset_name=self.dataset.name,
            holdout=flags["holdout"],
            heldout_ids=self.heldout_ids,
            flags={flag: value for flag, value in flags.items() if flag not in LOCATION_FLAGS},
            lineage=self.run.method,
            question_length=flags["length"],
            num_regions=self.dataset.features.num_regions,
            scale=self.dataset.scale,
            encoder=self.dataset.encoder,
            saw_vqa=self.initialization.saw_vqa,
        )
        record_training_data(checkpoint, self.dataset, self.split)
        return checkpoint

    def make_training_set(self, evaluator: Evaluator) -> TrainingSet:
        labels = data.soft_labels(self.split.typed_annotations, self.answers)
        examples = evaluator.make_examples(self.split)
        return TrainingSet(
            self.split, replace(examples, labels=labels, num_answers=len(self.answers))
        )

    def describe_sizes(self) -> str:
        return (
            f"{len(self.split):,} questions, {len(self.answers):,} answers and "
            f"{len(self.initialization.vocabulary):,} words, "
            f"whose vectors start from {self.initialization.origin}"
        )
