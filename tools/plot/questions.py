"""The figures of one question: each run's prediction, and those of GenB's bias model."""

import copy
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

import genb
from common.checkpoint import Checkpoint, load, read_checkpoint_file
from common.datasets.dataset import PreparedDataset
from common.errors import InputError
from tools.plot.attention import draw_predictions
from tools.plot.runs import PlottedRun, load_unchanged_dataset
from tools.prediction import Regions, load_regions, make_features, predict_answers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPLITS = ("test", "val", "train")  # searched in this order, since ids may repeat across splits
NOISE_DRAW_COUNT = 3
MEAN_FEATURE_SAMPLE_COUNT = 4096  # generated regions, from which their mean is estimated


class Question(NamedTuple):
    text: str
    correct_answer: str  # empty if the split has no annotations
    title: str
    regions: Regions


def find_question(
    dataset: PreparedDataset, question_id: str | None, split_name: str | None
) -> Question:
    """Return the first question that matches `question_id` and `split_name`; None matches any."""
    for name in [split_name] if split_name else SPLITS:
        split = getattr(dataset, name)
        if not split:
            continue
        indices = np.flatnonzero(split.ids.astype(str) == question_id) if question_id else [0]
        if len(indices):
            index = indices[0]
            text = split.questions[index]
            answer = split.annotations.main_answers[index] if split.annotations else ""
            title = f"{dataset.title} {name}: {text}" + (f"  ({answer})" if answer else "")
            return Question(text, answer, title, load_regions(dataset, split.image_ids[index]))
    description = " ".join(filter(None, [split_name, "question", question_id]))
    raise InputError(
        f"{dataset.title} has no {description}; try --split test --id {dataset.test.ids[0]}"
    )


def draw_question(figure: Figure, runs: Sequence[PlottedRun], args: Namespace) -> None:
    """TDS's Fig. 4: each run's prediction for one question."""
    question = find_question(load_unchanged_dataset(runs, args.root), args.id, args.split)
    predictions = []
    for run in runs:
        checkpoint = load(run.directory)
        v = make_features(checkpoint, question.regions)
        predictions.append(predict_answers(checkpoint, v, question.text, question.regions.boxes))
    labels = [run.label for run in runs]
    draw_predictions(
        figure, labels, predictions, question.title, args.photo, question.correct_answer
    )


def load_bias_model(run: PlottedRun, target: Checkpoint, feature_dim: int) -> genb.BiasModel:
    path = run.directory / "bias_model.pt"
    if not path.exists():
        raise InputError(
            f"{run.directory} has no bias_model.pt; train GenB into a new --out, and pass that run"
        )
    hint = "train again, with a new --out"
    content = read_checkpoint_file(path, hint)
    network = copy.deepcopy(target.network)  # the two have the same architecture
    try:
        bias_model = genb.BiasModel(network, run.flags["hidden"], feature_dim, content["is_sparse"])
        bias_model.load_state_dict(content["weights"])
    except KeyError, TypeError, RuntimeError:
        raise InputError(f"{path} does not match genb.BiasModel; {hint}") from None
    return bias_model.eval()


@torch.no_grad()
def draw_bias(figure: Figure, runs: Sequence[PlottedRun], args: Namespace) -> None:
    """GenB's Fig. 3: the target, then the bias model on G(z) and on the real image."""
    (run,) = runs
    question = find_question(load_unchanged_dataset(runs, args.root), args.id, args.split)
    target = load(run.directory)
    v = make_features(target, question.regions)  # (1, K, D)
    bias_model = load_bias_model(run, target, v.shape[2])
    bias_checkpoint = replace(target, network=bias_model.network)
    rng = torch.Generator().manual_seed(0)

    def generate_regions(count: int) -> torch.Tensor:
        return bias_model.generator(torch.randn(count, genb.NOISE_DIM, generator=rng))

    inputs_by_label = {f"target: {run.label}": (target, v)}
    for draw in range(1, NOISE_DRAW_COUNT + 1):
        generated_v = generate_regions(v.shape[1])[None]
        inputs_by_label[f"bias model, noise {draw}"] = (bias_checkpoint, generated_v)
    bias_model.mean_generated_features = generate_regions(MEAN_FEATURE_SAMPLE_COUNT).mean(0)
    shifted_v = bias_model.shift_sparse_features(v)
    inputs_by_label["bias model, real image"] = (bias_checkpoint, shifted_v)

    predictions = [
        predict_answers(checkpoint, features, question.text, question.regions.boxes)
        for checkpoint, features in inputs_by_label.values()
    ]
    labels = list(inputs_by_label)
    draw_predictions(
        figure, labels, predictions, question.title, args.photo, question.correct_answer
    )
