"""tools.bench, at tiny sizes."""

import time
from argparse import Namespace

import numpy as np
import pytest
import torch
from conftest import disable_dropout, run_command

import updn
from tools.bench import commands, steps
from tools.bench.launches import count_launches
from tools.bench.steps import Case, Settings, Sizes, StepBenchmark, Variant

TINY_SIZES = Sizes(3, 8, 6, 50, 20)


@pytest.fixture
def few_inputs(monkeypatch):
    monkeypatch.setattr(steps, "QUESTION_COUNT", 2048)
    monkeypatch.setattr(steps, "IMAGE_COUNT", 32)


@pytest.mark.parametrize("method", ["GenB", "TDS", "UpDn", "evaluation"])
def test_variants_compute_the_same_logits(tmp_path, monkeypatch, few_inputs, method):
    """One round of each, from the files on, with the same noise and no dropout."""
    monkeypatch.setattr(steps, "TDS_LEARNING_RATE", 0.1)
    monkeypatch.setattr(np.random, "normal", lambda mean, std, size: torch.randn(size).numpy())
    forward = updn.UpDn.forward
    logits = {}

    def record_logits(network, v, q):
        logits[variant].append(forward(disable_dropout(network), v, q))
        return logits[variant][-1]

    monkeypatch.setattr(updn.UpDn, "forward", record_logits)
    steps.write_inputs(tmp_path, TINY_SIZES)
    case = Case(method, hidden=16, batch_size=512, step_count=2)
    for variant in (Variant.BASELINE, Variant.PRELOADED_BASELINE, Variant.OPTIMIZED):
        logits[variant] = []
        benchmark = StepBenchmark(Settings(tmp_path, TINY_SIZES, case, variant, "cpu", "float32"))
        assert benchmark.measure_round().seconds_per_step > 0
        assert len(logits[variant]) >= 2
        torch.testing.assert_close(logits[variant], logits[Variant.BASELINE], rtol=0.01, atol=0.02)


@pytest.mark.parametrize(("method", "limit"), [("GenB", 650), ("TDS", 400), ("UpDn", 200)])
def test_kernel_launch_count_is_bounded(method, limit):
    assert limit / 2 < count_launches(method) <= limit


@pytest.mark.parametrize(
    ("device", "expected_cells"),
    [
        ("cpu", ["80.0", "20.0", "4.00"]),
        ("cuda:0", ["80.0", "40.0", "20.0", "10.0", "8.00", "1.0, 1.0, 1.0, 1.0"]),
    ],
)
def test_step_table_has_a_column_for_each_variant(monkeypatch, device, expected_cells):
    seconds = dict(zip(Variant, [0.08, 0.04, 0.02, 0.01]))

    def measure_variants(variants, round_count):
        return [steps.Measurement(seconds[settings.variant], 2**30) for settings in variants]

    monkeypatch.setattr(steps, "write_inputs", lambda directory, sizes: None)
    monkeypatch.setattr(steps, "measure_variants", measure_variants)
    args = Namespace(device=device, precision="float32", rounds=1)
    header, *rows = steps.measure_steps("small", args)
    assert rows[0] == ["GenB", "256", *expected_cells]
    assert {len(row) for row in rows} == {len(header)}


@pytest.mark.parametrize(("part", "row_count"), [("commands", 5), ("tds", 1)])
def test_command_parts_run_every_command(monkeypatch, capsys, part, row_count):
    def time_in_this_process(function, *arguments):
        start_time = time.time()
        result = commands.call_silently(function, list(map(str, arguments)))
        return commands.Timing(start_time, time.time(), result)

    monkeypatch.setattr(commands, "time_in_new_process", time_in_this_process)
    run_command("tools.bench", "--parts", part, "--questions", 40, "--width", 1, "--hidden", 8)
    rows = [line for line in capsys.readouterr().out.splitlines() if ".py" in line]
    assert len(rows) == row_count
    assert all(float(row.split("|")[-2]) >= 0 for row in rows)
