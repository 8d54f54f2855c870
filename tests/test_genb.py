"""GenB against the authors' recorded steps, its equations, and values computed by hand."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    TINY_FLAGS,
    Trace,
    assert_matches,
    disable_dropout,
    make_random_batch,
    read_json,
    read_log,
    record_gradients,
    run_command,
    write_features,
)
from torch import tensor
from torch.testing import assert_close

import genb
import updn
from common.fast import accelerate
from common.runtime.defaults import get_small_training_defaults
from tools.bench.reference import compute_reference_bce, run_reference_genb_step

LN2 = math.log(2)
LN3 = math.log(3)


def build_genb_networks(sizes=(9, 7, 6, 8, 5)):
    _, num_answers, feature_dim, hidden, _ = sizes
    bias_model = genb.BiasModel(updn.UpDn(*sizes), hidden, feature_dim)
    networks = [updn.UpDn(*sizes), bias_model, genb.discriminator(num_answers, hidden)]
    return [disable_dropout(network.double()) for network in networks]


def make_recording_optimizers(networks):
    """Return an optimizer for each network, and the dicts that receive their gradients."""
    optimizers = [torch.optim.Adamax(network.parameters(), 1e-3) for network in networks]
    return optimizers, list(map(record_gradients, networks, optimizers))


@pytest.mark.parametrize(
    ("prepare", "step", "device"),
    [
        (copy.deepcopy, genb.step, "cpu"),
        (accelerate, genb.step, "cpu"),
        (copy.deepcopy, run_reference_genb_step, "cpu"),
        pytest.param(accelerate, genb.step, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_steps_match_the_authors_trace(prepare, step, device):
    trace = Trace("genb")
    names = ("target", "bias", "disc")
    networks = [
        prepare(network).to(device) for network in build_genb_networks((20, 11, 32, 16, 12))
    ]
    for name, network in zip(names, networks):
        network.load_state_dict(trace.get_state_dict(f"init/{name}/"))
    optimizers, gradients = make_recording_optimizers(networks)
    for index in range(3):
        v, q, a, z = (trace[f"step{index}/{key}"].to(device) for key in "vqaz")
        step(networks, optimizers, v, q, a, z=z)
        for name, actual in zip(names, gradients):
            assert_matches(actual, trace.get_state_dict(f"step{index}/grad/{name}/"))
    for name, network in zip(names, networks):
        assert_matches(network.state_dict(), trace.get_state_dict(f"final/{name}/"))


@pytest.mark.parametrize("batch_size", [1, 5, 80])
def test_accelerated_step_matches_the_reference_gradients(batch_size):
    reference = build_genb_networks()
    optimized = [accelerate(network) for network in copy.deepcopy(reference)]
    batch = make_random_batch(batch_size)
    z = torch.randn(batch_size, 4, 128).double()
    results = []
    for networks, step in ((optimized, genb.step), (reference, run_reference_genb_step)):
        optimizers, gradients = make_recording_optimizers(networks)
        step(networks, optimizers, *batch, z=z)
        results.append(gradients)
    assert_close(*results, rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize(
    ("gan", "distill", "distill_weight", "bce_weight", "debias_input"),
    [
        (True, True, 5, 1, "real"),
        (True, False, 5, 1, "real"),
        (False, True, 5, 1, "real"),
        (False, False, 5, 1, "real"),
        (True, True, 2, 3, "noise"),
        (True, True, 5, 0, "real"),
    ],
)
def test_paper_recipe_follows_the_equations(gan, distill, distill_weight, bce_weight, debias_input):
    networks = build_genb_networks()
    target, bias_model, disc = copy.deepcopy(networks)
    v, q, a = make_random_batch(6)
    z = torch.randn(6, 4, 128).double()
    optimizers, gradients = make_recording_optimizers(networks)
    recipe = genb.Recipe(False, gan, distill, 1e9, distill_weight, bce_weight, debias_input)
    genb.step(networks, optimizers, v, q, a, recipe, z)

    y = target(v, q)
    y_b = bias_model.forward_generated(v, q, z)
    updated = networks[1]
    y_b_updated = updated(v, q) if debias_input == "real" else updated.forward_generated(v, q, z)
    y_dl = (2 * a / (1 + (2 * a * y_b_updated.detach()).exp())).clamp(max=1)
    bias_loss = bce_weight * compute_reference_bce(y_b, a)
    if gan:
        bias_loss -= disc(y_b).sigmoid().log().mean()
    if distill:
        kl = F.kl_div(y_b.log_softmax(1), y.detach().softmax(1), reduction="batchmean")
        bias_loss += distill_weight * kl
    losses = [compute_reference_bce(y, y_dl), bias_loss]
    if gan:
        losses.append(-(disc(y).sigmoid().log() + (1 - disc(y_b).sigmoid()).log()).mean())
    for loss, network, actual in zip(losses, (target, bias_model, disc), gradients):
        expected = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
        assert_close(list(actual.values()), list(expected))
    assert bool(gradients[2]) == gan


@pytest.mark.parametrize("released", [True, False])
def test_eq2_by_hand(released):
    logits = tensor([[LN3], [0.0]])  # D = 3/4 and 1/2
    real_loss = genb.compute_adversarial_loss(logits, released, real=True)
    fake_loss = genb.compute_adversarial_loss(logits, released, real=False)
    assert real_loss == pytest.approx(math.log(8 / 3) / 2)
    assert fake_loss == pytest.approx(math.log(8) / 2)


@pytest.mark.parametrize("released", [True, False])
@pytest.mark.parametrize("logit", [-60.0, -20.0, 0.0, 15.0, 30.0])
def test_saturated_fraction_counts_the_outputs_without_gradient(released, logit):
    logits = tensor([[logit]], requires_grad=True)
    genb.compute_adversarial_loss(logits, released, logit < 0).backward()  # the wrong label
    has_no_gradient = abs(logits.grad.item()) < 1e-6
    assert has_no_gradient == (released and logit in (-60, 30))
    assert genb.compute_saturated_fraction(logits, released) == has_no_gradient


def test_eq3_by_hand():
    paper_loss = genb.compute_distillation_loss(tensor([[0.0, 0]]), tensor([[LN3, 0]]), False)
    assert paper_loss == pytest.approx(0.75 * math.log(1.5) - 0.25 * LN2)
    released_loss = genb.compute_distillation_loss(
        tensor([[1, 7, 7]]), tensor([[2.0, -3, 0]]), True
    )
    assert released_loss == pytest.approx(2 * (LN2 - 1))


def test_eq5_and_eq6_by_hand():
    a = tensor([[1, 0.5, 1, 0]])
    y_b = tensor([[LN3 / 2, -LN3, -9, 5]])
    assert_close(genb.compute_pseudo_labels(y_b, a), tensor([[0.5, 0.75, 1, 0]]))
    expected = 2.25 * math.log(4 / 3) + 1.75 * math.log(4)
    assert genb.compute_debiased_loss(torch.full((1, 4), LN3), y_b, a) == pytest.approx(expected)


def test_bias_metrics_by_hand():
    a = tensor([[1, 0.5, 0.5]])
    y_b_updated = tensor([[LN3 / 2, 0, -9]])  # pseudo-labels of 0.5, 0.5 and 1
    metrics = genb.compute_bias_metrics(tensor([[3.0, 7]]), y_b_updated, a)
    assert metrics == pytest.approx({"removed": 0.25, "bias_logit": 7})


@pytest.mark.parametrize(
    ("flags", "losses"),
    [
        ([], "bias_bce bias_gan bias_distill target target_gan discriminator"),
        (["--recipe", "paper"], "bias_bce bias_gan bias_distill target discriminator"),
        (["--no-distill"], "bias_bce bias_gan target target_gan discriminator"),
        (["--no-gan"], "bias_bce bias_distill target"),
    ],
)
def test_log_has_each_term_of_the_recipe(tiny_dataset, flags, losses):
    run_command("genb", *TINY_FLAGS, "--epochs", 1, *flags, "--out", "out")
    expected = [*losses.split(), "removed", "bias_logit"]
    if "discriminator" in losses:
        expected.append("discriminator_saturated")
    assert list(read_log("out")[0])[1:-3] == expected


def test_demo_needs_no_files_and_is_labeled_synthetic(capsys):
    run_command("genb", "--epochs", 1)
    output = capsys.readouterr().out
    assert "genb, demo (synthetic)" in output
    assert "demo (synthetic) test" in output
    assert read_json("runs/genb-demo-epochs=1/metrics.json")["data"] == "demo (synthetic)"


def test_generator_gets_fresh_standard_noise_for_each_region():
    networks = build_genb_networks()
    noise = []
    networks[1].generator.register_forward_pre_hook(lambda _, inputs: noise.append(inputs[0]))
    optimizers, _ = make_recording_optimizers(networks)
    batch = make_random_batch(50)
    for _ in range(2):
        genb.step(networks, optimizers, *batch)
    assert noise[0].shape == (50 * 4, 128)
    assert not torch.equal(*noise)
    assert noise[0].mean() == pytest.approx(0, abs=0.03)
    assert noise[0].std(0).mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("transform", "is_shifted"),
    [
        (lambda x: (x + 0.3).relu(), False),  # like a detector's
        (lambda x: (x - 0.5).relu(), False),  # 70% zeros
        (lambda x: x, True),
        (lambda x: -x.abs(), True),
        (lambda x: 16.0 * (x > 1.5), True),
    ],
)
def test_first_batch_decides_whether_features_are_shifted(transform, is_shifted):
    bias_model = genb.BiasModel(torch.nn.Identity(), 8, 500)
    bias_model.mean_generated_features = shift = torch.rand(500)
    for v in (transform(torch.randn(8, 4, 500)), torch.ones(8, 4, 500), torch.zeros(8, 4, 500)):
        assert torch.equal(bias_model.shift_sparse_features(v), v + shift if is_shifted else v)


@pytest.mark.parametrize(("dense_image_count", "expected"), [(6, True), (11, False)])
def test_run_decides_once_whether_features_are_sparse(
    raw_directory, monkeypatch, dense_image_count, expected
):
    """Single batches of 4 fall on both sides of the threshold."""
    features = np.ones((40, 3, 6), "f4")
    features[dense_image_count:, 0] = 0
    write_features(raw_directory / "features.h5", features)
    run_command("data", "tiny", "--from", raw_directory)
    shift = genb.BiasModel.shift_sparse_features
    decisions = set()

    def record_decision(bias_model, v):
        shifted = shift(bias_model, v)
        decisions.add((genb.has_sparse_features(v), not torch.equal(shifted, v)))
        return shifted

    monkeypatch.setattr(genb.BiasModel, "shift_sparse_features", record_decision)
    run_command("genb", *TINY_FLAGS, "--bs", 4, "--epochs", 1, "--out", "out")
    assert decisions == {(False, expected), (True, expected)}
    assert torch.load("out/bias_model.pt", weights_only=True)["is_sparse"] is expected


@pytest.mark.parametrize("sample", [torch.randn, lambda *size: 8.0 * (torch.rand(*size) < 0.02)])
def test_bias_model_lowers_labels_on_signed_and_sparse_features(sample):
    """The question determines the answer, so nearly all of the label mass should be removed."""
    target, bias_network = (updn.UpDn(4, 4, 64, 32, 8) for _ in range(2))
    networks = [target, genb.BiasModel(bias_network, 32, 64), genb.discriminator(4, 32)]
    optimizers = [updn.adamax(network.parameters(), 0.005) for network in networks]
    q = torch.arange(32) % 4
    batch = (sample(32, 3, 64), q[:, None], torch.eye(4)[q])
    log = []
    recipe = genb.Recipe(gan=False, distill=False)
    genb.train(networks, optimizers, [80 * [batch]], recipe, log.append)
    assert log[0]["removed"] < 0.2
    assert log[-1]["removed"] > 0.97


def test_diverged_bias_model_is_reported(tiny_dataset, capsys, monkeypatch):
    run_command("genb", *TINY_FLAGS, "--out", "stable")
    assert "diverged" not in capsys.readouterr().out
    monkeypatch.setattr(genb, "compute_distillation_loss", lambda y_b, *_: -100 * y_b.mean())
    for _ in range(2):  # the second command reuses the run
        run_command("genb", *TINY_FLAGS, "--lr", 0.1, "--out", "out")
        assert "the bias model diverged: bias_logit=" in capsys.readouterr().out
    assert Path("out/model.pt").exists()


@pytest.mark.parametrize(
    ("fractions", "expected"),
    [
        ([0.96, 1, 1], "saturated from epoch 1,"),
        ([0.9, 0.1, 0.7, 1], "saturated from epoch 3,"),
        ([1, 1, 0.2], "did not saturate"),
    ],
)
def test_saturation_is_dated_from_its_last_onset(fractions, expected):
    lines = [{"epoch": n, "discriminator_saturated": x} for n, x in enumerate(fractions, 1)]
    assert expected in genb.describe_saturation(lines)


@pytest.mark.parametrize(
    ("logit", "expected"), [(0, "did not saturate"), (50, "saturated from epoch 1")]
)
def test_run_reports_whether_its_discriminator_saturated(
    tiny_dataset, capsys, monkeypatch, logit, expected
):
    disc = genb.discriminator(6, 8)
    torch.nn.init.constant_(disc[-1].bias, logit)
    monkeypatch.setattr(genb, "discriminator", lambda *_: disc)
    run_command("genb", *TINY_FLAGS, "--disc-lr", 0, "--out", "out")
    assert f"the discriminator {expected}" in capsys.readouterr().out


def test_disc_lr_applies_to_the_discriminator_alone(tiny_dataset, monkeypatch):
    learning_rates = []

    def record_learning_rates(networks, optimizers, *_):
        learning_rates.extend(optimizer.param_groups[0]["lr"] for optimizer in optimizers)
        raise SystemExit

    monkeypatch.setattr(genb, "train", record_learning_rates)
    with pytest.raises(SystemExit):
        run_command("genb", *TINY_FLAGS, "--disc-lr", 0.5)
    assert learning_rates == [0.02, 0.02, 0.5]


@pytest.mark.parametrize(("steps_per_epoch", "epochs"), [(20, 50), (139, 36), (800, 25)])
def test_small_data_defaults_target_5000_steps(steps_per_epoch, epochs):
    updn_defaults = get_small_training_defaults(40_000, 0)
    defaults = dict(updn_defaults)
    genb.adjust_small_data_defaults(defaults, steps_per_epoch)
    assert defaults == updn_defaults | {"lr": 2 * updn_defaults["lr"], "epochs": epochs}
