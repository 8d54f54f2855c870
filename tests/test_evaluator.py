"""The evaluator's shared passes give the answers of separate, plain passes."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import FEATURE_DIM, IMAGE_COUNT
from torch import nn
from torch.testing import assert_close

from common import checkpoint
from common.evaluation import inference
from common.evaluation.evaluator import load_evaluator
from common.fast import linear
from common.runtime.device import select_device

BATCH_SIZE = 16
TEST_SIZE = 65


@pytest.fixture
def evaluator(ckpt, shared_directory, monkeypatch):
    monkeypatch.setattr(linear, "IMAGE_MATCHING_MIN_DIM", 1)
    monkeypatch.setattr(linear, "CACHING_MIN_MACS", 0)
    monkeypatch.setattr(inference, "BATCH_SIZE", BATCH_SIZE)
    return load_evaluator(ckpt, None, select_device("cpu", None), shared_directory / "data")


@torch.no_grad()
def compute_plain_logits(network, evaluator, shuffle):
    examples = evaluator.make_examples(evaluator.splits["test"])
    image_indices = examples.image_indices.copy()
    if shuffle:
        np.random.RandomState(0).shuffle(image_indices)
    v = examples.features[image_indices].float()
    return network.eval()(v, torch.from_numpy(examples.tokens))


def scale_images_in_place(network, inputs):
    inputs[0].sub_(1).mul_(-1)


def test_batched_logits_match_plain_network(evaluator, ckpt):
    examples = evaluator.make_examples(evaluator.splits["test"])
    batches = inference.predict_batches(evaluator.checkpoint, examples)
    indices, logits = map(torch.cat, zip(*batches))
    expected = compute_plain_logits(checkpoint.load(ckpt).network, evaluator, shuffle=False)
    assert_close(logits, expected[indices], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("modifies_input", [False, True])
def test_true_and_shuffled_answers_match_plain_network(evaluator, ckpt, modifies_input):
    plain = checkpoint.load(ckpt)
    if modifies_input:
        plain.network.register_forward_pre_hook(scale_images_in_place)
        evaluator.checkpoint.network.register_forward_pre_hook(scale_images_in_place)
    actual = evaluator.predict_with_shuffled_images(evaluator.splits["test"])
    for answers, shuffle in zip(actual, (False, True)):
        classes = compute_plain_logits(plain.network, evaluator, shuffle).argmax(1)
        assert answers == [plain.answers[index] for index in classes]
    assert actual[0] != actual[1]


def test_each_image_is_encoded_once_for_both_orders(evaluator):
    layer = evaluator.checkpoint.network.key[0]
    with patch.object(layer, "transform", wraps=layer.transform) as transform:
        evaluator.predict_with_shuffled_images(evaluator.splits["test"])
    probe_call_count = 2
    encoded_counts = [len(call.args[0]) for call in transform.call_args_list[probe_call_count:]]
    batch_boundary_count = TEST_SIZE // BATCH_SIZE  # an image may span two batches
    assert sum(encoded_counts) <= IMAGE_COUNT + batch_boundary_count
    assert layer.activation_cache is None


class BatchDependentBlindNetwork(nn.Module):
    """Exaggerates rounding: each answer depends on the other questions in its batch."""

    def forward(self, v, q):
        assert v.shape[2] == FEATURE_DIM
        return nn.functional.one_hot((q.sum(1) + q.sum()) % 6, 6).float()


def test_blind_model_has_zero_image_gain(evaluator):
    model = replace(evaluator.checkpoint, network=BatchDependentBlindNetwork())
    answers, shuffled = evaluator.predict_with_shuffled_images(evaluator.splits["test"], model)
    assert answers == shuffled
    assert evaluator.evaluate("test", model)["image_gain"] == 0


def test_split_is_tokenized_once(evaluator):
    model = evaluator.checkpoint
    with patch.object(model, "tokenize", wraps=model.tokenize) as tokenize:
        first_score = evaluator.evaluate("test")
        assert evaluator.evaluate("test") == first_score
    assert tokenize.call_count == 1
