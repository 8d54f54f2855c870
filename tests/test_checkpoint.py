"""A loaded checkpoint is a plain PyTorch model."""

import pytest
import torch
from conftest import FEATURE_DIM, REGION_COUNT
from torch.testing import assert_close

from common import checkpoint
from common.errors import InputError


def make_inputs(model):
    q = torch.from_numpy(model.tokenize(["Is the dog wet?", "How many cats are there?"]))
    return torch.rand(2, REGION_COUNT, FEATURE_DIM), q


def test_load_accepts_string_and_run_directory(ckpt):
    expected = checkpoint.load(ckpt).network.state_dict()
    for path in (str(ckpt), ckpt.parent, str(ckpt.parent)):
        assert_close(checkpoint.load(path).network.state_dict(), expected, rtol=0, atol=0)


def test_load_reports_missing_file():
    with pytest.raises(InputError, match=r"missing\.pt does not exist"):
        checkpoint.load("missing.pt")


def test_loaded_network_has_only_pytorch_layers(ckpt):
    _, *layers = checkpoint.load(ckpt).network.modules()
    assert all(type(layer).__module__.startswith("torch.") for layer in layers)
    assert not any(layer._forward_hooks for layer in layers)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_loaded_network_supports_export(ckpt):
    model = checkpoint.load(ckpt)
    exported = torch.export.export(model.network.eval(), make_inputs(model)).module()
    inputs = make_inputs(model)
    assert_close(exported(*inputs), model.network(*inputs))


def test_loaded_network_supports_functional_gradients(ckpt):
    model = checkpoint.load(ckpt)
    network = model.network.eval()
    v, q = make_inputs(model)
    actual = torch.func.grad(lambda v: network(v, q).sum())(v)
    (expected,) = torch.autograd.grad(network(v.requires_grad_(), q).sum(), v)
    assert_close(actual, expected)
