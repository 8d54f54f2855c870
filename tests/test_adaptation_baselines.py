"""The test-time baselines: Tent, ETA, TPT, CoTTA, LAME, logit adjustment and prior correction."""

import math
from types import SimpleNamespace

import pytest
import torch
from conftest import (
    GAIN,
    are_state_dicts_equal,
    compute_accuracy,
    disable_dropout,
    load_weights,
    make_random_batch,
    read_json,
    run_command,
)
from test_baselines import LN2, LN3, QUARTER_ENTROPY
from torch import nn, tensor
from torch.testing import assert_close

import tds
import updn
from baselines import adjust, cotta, eta, lame, prior, tent, tpt
from common import checkpoint
from common.datasets.data_loader import Batch
from common.evaluation.probabilities import TEMPERATURE, apply_offsets, compute_log_probabilities
from data import QUESTION_TYPES


class FirstRegionNetwork(nn.Module):
    """Its logits are the first region's features, plus a bias that starts at 0."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, v, q):
        return v[:, 0] + self.bias


def build_confident_network():
    network = disable_dropout(updn.UpDn(9, 7, 6, 16, 5).double())
    for name, parameter in network.named_parameters():
        if name.endswith(GAIN):
            parameter.data *= 4
    return network


def adapt_on_batch(method, network, learning_rate, v, q, step_count=1):
    """Give `method` the same batch `step_count` times. Return each step's logits and terms."""
    log = []
    job = SimpleNamespace(
        network=network,
        device=v.device,
        args=SimpleNamespace(lr=learning_rate),
        batches=lambda: step_count * [Batch(v, q, None, None)],
        log=lambda logits, terms: log.append((logits, terms)),
    )
    method.run_adaptation(job)
    return log


@pytest.mark.parametrize(
    "arguments",
    ["tent", "eta", "tpt", "cotta", "lame", "adjust --tau 0.01", "prior", "prior --tds --alpha 1"],
)
def test_command_keeps_accuracy_and_changes_weights_only_if_it_learns(ckpt, arguments):
    name, *flags = arguments.split()
    run_command(f"baselines.{name}", "--ckpt", ckpt, "--bs", 16, *flags, "--out", "out")
    assert compute_accuracy("out") > 0.85
    is_frozen = name in ("lame", "adjust") or arguments == "prior"
    assert are_state_dicts_equal(load_weights("out"), load_weights(ckpt.parent)) == is_frozen


@pytest.mark.parametrize("arguments", ["tent", "eta", "tpt", "cotta", "prior --tds --alpha 1"])
def test_classifier_only_changes_only_the_classifier(ckpt, arguments):
    name, *flags = arguments.split()
    flags += ["--classifier-only", "--bs", 16, "--lr", 0.1]
    run_command(f"baselines.{name}", "--ckpt", ckpt, *flags, "--out", "out")
    source = load_weights(ckpt.parent)
    adapted = load_weights("out")
    changed_keys = [key for key in source if not torch.equal(source[key], adapted[key])]
    assert {key.split(".")[0] for key in changed_keys} == {"classifier"}


@pytest.mark.parametrize("flag", ["--entropy-weight", "--debias-weight"])
def test_prior_correction_rejects_a_tds_weight_without_tds(get_command_error, flag):
    assert f"{flag} does nothing without --tds" in get_command_error("baselines.prior", flag, 2)


@pytest.mark.parametrize("method", [tent, eta, tpt])
def test_step_answers_first_and_then_lowers_entropy(method):
    network = build_confident_network()
    v, q, _ = make_random_batch(40)
    source_logits = tds.predict_logits(network, v, q)
    [(online_logits, _)] = adapt_on_batch(method, network, 0.01, v, q)
    assert torch.equal(online_logits, source_logits)
    selected = eta.select_questions(source_logits, None) if method is eta else slice(None)
    source_entropy = tds.compute_entropy(source_logits)[selected].mean()
    assert tds.compute_entropy(network(v, q))[selected].mean() < source_entropy


def test_tent_loss_is_the_mean_entropy():
    v = tensor([[[LN3, 0]], [[0, 0]]])
    [(_, terms)] = adapt_on_batch(tent, FirstRegionNetwork(), 0, v, None)
    assert terms["entropy"].item() == pytest.approx((QUARTER_ENTROPY + LN2) / 2)


def test_eta_selection_and_loss_values():
    logits = tensor([[9.0, 0], [0, 9], [0, 0]])
    assert eta.select_questions(logits, None).tolist() == [True, True, False]
    assert eta.select_questions(logits, tensor([0.9, 0.1])).tolist() == [False, True, False]
    loss = eta.compute_weighted_entropy(tensor([[LN3, 0], [0, 0]]), tensor([True, False]))
    assert loss == pytest.approx(QUARTER_ENTROPY * math.exp(0.4 * LN2 - QUARTER_ENTROPY))


def test_eta_skips_predictions_similar_to_its_moving_average():
    network = build_confident_network()
    v, q, _ = make_random_batch(40)
    index = tds.compute_entropy(network(v, q)).argmin()[None]
    (_, first), (_, second) = adapt_on_batch(eta, network, 1e-4, v[index], q[index], step_count=2)
    assert first["entropy"] > 0
    assert second["entropy"] == 0


def test_eta_batch_without_a_selected_question_changes_no_parameter_or_buffer():
    """The first step builds momentum. In the second, the same predictions are redundant."""
    v = tensor([[[9.0, 0]], [[8, 0]]])
    state_dicts = []
    for step_count in (1, 2):
        network = FirstRegionNetwork()
        network.norm = nn.BatchNorm1d(2)
        network.register_forward_hook(lambda module, _, logits: logits + 0 * module.norm(logits))
        adapt_on_batch(eta, network, 0.1, v, None, step_count)
        state_dicts.append(network.state_dict())
    first, second = state_dicts
    assert first["bias"].any()
    assert first["norm.running_mean"].any()
    assert are_state_dicts_equal(first, second)


def test_tpt_marginal_entropy_uses_the_most_confident_views():
    logits = tensor([[[0.9, 0.1], [0.5, 0.5], [0.6, 0.4]]]).log().repeat(20, 1, 1)
    assert tpt.compute_marginal_entropy(logits, view_count=2) == pytest.approx(QUARTER_ENTROPY)


@pytest.mark.parametrize(("num_regions", "expected"), [(36, 31), (3, 2), (1, 1)])
def test_tpt_view_region_count(num_regions, expected):
    assert tpt.drop_regions(torch.zeros(2, num_regions, 5)).shape == (2, expected, 5)


def test_tpt_learns_from_the_full_image_and_nine_partial_views():
    network = build_confident_network()
    v, q, _ = make_random_batch(5)
    region_counts = []
    network.register_forward_pre_hook(lambda _, inputs: region_counts.append(inputs[0].shape[1]))
    adapt_on_batch(tpt, network, 0.01, v, q)
    assert region_counts == [4, 4] + [3] * 9


def test_cotta_loss_value():
    loss = cotta.compute_symmetric_cross_entropy(tensor([[LN3, 0]]), tensor([[0.0, 0]]))
    assert loss == pytest.approx((math.log(16 / 3) / 2 + LN2) / 2)


def test_cotta_ema_weight_and_restore_probability():
    shape = (1000, 100)
    student = nn.Embedding.from_pretrained(torch.ones(shape), freeze=False)
    teacher = nn.Embedding.from_pretrained(torch.zeros(shape), freeze=False)
    cotta.update_teacher(teacher, student)
    assert_close(teacher.weight, torch.full(shape, 0.001))
    cotta.restore_parameters(student, [torch.full(shape, 7.0)])
    assert (student.weight == 7).float().mean() == pytest.approx(0.01, abs=0.002)


def test_cotta_teacher_answers_and_follows_the_student():
    network = build_confident_network()
    v, q, _ = make_random_batch(40)
    network.dropout.p = 0.5  # active only in the student
    source_logits = tds.predict_logits(network, v, q)
    [(online_logits, _)] = adapt_on_batch(cotta, network, 0.1, v, q)
    assert torch.equal(online_logits, source_logits)
    assert 0 < (network(v, q) - source_logits).abs().max() < 0.05 * source_logits.abs().max()


def test_cotta_student_lowers_its_loss_and_is_restored_on_each_step(monkeypatch):
    restore_calls = []
    monkeypatch.setattr(cotta, "update_teacher", lambda *_: None)
    monkeypatch.setattr(cotta, "restore_parameters", lambda *args: restore_calls.append(args))
    v, q, _ = make_random_batch(40)
    network = build_confident_network()
    (_, first), (_, second) = adapt_on_batch(cotta, network, 1e-4, v, q, step_count=2)
    assert second["cross_entropy"] < first["cross_entropy"]
    assert len(restore_calls) == 2


def test_lame_neighbors_and_one_iteration():
    assert lame.find_neighbors(tensor([[1.0, 0], [9, 1], [0, 1]]), 1).tolist() == [[1], [0], [1]]
    logits = tensor([[0, 0], [LN3, 0]])
    log_z, _ = lame.smooth_predictions(logits, tensor([[1], [0]]), max_iterations=1)
    assert_close(log_z.exp()[:, 0], tensor([1 / (1 + math.exp(-0.5)), 0.75]))


def test_lame_finds_neighbors_by_joint_vector():
    network = updn.UpDn(9, 7, 6, 16, 5).double()
    v, q, _ = make_random_batch(20)
    [(online_logits, _)] = adapt_on_batch(lame, network, 0, v, q)
    joint = network.eval().fuse_modalities(network.encode_image(v), network.encode_question(q))
    expected, _ = lame.smooth_predictions(network(v, q), lame.find_neighbors(joint))
    assert_close(online_logits, expected)


def test_logit_adjustment_offset_values(ckpt):
    """Sigmoids of 1/2 and 1/4, with frequencies of 0.8 and the lower bound 0.02."""
    model = checkpoint.load(ckpt)
    frequencies = dict(zip(model.answers, model.answer_frequencies[QUESTION_TYPES.index("is the")]))
    assert frequencies["yes"] + frequencies["no"] == pytest.approx(1)
    model.answer_frequencies = tensor([[0.8, 0.001]])
    model.offsets = adjust.compute_offsets(model, tau=0.5)
    first, second = apply_offsets(model, tensor([[0, -LN3]]), tensor([0]))[0]
    assert (first - second) * TEMPERATURE == pytest.approx(LN2 - math.log(40) / 2)


def test_logit_adjustment_offsets_scale_with_tau(ckpt):
    run_command("baselines.adjust", "--ckpt", ckpt, "--tau", 3, "--out", "out")
    offsets = torch.load("out/model.pt", weights_only=True)["offsets"]
    assert_close(offsets, 3 * adjust.compute_offsets(checkpoint.load(ckpt), 1))


def test_prior_ratio_and_count_values():
    probabilities = compute_log_probabilities(tensor([[99, -math.log(7)]])).exp()
    assert_close(probabilities, tensor([[0.8, 0.2]]))
    source_prior = tensor([[0.8, 0.2], [0.5, 0.5]])
    counts = tensor([[10.0, 20], [0, 0]])
    ratios = prior.compute_prior_ratios(counts, source_prior)
    assert_close(ratios, tensor([[29 / 43, 27 / 13], [1, 1]]))
    updated = prior.update_counts(counts, source_prior, tensor([[0.5, 0.5]]), tensor([0]), 1)
    assert_close(updated, 0.999 * counts + tensor([[377, 1161], [0, 0]]) / 1538)


@pytest.mark.parametrize("test_prior", [0.2, 0.5, 0.8])
def test_prior_correction_recovers_the_test_prior(test_prior):
    """Two unit Gaussians with means 1 and -1, and the exact posterior under a prior of 0.8."""
    source_prior = tensor([[0.8, 0.2]])
    counts = torch.zeros(1, 2)
    for _ in range(30):
        x = torch.randn(200) + torch.where(torch.rand(200) < test_prior, 1, -1)
        posterior = (2 * x + math.log(4)).sigmoid()
        probabilities = torch.stack([posterior, 1 - posterior], 1)
        counts = prior.update_counts(counts, source_prior, probabilities, torch.zeros(200).long())
    estimate = prior.compute_prior_ratios(counts, source_prior) * source_prior
    assert estimate[0, 0] == pytest.approx(test_prior, abs=0.04)


def test_prior_correction_answers_before_updating_and_saves_its_offsets(ckpt):
    run_command("baselines.prior", "--ckpt", ckpt, "--bs", 65, "--out", "out")  # a single batch
    assert read_json("out/results.json") == read_json(ckpt.parent / "results.json")
    assert are_state_dicts_equal(load_weights("out"), load_weights(ckpt.parent))
    content = torch.load("out/model.pt", weights_only=True)
    assert content["offsets"].any()
    assert torch.allclose(content["prior"].sum(1), torch.ones(65))
    content["offsets"][:, content["answers"].index("red")] = 1000
    torch.save(content, "red.pt")
    run_command("tds", "--ckpt", "red.pt", "--out", "red")
    metrics = read_json("red/metrics.json")
    assert metrics["test"]["yes/no"] == metrics["before"]["yes/no"] == 0


def test_prior_correction_raises_an_answer_that_became_more_frequent(ckpt):
    content = torch.load(ckpt, weights_only=True)
    index = QUESTION_TYPES.index("is the"), content["answers"].index("yes")
    content["prior"][index] /= 100
    torch.save(content, "rare.pt")
    run_command("baselines.prior", "--ckpt", "rare.pt", "--bs", 8, "--out", "out")
    assert torch.load("out/model.pt", weights_only=True)["offsets"][index] > 0.5
