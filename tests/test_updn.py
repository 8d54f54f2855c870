"""UpDn against the authors' recorded outputs, values computed by hand, and the reference step."""

import math
from pathlib import Path

import pytest
import torch
from conftest import (
    DIRECTION,
    GAIN,
    TINY_FLAGS,
    Trace,
    compute_accuracy,
    copy_accelerated,
    disable_dropout,
    make_random_batch,
    read_json,
    read_log,
    record_gradients,
    run_command,
)
from torch import tensor
from torch.testing import assert_close

import updn
from tools.bench.reference import run_reference_updn_step


def test_logits_match_the_authors_trace():
    trace = Trace("genb")
    network = updn.UpDn(20, 11, 32, 16, 12).double().eval()
    network.load_state_dict(trace.get_state_dict("init/target/"))
    assert_close(network(trace["step0/v"], trace["step0/q"]), trace["step0/eval_logits"])


def test_weight_norm_has_one_gain_for_the_matrix():
    layer = updn.make_weight_norm_linear(2, 2)
    state_dict = {DIRECTION: tensor([[3.0, 0], [0, 4]]), GAIN: tensor(10.0), "bias": tensor([1, 0])}
    layer.load_state_dict(state_dict)
    assert_close(layer(tensor([[1.0, 1]])), tensor([[7.0, 8]]))


def test_bce_sums_answers_and_averages_questions():
    logits = tensor([[0, math.log(3)], [0, 0]])
    labels = tensor([[0.3, 1], [0, 1]])
    expected = (math.log(2) + math.log(4 / 3) + 2 * math.log(2)) / 2
    assert updn.compute_bce_loss(logits, labels).item() == pytest.approx(expected)


def test_padding_embedding_stays_zero():
    network = updn.UpDn(9, 7, 6, 8, 500).double()
    assert network.embedding.weight[:9].std().item() == pytest.approx(0.4, abs=0.02)
    updn.step(network, torch.optim.Adamax(network.parameters()), *make_random_batch(8))
    assert not network.embedding.weight[9].any()


@pytest.mark.parametrize("batch_size", [1, 2, 7, 100])
def test_accelerated_step_matches_the_reference_gradients(batch_size):
    reference = disable_dropout(updn.UpDn(9, 7, 6, 8, 5).double())
    optimized = copy_accelerated(reference)
    batch = make_random_batch(batch_size)
    gradients = []
    for network, step in ((optimized, updn.step), (reference, run_reference_updn_step)):
        optimizer = torch.optim.Adamax(network.parameters())
        gradients.append(record_gradients(network, optimizer))
        step(network, optimizer, *batch)
    assert gradients[1]["gru.weight_hh_l0"].any()
    assert_close(*gradients, rtol=1e-9, atol=1e-12)


def test_trained_model_answers_from_the_image(ckpt):
    assert compute_accuracy(ckpt.parent) > 0.95


def test_run_writes_its_outputs_and_suggests_the_next_command(tiny_dataset, capsys):
    run_command("updn", *TINY_FLAGS, "--out", "out")
    metrics = read_json("out/metrics.json")
    for split, question_count in (("test", 65), ("heldout", 20)):
        assert {"all", "yes/no", "number", "other"} <= metrics[split].keys()
        assert metrics[split]["questions"] == question_count
    assert metrics["flags"]["hidden"] == 8
    assert metrics["versions"]["torch"] == torch.__version__
    assert [row["question_id"] for row in read_json("out/results.json")] == list(range(2000, 2065))
    expected_keys = ["epoch", "bce", "seconds", "questions_per_second", "heldout"]
    assert [list(line) for line in read_log("out")] == [expected_keys] * 2
    output = capsys.readouterr().out
    assert "no 6-d GloVe" in output
    assert f"tds.py --ckpt {Path('out/model.pt')}" in output


def test_log_has_the_val_score(raw_directory):
    val_files = [raw_directory / "test_questions.json", raw_directory / "test_annotations.json"]
    for path in val_files:
        path.with_name(path.name.replace("test", "val")).write_bytes(path.read_bytes())
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--out", "out")
    metrics = read_json("out/metrics.json")
    assert read_log("out")[-1]["val"] == metrics["val"]["all"] != metrics["heldout"]["all"]
