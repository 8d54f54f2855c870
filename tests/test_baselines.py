"""The training baselines: RUBi, LMH, GGE and GenB's variants, and the hooks that they use."""

import copy
import math
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from conftest import (
    TINY_FLAGS,
    disable_dropout,
    make_random_batch,
    record_gradients,
    run_command,
)
from torch import tensor
from torch.testing import assert_close

import genb
import updn
from baselines import bias_models, genb_variants, gge, lmh, rubi
from baselines.bias_models import QuestionBranch
from baselines.hooks import ActivationRecorder
from common.datasets.data_loader import Batch
from common.errors import InputError

LN2 = math.log(2)
LN3 = math.log(3)
QUARTER_ENTROPY = 2 * LN2 - 0.75 * LN3  # of the distribution (3/4, 1/4)


def build_network():
    return disable_dropout(updn.UpDn(9, 7, 6, 8, 5).double())


def test_recorder_returns_activations_and_preserves_the_state_dict():
    network = build_network()
    v, q, _ = make_random_batch(4)
    question = network.encode_question(q)
    expected = network(v, q), network.fuse_modalities(network.encode_image(v), question), question
    keys = list(network.state_dict())
    recorder = ActivationRecorder(network)
    recorder(v[:2], q[:2])
    assert_close(tuple(recorder(v, q)), expected)
    assert list(network.state_dict()) == keys


def test_deep_copy_of_a_recorded_network_uses_its_own_weights():
    """Saving a checkpoint on a GPU runs such a copy on the CPU."""
    network = build_network()
    v, q, _ = make_random_batch(4)
    expected = ActivationRecorder(network)(v, q).logits
    network_copy = copy.deepcopy(network)
    torch.nn.init.zeros_(network.embedding.weight)
    assert_close(network_copy(v, q), expected)


def test_recorder_rejects_a_forward_that_bypasses_its_hooks(monkeypatch):
    network = build_network()
    v, q, _ = make_random_batch(4)
    recorder = ActivationRecorder(network)
    network(v, q)  # the activations of this pass must not be returned for the next
    monkeypatch.setattr(updn.UpDn, "forward", lambda self, v, q: v.sum(1))
    with pytest.raises(InputError, match="to call encode_question and classifier"):
        recorder(v, q)


def test_question_branch_sends_no_gradient_to_the_encoder():
    question = torch.ones(2, 3, requires_grad=True)
    _, r_prime = QuestionBranch(3, 4, 5)(question)
    r_prime.sum().backward()
    assert question.grad is None


def test_rubi_masked_bce_loss_value():
    loss = rubi.compute_masked_loss(tensor([[2 * LN3, 0]]), tensor([[0.0, 5]]), tensor([[1.0, 0]]))
    assert loss == pytest.approx(math.log(4 / 3) + LN2)


def test_rubi_masked_softmax_loss_value():
    logits = tensor([[2 * LN3, 0], [0, 0]])
    bias_logits = tensor([[0.0, 5], [0, 0]])
    a = tensor([[0.9, 0.3], [0, 0]])
    loss = rubi.compute_masked_loss(logits, bias_logits, a, rubi.compute_softmax_loss)
    assert loss == pytest.approx(QUARTER_ENTROPY / 2)


def test_rubi_defaults_to_the_softmax_loss(tiny_dataset, monkeypatch):
    monkeypatch.setitem(rubi.CRITERIA, "softmax", lambda *_: sys.exit("softmax"))
    with pytest.raises(SystemExit, match="softmax"):
        run_command("baselines.rubi", *TINY_FLAGS)


def test_lmh_loss_values():
    """The gate is 1 and the smoothing 1/2, so priors of 1 and 1/2 give ln 3 and 0."""
    mixin = lmh.LearnedMixin(1)
    gate = {"gate.weight": tensor([[0.0]]), "gate.bias": tensor([math.log(math.e - 1)])}
    mixin.load_state_dict({**gate, "smoothing": tensor(0.0)})
    losses = mixin(torch.zeros(1, 2), torch.ones(1, 1), tensor([[1, 0.5]]), tensor([[1.0, 0]]))
    assert losses["mixed"].item() == pytest.approx(math.log(4 / 3) + LN2)
    assert losses["entropy"].item() == pytest.approx(0.36 * (QUARTER_ENTROPY + LN2) / 2)


def test_gge_residual_loss_value_and_gradient():
    ensemble = tensor([[LN3 / 2]], requires_grad=True)
    logits = tensor([[LN3]])
    a = torch.ones(1, 1)
    loss = gge.compute_residual_loss(logits, ensemble, a)  # the pseudo-label is 2 / (1 + 3)
    assert loss.item() == pytest.approx(math.log(16 / 3) / 2)
    assert torch.autograd.grad(loss, ensemble)[0].item() == pytest.approx(0.75 * LN3)
    variant_loss = genb_variants.LOSSES["gge"](logits, tensor([[0.0]]), a)
    assert variant_loss == pytest.approx(math.log(4) - LN3 * 2 / (1 + math.e))


class StepHarness:
    """Run a baseline's training loop on one batch with learning rate 0, and record gradients."""

    def __init__(self, monkeypatch):
        self.network = build_network()
        self.branch = QuestionBranch(8, 8, 7).double()
        self.mixin = lmh.LearnedMixin(8).double()
        self.modules = torch.nn.ModuleList([self.network, self.branch, self.mixin])
        self.v, self.q, self.a = make_random_batch(6)
        type_priors = torch.rand(2, 7).double()
        type_indices = torch.arange(6) % 2
        self.prior = type_priors[type_indices]
        self.logits = self.network(self.v, self.q)
        self.r, self.r_prime = self.branch(self.network.encode_question(self.q))
        monkeypatch.setattr(bias_models, "QuestionBranch", lambda *_: self.branch)
        monkeypatch.setattr(lmh, "LearnedMixin", lambda _: self.mixin)
        monkeypatch.setattr(
            bias_models, "run_sample_forward", lambda _, network: network(self.v, self.q)
        )
        monkeypatch.setattr(
            bias_models, "compute_type_priors", lambda _: (type_priors, type_indices)
        )

    def assert_minimizes(self, method, expected_loss, **flags):
        parameters = dict(self.modules.named_parameters())
        expected = torch.autograd.grad(expected_loss, list(parameters.values()), allow_unused=True)
        optimizer = torch.optim.SGD(parameters.values(), 0)
        gradients = record_gradients(self.modules, optimizer)
        log = []
        job = SimpleNamespace(
            target=self.network,
            args=SimpleNamespace(hidden=8, clip=0, **flags),
            num_answers=7,
            optimizer=lambda *_: optimizer,
            epochs=lambda: [[Batch(self.v, self.q, self.a, torch.arange(6))]],
            log=log.append,
            wrap_step=Mock(side_effect=lambda step: step),
        )
        method.run_training(job)
        assert_close(
            gradients, {name: grad for name, grad in zip(parameters, expected) if grad is not None}
        )
        job.wrap_step.assert_called_once_with(method.step)
        [terms] = log
        assert all(term.ndim == 0 and not term.requires_grad for term in terms.values())


@pytest.fixture
def harness(monkeypatch):
    return StepHarness(monkeypatch)


@pytest.mark.parametrize("loss_name", rubi.CRITERIA)
def test_rubi_step_minimizes_the_masked_and_branch_losses(harness, loss_name):
    criterion = rubi.CRITERIA[loss_name]
    masked_loss = criterion(harness.logits * harness.r.sigmoid(), harness.a)
    branch_loss = criterion(harness.r_prime, harness.a)
    harness.assert_minimizes(rubi, masked_loss + branch_loss, loss=loss_name)


def test_lmh_step_minimizes_both_terms(harness):
    network = harness.network
    joint = network.fuse_modalities(
        network.encode_image(harness.v), network.encode_question(harness.q)
    )
    losses = harness.mixin(harness.logits, joint, harness.prior, harness.a)
    harness.assert_minimizes(lmh, sum(losses.values()))


@pytest.mark.parametrize("variant", ["d", "q", "dq-tog", "dq-iter"])
def test_gge_step_minimizes_the_loss_of_its_variant(harness, variant):
    def compute_residual(logits, ensemble):
        pseudo_labels = 2 * harness.a * torch.sigmoid(-2 * harness.a * ensemble)
        return updn.compute_bce_loss(logits, pseudo_labels)

    dq_loss = compute_residual(harness.logits, harness.prior + harness.r.sigmoid())
    branch_bce = updn.compute_bce_loss(harness.r_prime, harness.a)
    head_logits = harness.branch.head(harness.r.detach())
    expected_losses = {
        "d": compute_residual(harness.logits, harness.prior),
        "q": compute_residual(harness.logits, harness.r.sigmoid()) + branch_bce,
        "dq-tog": dq_loss + compute_residual(harness.r_prime, harness.prior),
        # The second update's gradients replace those of the first, except in the branch's head.
        "dq-iter": dq_loss + compute_residual(head_logits, harness.prior),
    }
    harness.assert_minimizes(gge, expected_losses[variant], variant=variant)


@pytest.mark.parametrize(
    ("name", "expected_inputs"),
    [("updn", "vq"), ("question", "q"), ("image", "v"), ("generated-question", "v")],
)
def test_bias_model_depends_only_on_its_inputs(tiny_dataset, monkeypatch, name, expected_inputs):
    train_mock = Mock(side_effect=SystemExit)
    monkeypatch.setattr(genb, "train_with_bias_model", train_mock)
    with pytest.raises(SystemExit):
        run_command("baselines.genb_variants", *TINY_FLAGS, "--hidden", 32, "--bias-model", name)
    bias_model = train_mock.call_args.args[2].eval()

    def compute_logits(v, q):
        torch.manual_seed(0)
        return bias_model(v, q)

    v, q, _ = make_random_batch(4, dtype=torch.float32)
    logits = compute_logits(v, q)
    assert torch.equal(compute_logits(2 * v, q), logits) == ("v" not in expected_inputs)
    assert torch.equal(compute_logits(v, q.flip(0)), logits) == ("q" not in expected_inputs)


@pytest.mark.parametrize("name", genb_variants.LOSSES)
def test_genb_variant_calls_the_selected_loss(tiny_dataset, monkeypatch, name):
    monkeypatch.setitem(genb_variants.LOSSES, name, lambda *_: sys.exit("selected loss"))
    with pytest.raises(SystemExit, match="selected loss"):
        run_command("baselines.genb_variants", *TINY_FLAGS, "--loss", name)


@pytest.mark.parametrize(
    ("bias_model", "flag"),
    [
        ("question", "--disc-lr 0.1"),
        ("image", "--distill-weight 1"),
        ("updn", "--debias-input noise"),
        ("generated-question", "--debias-input real"),
    ],
)
def test_genb_variant_rejects_a_flag_without_effect(get_command_error, bias_model, flag):
    arguments = ["--bias-model", bias_model, *flag.split()]
    message = get_command_error("baselines.genb_variants", *arguments)
    assert f"{flag.split()[0]} does nothing" in message


def test_default_genb_variant_equals_genb(tiny_dataset):
    flags = "--disc-lr 0.001 --distill-weight 2 --bce-weight 3 --debias-input noise".split()
    run_command("genb", *TINY_FLAGS, *flags, "--out", "genb")
    run_command("baselines.genb_variants", *TINY_FLAGS, *flags, "--out", "variant")
    for filename in ("model.pt", "bias_model.pt"):
        expected = torch.load(f"genb/{filename}")["weights"]
        assert_close(torch.load(f"variant/{filename}")["weights"], expected, rtol=0, atol=0)
