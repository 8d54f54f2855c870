"""An edit to a script takes effect in every command, whatever speed-ups are applied to it."""

import sys

import pytest
import torch
from conftest import (
    TINY_FLAGS,
    compute_accuracy,
    make_random_batch,
    make_tiny_features,
    read_json,
    run_command,
    write_h5,
)
from torch import nn

import data
import genb
import tds
import updn
from backbones import san
from baselines.hooks import ActivationRecorder

TRAINING_COMMANDS = ["updn", "genb", "baselines.rubi", "baselines.lmh", "baselines.gge"]
ADAPTATION_COMMANDS = [
    "tds --alpha 1",
    "baselines.tent",
    "baselines.eta",
    "baselines.tpt",
    "baselines.cotta",
]


def test_network_may_depend_on_the_number_of_regions(raw_directory, monkeypatch):
    write_h5(
        raw_directory / "features.h5", ids=range(40), features=make_tiny_features().repeat(3, 1)
    )
    run_command("data", "tiny", "--from", raw_directory)
    monkeypatch.setattr(updn, "pool_regions", lambda attention, v: v[:, 8] * attention[:, 8:])
    run_command("updn", *TINY_FLAGS, "--out", "out")
    run_command("eval", "--ckpt", "out")
    assert torch.load("out/model.pt", weights_only=True)["regions"] == 9


@pytest.mark.parametrize(
    "sample", [lambda v: torch.roll(v, 1, 0), lambda v: v + torch.randn_like(v), torch.zeros_like]
)
def test_edited_negative_sampling_gets_plain_tensors(ckpt, monkeypatch, sample):
    input_types = set()

    def sample_negative_images(v):
        input_types.add(type(v))
        return sample(v)

    monkeypatch.setattr(tds, "sample_negative_images", sample_negative_images)
    run_command("tds", "--ckpt", ckpt, "--bs", 16, "--alpha", 1, "--out", "out")
    assert input_types == {torch.Tensor}
    assert compute_accuracy("out") > 0.85


def test_dropout_in_the_encoders_changes_no_prediction(ckpt, monkeypatch):
    make_layer = updn.make_fc_layer
    monkeypatch.setattr(
        updn, "make_fc_layer", lambda *sizes: make_layer(*sizes).append(nn.Dropout(0.9))
    )
    run_command("tds", "--ckpt", ckpt, "--bs", 16, "--lr", 0, "--out", "out")
    assert read_json("out/results.json") == read_json(ckpt.parent / "results.json")


@pytest.mark.parametrize(("network_class", "backbone"), [(updn.UpDn, "updn"), (san.SAN, "san")])
def test_edited_forward_trains_adapts_and_predicts(
    tiny_dataset, monkeypatch, get_command_error, network_class, backbone
):
    forward = network_class.forward
    with monkeypatch.context() as patched:
        patched.setattr(network_class, "forward", lambda self, v, q: -forward(self, v, q))
        flags = ["--hidden", 32, "--epochs", 20, "--backbone", backbone]
        run_command("updn", *TINY_FLAGS, *flags, "--out", "updn")
        assert compute_accuracy("updn") > 0.6
        network = network_class(9, 7, 6, 8, 5).double().eval()
        v, q, _ = make_random_batch(4)
        assert torch.equal(ActivationRecorder(network)(v, q).logits, -forward(network, v, q))
        for method in ("tds", "baselines.lame"):
            run_command(method, "--ckpt", "updn", "--bs", 8, "--out", method)
            assert compute_accuracy(method) > 0.6
    assert "no longer computes" in get_command_error("eval", "--ckpt", "updn")


def test_checkpoint_is_rejected_after_a_tokenizer_or_layer_edit(
    ckpt, monkeypatch, get_command_error
):
    tokenize = data.tokenise
    with monkeypatch.context() as patched:
        patched.setattr(data, "tokenise", lambda *args: tokenize(*args)[:, ::-1].copy())
        assert "no longer computes" in get_command_error("tds", "--ckpt", ckpt)
    monkeypatch.setattr(updn, "make_weight_norm_linear", nn.Linear)
    assert "another network" in get_command_error("tds", "--ckpt", ckpt)


@pytest.mark.parametrize("command", TRAINING_COMMANDS + ADAPTATION_COMMANDS)
def test_dropout_is_on_exactly_in_passes_with_gradients(ckpt, monkeypatch, command):
    forward = updn.UpDn.forward
    network_indices = {}
    passes = []

    def record_forward(network, v, q):
        dropout_layers = [layer for layer in network.modules() if isinstance(layer, nn.Dropout)]
        active_rates = [layer.p for layer in dropout_layers if layer.training]
        assert active_rates == ([0.2, 0.5] if torch.is_grad_enabled() else [])
        index = network_indices.setdefault(network, len(network_indices))
        passes.append((index, torch.is_grad_enabled()))
        return forward(network, v, q)

    monkeypatch.setattr(updn.UpDn, "forward", record_forward)
    flags = TINY_FLAGS if command in TRAINING_COMMANDS else ["--ckpt", ckpt, "--bs", 32]
    run_command(*command.split(), *flags)
    assert {has_gradients for _, has_gradients in passes} == {True, False}
    if command == "genb":  # the target and the bias model learn, then the bias model predicts
        assert passes[:3] == [(0, True), (1, True), (1, False)]


@pytest.mark.parametrize(("script", "loop"), [(updn, "train"), (genb, "train"), (tds, "adapt")])
def test_command_calls_its_scripts_loop(ckpt, monkeypatch, script, loop):
    monkeypatch.setattr(script, loop, lambda *_: sys.exit("the loop"))
    flags = ["--ckpt", ckpt] if script is tds else TINY_FLAGS
    with pytest.raises(SystemExit, match="the loop"):
        run_command(script.__name__, *flags)
