"""Run directories: resuming is exact, nothing is overwritten, and bad input gets one line."""

import io
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import (
    REPO,
    TINY_FLAGS,
    are_state_dicts_equal,
    load_weights,
    make_tiny_features,
    read_json,
    read_log,
    run_command,
    write_features,
    write_json,
)

from common import train
from common.errors import command
from common.jobs import run as run_module
from common.runtime.defaults import get_small_training_defaults
from common.storage.files import lock_directory
from common.storage.format import FORMAT_VERSION
from common.utils.shell import format_command


def read_losses(directory):
    lines = read_log(directory)
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).iterdir()}


def assert_same_training(first_directory, second_directory):
    assert are_state_dicts_equal(load_weights(first_directory), load_weights(second_directory))
    assert read_losses(first_directory) == read_losses(second_directory)


def test_killed_run_resumes_to_identical_weights(tiny_dataset):
    flags = [*TINY_FLAGS, "--epochs", 12, "--device", "cpu"]
    arguments = [sys.executable, REPO / "genb.py", *map(str, flags), "--out", "killed"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None and not Path("killed/log.jsonl").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode
    assert not Path("killed/model.pt").exists()
    assert "resuming after" in subprocess.check_output(arguments, env=environment, text=True)
    run_command("genb", *flags, "--out", "uninterrupted")
    assert_same_training("killed", "uninterrupted")


@pytest.mark.parametrize("write_count", range(12))
def test_run_interrupted_in_any_write_resumes_to_identical_weights(
    tiny_dataset, monkeypatch, write_count
):
    run_command("baselines.lmh", *TINY_FLAGS, "--out", "uninterrupted")
    remaining_writes = iter(range(write_count))

    def interrupt_fsync(_):
        if next(remaining_writes, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(SystemExit) as exit_info:
        patched.setattr(os, "fsync", interrupt_fsync)
        run_command("baselines.lmh", *TINY_FLAGS, "--out", "out")
    assert exit_info.value.code == 130
    run_command("baselines.lmh", *TINY_FLAGS, "--out", "out")
    assert_same_training("out", "uninterrupted")
    assert not list(Path("out").glob("*.partial"))
    assert not Path("out/resume.pt").exists()
    assert not Path("out.old1").exists()


def test_finished_run_is_reported_without_training_or_writing(tiny_dataset, monkeypatch, capsys):
    run_command("updn", *TINY_FLAGS, "--out", "out")
    first_output = capsys.readouterr().out
    files = read_files("out")
    monkeypatch.setattr(train, "TrainingJob", None)
    monkeypatch.setattr(run_module, "lock_directory", None)  # which a read-only disk would refuse
    run_command("updn", *TINY_FLAGS, "--out", "out")
    *table, status, _ = capsys.readouterr().out.splitlines()
    assert "\n".join(table) in first_output
    assert "tiny test" in table[1]
    assert status.startswith("nothing was run")
    assert "nothing was run" not in first_output
    assert read_files("out") == files


def test_out_with_another_commands_run_is_rejected(raw_directory, get_command_error):
    run_command("data", "tiny", "--from", raw_directory)
    run_command("data", "other", "--from", raw_directory, "--scale", 2)
    run_command("updn", *TINY_FLAGS, "--out", "out")
    files = read_files("out")
    for flag, recorded, value in [
        ("--seed", 0, 1),
        ("--backbone", "updn", "san"),
        ("--data", "tiny", "other"),
    ]:
        error = get_command_error("updn", *TINY_FLAGS, flag, value, "--out", "out")
        assert f"{flag} {recorded}, not {value}" in error
    assert "--bs 32, not 16" in get_command_error("updn", "--data", "tiny", "--out", "out")
    assert "method updn" in get_command_error("genb", *TINY_FLAGS, "--out", "out")
    assert "the model to adapt" in get_command_error("tds", "--ckpt", "out", "--out", "out")
    assert read_files("out") == files
    assert not Path("out.old1").exists()


def test_out_with_a_run_on_another_checkpoint_is_rejected(ckpt, get_command_error):
    run_command("updn", *TINY_FLAGS, "--out", "other")
    run_command("tds", "--ckpt", ckpt, "--bs", 64, "--out", "out")
    error = get_command_error("tds", "--ckpt", "other", "--bs", 64, "--out", "out")
    assert f"--ckpt {ckpt}, not other" in error


def test_unknown_or_locked_directory_is_rejected(tiny_dataset, get_command_error):
    Path("out").mkdir()
    write_json("out/metrics.json", {})
    assert "already holds metrics.json" in get_command_error("updn", *TINY_FLAGS, "--out", "out")
    with lock_directory(Path("busy"), wait=False):
        assert "another run" in get_command_error("updn", *TINY_FLAGS, "--out", "busy")


def test_different_commands_get_different_directories(ckpt):
    run_command("updn", *TINY_FLAGS, "--out", "runs/first")
    run_command("updn", *TINY_FLAGS, "--seed", 1, "--out", "runs/first-seed=1")
    run_command("tds", "--ckpt", "runs/first/model.pt", "--seed", 1)
    run_command("tds", "--ckpt", "runs/first-seed=1/model.pt")
    run_command("tds", "--ckpt", "runs/first", "--bs", 8, "--without", "positive", "negative")
    run_command("tds", "--ckpt", "runs/first")
    run_command("tds", "--ckpt", "runs/first", "--bs", 512)
    run_command("updn", *TINY_FLAGS, "--device", "cpu", "--root", f"{ckpt.parents[1]}/data/../data")
    assert sorted(path.name for path in Path("runs").iterdir())[2:] == [
        "tds-bs=512-on-first",
        "tds-bs=8-without=positive+negative-on-first",
        "tds-on-first",
        "tds-on-first-seed=1",
        "tds-seed=1-on-first",
        "updn-tiny-bs=32-embed=6-epochs=2-hidden=8-lr=0.02",
    ]


def test_non_finite_loss_is_named(ckpt, get_command_error):
    flags = [*TINY_FLAGS, "--lr", 1e30]
    assert "the term bce is nan at step" in get_command_error("updn", *flags, "--out", "a")
    assert re.search("term (bias|target)", get_command_error("genb", *flags, "--out", "b"))
    flags = ["--ckpt", ckpt, "--lr", 1e30, "--bs", 4, "--alpha", 1]
    assert "nan" in get_command_error("tds", *flags, "--out", "c")
    assert not list(Path().glob("*/model.pt"))


def test_checkpoint_works_without_its_training_data(
    ckpt, raw_directory, get_command_error, monkeypatch
):
    content = torch.load(ckpt, weights_only=True)
    assert (content["format"], content["data"], content["tokenising"]) == (4, "tiny", "any script")
    assert content["architecture"] == {"backbone": "updn", "width": 6, "hidden": 32, "embed": 6}
    monkeypatch.delenv("VQA_DATA")
    path = raw_directory / "train_questions.json"
    path.write_text(path.read_text().replace("the", "quite other words"))
    run_command("data", "other", "--from", raw_directory)
    run_command("tds", "--ckpt", ckpt, "--data", "other", "--out", "out")
    expected = read_json(ckpt.parent / "metrics.json")["test"]["all"]
    assert read_json("out/metrics.json")["before"]["all"] == expected
    write_features(raw_directory / "features.h5", make_tiny_features()[..., :5])
    run_command("data", "narrow", "--from", raw_directory)
    assert re.search(
        "6, but narrow has 5", get_command_error("eval", "--ckpt", ckpt, "--data", "narrow")
    )


class CodePayload:
    def __reduce__(self):
        return os.mkdir, ("created",)


def test_invalid_checkpoints_are_rejected(ckpt, get_command_error):
    Path("runs/one").mkdir(parents=True)
    Path("runs/one/model.pt").write_bytes(ckpt.read_bytes()[:5000])
    assert "choose one of runs/one/model.pt" in get_command_error("tds", "--ckpt", "missing.pt")
    assert "truncated" in get_command_error("eval", "--ckpt", "runs/one/model.pt")
    content = torch.load(ckpt, weights_only=True)
    infinite_weights = {name: weight / 0 for name, weight in content["weights"].items()}
    cases = {
        "code": CodePayload(),
        "tools.import_checkpoint": content["weights"],
        "later release": content | {"format": FORMAT_VERSION + 1},
        "not finite": content | {"weights": infinite_weights},
        "another network": content | {"answers": ["one"]},
    }
    for message, value in cases.items():
        torch.save(value, "invalid.pt")
        assert message in get_command_error("tds", "--ckpt", "invalid.pt")
    assert not Path("created").exists()


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--bs", 0),
        ("--lr", "nan"),
        ("--hidden", 10**6),
        ("--holdout", 200),
        ("--device", "cuda:99"),
        ("--device", "gpu"),
        ("--data", "../up"),
    ],
)
def test_invalid_flag_value_is_rejected(tiny_dataset, get_command_error, flag, value):
    assert flag in get_command_error("genb", *TINY_FLAGS, flag, value)


def test_zero_holdout_gives_no_heldout_score(tiny_dataset, get_command_error):
    run_command("updn", *TINY_FLAGS, "--holdout", 0, "--out", "out")
    assert read_json("out/metrics.json")["heldout"] is None
    assert "every question" in get_command_error("tds", "--ckpt", "out", "--split", "heldout")
    run_command("tds", "--ckpt", "out", "--out", "adapted")
    assert read_json("adapted/metrics.json")["heldout_after"] is None


def read_help(module, capsys):
    with pytest.raises(SystemExit):
        run_command(module, "--help")
    return " ".join(capsys.readouterr().out.split())


def test_help_shows_the_papers_defaults(capsys):
    text = read_help("genb", capsys)
    assert all(f"(default: {value})" in text for value in (25, 512, 0.001, 1024, 300, "released"))
    assert "None" not in text


def test_help_lists_lr_only_for_methods_that_learn(capsys):
    assert "--lr" not in read_help("baselines.lame", capsys)
    assert "--lr" in read_help("baselines.tent", capsys)


def test_explicit_flags_override_small_data_defaults(tiny_dataset, capsys):
    small = {"hidden": 128}
    assert get_small_training_defaults(37_029, 0) == small | {"bs": 256, "lr": 4e-3, "embed": 64}
    assert get_small_training_defaults(3_735, 300) == small | {"bs": 64, "lr": 2e-3, "embed": 300}
    run_command("updn", "--data", "tiny", "--epochs", 1, "--lr", 1e-3)
    flags = read_json("runs/updn-tiny-epochs=1-lr=0.001/metrics.json")["flags"]
    assert [flags[name] for name in ("bs", "lr", "hidden", "length")] == [16, 1e-3, 128, 14]
    assert "--length 14 --bs 16 --hidden 128 --embed 64\n" in capsys.readouterr().out


def test_ascii_terminal_gets_escaped_characters(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    command(lambda: print("1 ± 2", flush=True))()
    assert stream.buffer.getvalue().strip() == rb"1 \xb1 2"


@pytest.mark.parametrize(
    "message", ["CUDA out of memory", "can't allocate memory", "not enough memory: you tried"]
)
def test_allocation_failure_gets_one_line(message):
    def allocate():
        raise RuntimeError(message)

    with pytest.raises(SystemExit, match="error: out of memory"):
        command(allocate)()


def test_suggested_command_is_quoted_for_the_platform(monkeypatch):
    arguments = ("tds", "--ckpt", r"runs\a=1", "my run")
    monkeypatch.setattr(sys, "platform", "win32")
    assert format_command(*arguments, root=Path("data")).endswith(r' runs\a=1 "my run"')
    monkeypatch.setattr(sys, "platform", "linux")
    assert format_command(*arguments, root=Path("data")).endswith(r" 'runs\a=1' 'my run'")


def test_heldout_questions_stay_the_same_after_the_data_is_edited(raw_directory):
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--out", "source")
    for path in raw_directory.glob("train_*.json"):
        write_json(path, read_json(path)[1:])
    run_command("data", "tiny", "--from", raw_directory)
    run_command("tds", "--ckpt", "source", "--split", "heldout", "--out", "out")
    answered_ids = [str(row["question_id"]) for row in read_json("out/results.json")]
    assert answered_ids == torch.load("source/model.pt", weights_only=True)["heldout"]


def test_run_that_saved_nothing_does_not_claim_its_directory(tiny_dataset, get_command_error):
    get_command_error("updn", *TINY_FLAGS, "--lr", 1e30, "--out", "out")
    run_command("updn", *TINY_FLAGS, "--clip", 0, "--out", "out")
    first, second = read_log("out")
    assert second["bce"] < first["bce"]


@pytest.mark.parametrize(
    "arguments",
    [
        "updn --pretrained runs/old",
        "genb --backbone lxmert --embed 8",
        "updn --backbone vilbert --hidden 8",
        "baselines.lmh --backbone lxmert --hidden 8",
        "genb --no-gan --no-distill --recipe paper",
        "genb --no-gan --disc-lr 0.1",
        "genb --no-distill --distill-weight 5",
        "baselines.genb_variants --bias-model question --recipe paper",
        "tds --without entropy-filter --alpha 0.5",
        "tds --without positive negative --debias-weight 2",
        "baselines.prior --lr 0.1",
        "eval --ckpt a --fields answer=b",
        "eval --results a --annotations b --split val",
        "eval --results a --annotations b --precision float32",
        "eval --results a --annotations b --root c",
        "data mine --from a --mirror b",
        "tools.plot curves a --id 1",
        "tools.bench --root a",
        "tools.bench --parts launches --rounds 2",
    ],
)
def test_flag_without_effect_is_rejected(get_command_error, arguments):
    flag = arguments.split()[-2]
    assert f"{flag} does nothing" in get_command_error(*arguments.split())


def test_dry_run_checks_flags_and_writes_nothing(ckpt, get_command_error):
    run_command("genb", *TINY_FLAGS, "--dry-run")
    run_command("tds", "--ckpt", ckpt, "--dry-run")
    assert "does not exist" in get_command_error("tds", "--ckpt", "missing", "--dry-run")
    assert not Path("runs").exists()


def test_mps_device_is_rejected(tiny_dataset, get_command_error):
    assert "Apple's GPUs are not supported" in get_command_error("updn", "--device", "mps")


def test_heldout_score_below_the_blind_prior_is_reported(ckpt, capsys):
    run_command("updn", *TINY_FLAGS, "--lr", 0)
    assert "is under the blind prior's" in capsys.readouterr().out
    assert read_json(ckpt.parent / "metrics.json")["remarks"] == []
