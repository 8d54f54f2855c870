"""TDS against the authors' recorded steps, its equations, and values computed by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from conftest import (
    DIRECTION,
    GAIN,
    Trace,
    are_state_dicts_equal,
    assert_matches,
    copy_accelerated,
    disable_dropout,
    load_weights,
    make_random_batch,
    read_json,
    read_log,
    record_gradients,
    run_command,
    write_json,
)
from torch import nn, tensor
from torch.testing import assert_close

import tds
import updn
from common.adapt import make_stream_indices
from common.fast import accelerate, share_passes
from common.runtime.defaults import get_small_adaptation_defaults
from tools.bench.reference import run_reference_tds_step

P = tensor([[0.5, 0.25, 0.25], [0.1, 0.8, 0.1]])
ENTROPIES = [1.5 * math.log(2), -0.8 * math.log(0.8) + 0.2 * math.log(10)]  # 1.04 and 0.64


class Echo(nn.Module):
    """Its logits are its first region."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(tensor(1.0))

    def forward(self, v, q):
        return self.scale * v[:, 0]


def run_accelerated_step(network, *args, **kwargs):
    share_passes(accelerate(network))
    return tds.step(network, *args, **kwargs)


def build_confident_network():
    network = updn.UpDn(9, 7, 6, 16, 5).double()
    for name, parameter in network.named_parameters():
        if name.endswith(GAIN):
            parameter.data *= 4
    return network


@pytest.mark.parametrize(
    ("step", "device"),
    [
        (tds.step, "cpu"),
        (run_accelerated_step, "cpu"),
        (run_reference_tds_step, "cpu"),
        pytest.param(run_accelerated_step, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_steps_match_the_authors_trace(step, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    trace = Trace("tds")
    network = disable_dropout(updn.UpDn(20, 11, 32, 16, 12)).to(device)
    network.load_state_dict(trace.get_state_dict("init/"))
    optimizer = tds.sgd(network.parameters(), 0.01)
    gradients = record_gradients(network, optimizer)
    alpha = float(trace["entropy_threshold"] / math.log(11))
    for index in range(3):
        v, q, permutation = (trace[f"step{index}/{key}"].to(device) for key in ("v", "q", "perm"))
        logits, _ = step(network, optimizer, v, q, alpha, negative_indices=permutation)
        assert_matches({"logits": logits}, {"logits": trace[f"step{index}/logits"]})
        assert_matches(gradients, trace.get_state_dict(f"step{index}/grad/"))
    assert_matches(network.state_dict(), trace.get_state_dict("final/"))


@pytest.mark.parametrize("batch_size", [1, 2, 9, 300])
def test_accelerated_step_matches_the_reference_gradients(batch_size):
    """At 300, the backward pass skips the questions that no filter selects."""
    reference = disable_dropout(build_confident_network())
    optimized = copy_accelerated(reference)
    v, q, _ = make_random_batch(batch_size)
    alpha = tds.compute_entropy(reference(v, q)).median().item() / math.log(7) + 1e-9
    results = []
    for network, step in ((optimized, run_accelerated_step), (reference, run_reference_tds_step)):
        optimizer = tds.sgd(network.parameters(), 0.01)
        gradients = record_gradients(network, optimizer)
        torch.manual_seed(1)  # for the same negative images
        logits, _ = step(network, optimizer, v, q, alpha)
        results.append([logits, gradients])
    assert gradients[f"key.0.{DIRECTION}"].any()
    assert_close(*results, rtol=1e-7, atol=1e-11)


def test_eq2_eq4_and_eq5_by_hand():
    assert_close(tds.compute_entropy(P.log()), tensor(ENTROPIES))
    assert tds.is_biased(P, tensor([[9.0, 0, 0], [9, 0, 0]])).tolist() == [True, False]
    assert tds.is_reliable(P.log(), 0.6).tolist() == [False, True]  # 0.6 ln 3 = 0.66
    assert tds.is_reliable(P.log(), 0.58).tolist() == [False, False]


def test_eq6_and_eq7_by_hand():
    both, second, neither = tensor([[True, True], [False, True], [False, False]])
    assert tds.compute_entropy_loss(P.log(), second) == pytest.approx(ENTROPIES[1])
    assert tds.compute_debias_loss(P.log(), both) == pytest.approx(0.65)
    assert tds.compute_entropy_loss(P.log(), neither) == 0
    assert tds.compute_debias_loss(P.log(), neither) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.394398, 0.8, 0.7, 0.5, 0.25]),
        ({"without": ["bias-filter"]}, [(0.394398 + 0.639032) / 2, 0.8, 0.7, 0.5, 0.25]),
        ({"without": ["entropy-filter"]}, [(0.394398 + 1.039721) / 2, 0.75, 0.75, 1, 0.5]),
        ({"entropy_weight": 2, "debias_weight": 3}, [2 * 0.394398, 2.4, 2.1, 0.5, 0.25]),
    ],
)
def test_eq8_by_hand(options, expected):
    """The rows are: reliable and biased, unreliable and biased, reliable, unreliable."""
    p = tensor([[0.8, 0.1, 0.1], [0.7, 0.15, 0.15], [0.05, 0.9, 0.05], [0.25, 0.25, 0.5]])
    network = Echo()
    optimizer = tds.sgd([network.scale], 0)
    v = p.log()[:, None]
    _, terms = tds.step(
        network, optimizer, v, v, 0.6, negative_indices=tensor([1, 0, 3, 2]), **options
    )
    assert list(terms) == ["entropy", "positive", "negative", "reliable", "biased"]
    assert list(terms.values()) == pytest.approx(expected, abs=1e-5)


def test_omitted_term_of_eq7_gives_no_gradient():
    network = Echo()
    v = P.log()[:1, None].repeat(2, 1, 1)
    for without, is_updated in ((["positive", "negative"], False), (["negative"], True)):
        tds.step(network, tds.sgd([network.scale], 0.1), v, v[:, 0], 1, without)
        assert (network.scale.item() != 1) == is_updated


def test_single_image_gets_noise_of_unit_norm_across_regions():
    assert_close(tds.sample_negative_images(torch.zeros(1, 36, 5)).norm(dim=1), torch.ones(1, 5))


def test_default_learning_rate_is_the_papers_on_cpv2():
    step_counts = [219_928 / batch_size for batch_size in (1, 8, 64, 512, 1024)]
    expected = [1e-4, 1e-4 * 100 ** (1 / 3), 1e-4 * 100 ** (2 / 3), 0.01, 0.01]
    assert list(map(tds.compute_default_learning_rate, step_counts)) == pytest.approx(expected)


@pytest.mark.parametrize("flags", [[], ["--bs", 1]])
def test_default_learning_rate_follows_the_step_count(ckpt, monkeypatch, flags):
    monkeypatch.setattr(tds, "compute_default_learning_rate", lambda step_count: 1 / step_count)
    run_command("tds", "--ckpt", ckpt, *flags, "--alpha", 0, "--out", "out")
    recorded = read_json("out/metrics.json")["flags"]
    assert (recorded["bs"], recorded["lr"]) == (1, 1 / 65)


def test_predictions_precede_the_update_and_use_no_dropout():
    network = build_confident_network()
    v, q, _ = make_random_batch(20)
    before = network.eval()(v, q)
    predictions, _ = tds.step(network, tds.sgd(network.parameters(), 1), v, q, alpha=1)
    assert torch.equal(predictions, before)
    assert not torch.allclose(network.eval()(v, q), before)


def test_batch_without_reliable_questions_changes_no_parameter_or_buffer():
    network = build_confident_network()
    network.classifier.insert(0, nn.BatchNorm1d(16).double())
    v, q, _ = make_random_batch(20)
    optimizer = tds.sgd(network.parameters(), 0.1)
    tds.step(network, optimizer, v, q, alpha=1)  # which builds up momentum
    assert network.classifier[0].running_mean.any()
    before = copy.deepcopy(network.state_dict())
    tds.step(network, optimizer, v, q, alpha=-1)
    assert are_state_dicts_equal(before, network.state_dict())


@pytest.mark.parametrize("alpha", [-1, 1])
def test_adapt_leaves_the_network_in_eval_mode(alpha):
    network = build_confident_network()
    batches = [make_random_batch(4)] * 2
    stream = tds.adapt(network, tds.sgd(network.parameters(), 0.1), batches, alpha)
    modes = [any(module.training for module in network.modules()) for _ in stream]
    assert modes == [False, False]


def test_added_loss_term_and_plain_float_are_logged(ckpt, monkeypatch):
    """As after an edit to `step`, only the batches with an update have the new terms."""
    step = tds.step
    alphas = iter([1, -1] * 100)

    def run_edited_step(network, optimizer, v, q, *_):
        logits, terms = step(network, optimizer, v, q, next(alphas))
        if "entropy" in terms:
            terms |= {"extra": torch.full((1,), 3.0), "temperature": 0.5}
        return logits, terms

    monkeypatch.setattr(tds, "step", run_edited_step)
    run_command("tds", "--ckpt", ckpt, "--bs", 1, "--out", "out")
    line = read_log("out")[0]  # of two steps
    assert (line["extra"], line["temperature"], line["reliable"]) == (3, 0.5, 0.5)


@pytest.mark.parametrize("batch_size", [1, 2, 64, 1024])  # 2 and 64 leave one of 65 questions over
def test_every_batch_size_adapts(ckpt, batch_size):
    run_command("tds", "--ckpt", ckpt, "--bs", batch_size, "--alpha", 0.9, "--out", "out")
    metrics = read_json("out/metrics.json")
    assert metrics["before"] == read_json(ckpt.parent / "metrics.json")["test"]
    assert (metrics["test"]["questions"], metrics["heldout_after"]["questions"]) == (65, 20)
    assert not are_state_dicts_equal(load_weights("out"), load_weights(ckpt.parent))


def test_repeated_questions_count_once_in_the_online_score(ckpt):
    """20 held-out questions fill a stream of 65, so five occur once more than the others."""
    content = torch.load(ckpt, weights_only=True)
    content["offsets"] = 9 * torch.randn_like(content["prior"])  # so that some answers are wrong
    torch.save(content, "poor.pt")
    run_command("tds", "--ckpt", "poor.pt", "--lr", 0, "--bs", 16, "--out", "out")
    metrics = read_json("out/metrics.json")
    assert 0 < metrics["heldout_before"]["all"] < 100
    assert metrics["heldout"]["all"] == pytest.approx(metrics["heldout_before"]["all"])


def test_heldout_score_comes_from_a_fresh_pass_of_the_test_length(ckpt):
    flags = ["--ckpt", ckpt, "--bs", 4, "--lr", 1, "--alpha", 1]
    for split in ("test", "heldout"):
        run_command("tds", *flags, "--split", split, "--out", split)
    test_run = read_json("test/metrics.json")
    heldout_run = read_json("heldout/metrics.json")
    assert test_run["heldout"] == heldout_run["heldout"] != heldout_run["before"]
    assert heldout_run["before"] == test_run["heldout_before"]
    assert test_run["steps"] == heldout_run["steps"] == 17  # 20 questions alone would take 5
    assert len(read_json("heldout/results.json")) == heldout_run["heldout"]["questions"] == 20


def test_stream_repeats_its_split_in_new_permutations():
    permutations = np.split(make_stream_indices(20, 65, seed=0), [20, 40, 60])
    assert [len(set(indices)) for indices in permutations] == [20, 20, 20, 5]
    assert len({tuple(indices) for indices in permutations}) == 4
    assert len(set(make_stream_indices(20, 5, seed=0))) == 20


def test_default_batch_size_targets_430_steps(ckpt, capsys):
    sizes = [
        get_small_adaptation_defaults(count).get("bs") for count in (65, 2093, 99_999, 100_000)
    ]
    assert sizes == [1, 5, 233, None]
    run_command("tds", "--ckpt", ckpt, "--out", "out")
    metrics = read_json("out/metrics.json")
    output = capsys.readouterr().out
    assert (metrics["flags"]["bs"], metrics["flags"]["lr"], metrics["steps"]) == (1, 0.01, 65)
    assert 100 >= metrics["reliable"] > metrics["biased"] > 0
    assert f"65 steps at batch 1; {metrics['reliable']:.1f}% of the questions reliable" in output
    assert "changed nothing" not in output
    run_command("tds", "--ckpt", ckpt, "--alpha", 0, "--bs", 64)
    assert "0.0% reliable and biased; it changed nothing" in capsys.readouterr().out


def test_classifier_only_updates_no_other_module(ckpt):
    run_command("tds", "--ckpt", ckpt, "--bs", 8, "--alpha", 1, "--classifier-only", "--out", "out")
    before = load_weights(ckpt.parent)
    after = load_weights("out")
    updated = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert updated == {"classifier"}


def scramble_annotations(path):
    rows = read_json(path)
    ids = [{key: row[key] for key in ("question_id", "image_id")} for row in rows]
    shuffled_rows = np.random.RandomState(0).permutation(rows)
    write_json(path, [row | row_ids for row, row_ids in zip(shuffled_rows, ids)])


@pytest.mark.parametrize("method", [["tds", "--alpha", 1, "--lr", 0.5], ["baselines.prior"]])
def test_test_labels_affect_no_prediction_or_weight(raw_directory, method):
    path = raw_directory / "test_annotations.json"
    edits = {"true": read_json, "scrambled": scramble_annotations, "absent": type(path).unlink}
    for name, edit in edits.items():
        edit(path)
        run_command("data", name, "--from", raw_directory)
        sizes = ["--hidden", 8, "--embed", 6, "--epochs", 2]
        run_command("genb", "--data", name, *sizes, "--out", f"{name}-source")
        run_command(*method, "--ckpt", f"{name}-source", "--bs", 8, "--out", name)
    for name in ("scrambled", "absent"):
        assert read_json(f"{name}/results.json") == read_json("true/results.json")
        assert are_state_dicts_equal(load_weights(name), load_weights("true"))
        assert read_json(f"{name}/metrics.json")["test"] != read_json("true/metrics.json")["test"]
    assert read_json("absent/metrics.json")["test"] is None


@pytest.mark.parametrize("method", [["tds"], ["baselines.prior", "--tds"]])
def test_each_ablation_gives_different_weights(ckpt, method):
    state_dicts = []
    for index, flags in enumerate([[], *(["--without", name] for name in tds.ABLATIONS)]):
        run_command(*method, "--ckpt", ckpt, "--bs", 16, "--lr", 0.5, *flags, "--out", index)
        state_dict = load_weights(str(index))
        assert not any(are_state_dicts_equal(state_dict, other) for other in state_dicts), flags
        state_dicts.append(state_dict)
