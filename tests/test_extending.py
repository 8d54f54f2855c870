"""The TensorBoard and ViLT examples of docs/extending.md run as they are written."""

import re
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from conftest import REPO

import genb


def read_example(heading):
    """Return the first Python block after `heading`."""
    page = (REPO / "docs/extending.md").read_text(encoding="utf-8")
    return re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.S)[1]


def test_tensorboard_example_writes_each_term_of_each_step(monkeypatch):
    writer = Mock(spec=["add_scalar", "close"])
    tensorboard = SimpleNamespace(SummaryWriter=lambda log_dir: writer)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", tensorboard)
    namespace = {}
    with patch.object(genb, "train"):  # only the first example's networks and data are needed
        exec(read_example("Copying the scripts out"), namespace)
    exec(read_example("TensorBoard"), namespace)
    steps_by_term = defaultdict(list)
    for call in writer.add_scalar.call_args_list:
        name, value, step = call.args
        assert isinstance(value, float)
        steps_by_term[name].append(step)
    for term in ("target", "bias_bce", "removed"):
        assert steps_by_term[term] == list(range(1, 3 * 40 + 1))
    writer.close.assert_called_once()


def test_vilt_example_adapts_and_permutes_each_mask_with_its_pixels(monkeypatch):
    transformers = pytest.importorskip("transformers")
    forward = transformers.ViltForQuestionAnswering.forward
    passes = []
    initial_weights = []

    def record_forward(model, **inputs):
        if not passes:
            initial_weights.append(model.classifier[-1].weight.detach().clone())
        passes.append(inputs)
        return forward(model, **inputs)

    monkeypatch.setattr(transformers.ViltForQuestionAnswering, "forward", record_forward)
    namespace = {}
    exec(read_example("TDS on another model"), namespace)
    assert len(namespace["answers"]) == 17
    assert not torch.equal(namespace["model"].classifier[-1].weight, initial_weights[0])
    assert [len(inputs["input_ids"]) for inputs in passes] == [8] * 6 + [1] * 3

    _, positive, negative, *_ = passes
    distances = torch.cdist(
        negative["pixel_values"].flatten(1), positive["pixel_values"].flatten(1)
    )
    permutation = distances.argmin(1)
    assert not torch.equal(negative["pixel_mask"], positive["pixel_mask"])
    assert torch.equal(negative["pixel_mask"], positive["pixel_mask"][permutation])
    assert torch.equal(negative["input_ids"], positive["input_ids"])
