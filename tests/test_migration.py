"""What earlier releases wrote still opens. formatN.zip holds data and runs of format N.

Format 1's questions include long and Chinese ones, "B+" and "B-" among the answers, and duplicates.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import REPO, load_weights, read_json, run_command
from torch.testing import assert_close

from common.evaluation.evaluator import load_evaluator
from common.runtime.device import select_device
from common.storage.migration import RELEASES, migrate_state_dict, restore_training_data
from data import Split, answer_list
from eval import annotate

SMALL_FLAGS = ["--data", "tiny", "--hidden", 8, "--embed", 6, "--epochs", 2]
UPDN_DIRECTORY = "runs/updn-tiny-embed=6-epochs=2-hidden=8"


def extract_release(version):
    with zipfile.ZipFile(REPO / f"tests/format{version}.zip") as archive:
        archive.extractall()


def assert_same_weights(directory, uninterrupted_directory):
    actual = load_weights(directory)
    expected = migrate_state_dict(load_weights(uninterrupted_directory))
    del actual["score.bias"], expected["score.bias"]  # Adamax amplifies its rounding-only gradient
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def read_run_files():
    return {path: path.read_bytes() for path in Path("runs").glob("*/[!.]*")}


def load_run_evaluator(directory):
    return load_evaluator(Path(directory), None, select_device("cpu", None), Path("data"))


def read_answers(directory):
    return [row["answer"] for row in read_json(f"{directory}/results.json")]


@pytest.mark.parametrize(
    ("name", "rule", "saw_vqa"), [("updn", "genb", False), ("lxmert", "wordpiece", True)]
)
def test_format1_checkpoint_predicts_its_recorded_answers(name, rule, saw_vqa):
    if name == "lxmert":
        pytest.importorskip("transformers")
    extract_release(1)
    evaluator = load_run_evaluator(f"runs/{name}")
    assert evaluator.predict(evaluator.splits["test"]) == read_answers(f"runs/{name}")
    assert (evaluator.checkpoint.tokenizer_rule, evaluator.checkpoint.saw_vqa) == (rule, saw_vqa)


def test_format1_checkpoint_is_not_scored_on_its_training_questions():
    extract_release(1)
    for method in ("tds", "baselines.prior", "baselines.adjust"):
        run_command(method, "--ckpt", "runs/prior-bs=8-on-updn", "--bs", 16, "--out", method)
        score = read_json(f"{method}/metrics.json")["test"]
        assert 20 < score["trained_on"] == 65 - score["questions"] < 45


def test_format1_finished_run_is_reported_unchanged(capsys):
    extract_release(1)
    files = read_run_files()
    run_command("updn", *SMALL_FLAGS, "--bs", 32, "--lr", 0.02, "--out", "runs/updn")
    run_command("tds", "--ckpt", "runs/updn", "--alpha", 1)
    run_command("tds", "--ckpt", "runs/updn", "--alpha", 1, "--bs", 512)
    output = capsys.readouterr().out
    assert read_run_files() == files
    assert output.count("release 0.1.0") == 3
    assert f"{read_json('runs/updn/metrics.json')['test']['all']:.2f}" in output
    assert "too short a stream" in output


@pytest.mark.parametrize("flags", [[], ["--root", "store"]])
def test_format1_unfinished_run_resumes_with_its_defaults_and_rules(capsys, flags):
    extract_release(1)
    directory = Path("runs/genb-tiny-embed=6-epochs=2-hidden=8")
    if flags:  # --root was part of the name
        Path("data").rename("store")
        directory = directory.rename(f"{directory}-root=store")
    run_command("genb", *SMALL_FLAGS, *flags)
    assert "resuming after epoch 1" in capsys.readouterr().out
    actual = torch.load(directory / "model.pt", weights_only=True)
    expected = torch.load("unbroken/model.pt", weights_only=True)
    assert all(actual[key] == expected[key] for key in ("words", "answers", "tokenising"))
    assert_same_weights(directory, "unbroken")


def test_format1_unfinished_lxmert_run_resumes():
    pytest.importorskip("transformers")
    extract_release(1)
    run_command(
        "updn", "--data", "tiny", "--backbone", "lxmert", "--pretrained", "lxmert", "--epochs", 2
    )
    actual = load_weights("runs/updn-tiny-backbone=lxmert-epochs=2-pretrained=lxmert")
    assert_close(actual, load_weights("runs/lxmert"), atol=1e-3, rtol=0)  # other dropout masks


@pytest.mark.parametrize(
    ("version", "directories"),
    [(1, ["runs/updn", "runs/tds-alpha=1.0-on-updn"]), (3, [UPDN_DIRECTORY, "runs/tent"])],
)
def test_old_runs_can_be_plotted(version, directories):
    pytest.importorskip("matplotlib")
    extract_release(version)
    for figure in ("answers", "curves", "question"):
        run_command("tools.plot", figure, *directories)
        assert Path(f"runs/{figure}.png").stat().st_size > 5000


@pytest.mark.parametrize(
    ("version", "directory"), [(2, UPDN_DIRECTORY), (2, "runs/ban"), (3, UPDN_DIRECTORY)]
)
def test_checkpoint_predicts_its_recorded_answers_and_score(version, directory):
    extract_release(version)
    evaluator = load_run_evaluator(directory)
    assert evaluator.predict(evaluator.splits["test"]) == read_answers(directory)
    expected = read_json(f"{directory}/metrics.json")["test"]["all"]
    assert evaluator.evaluate("test")["all"] == expected


@pytest.mark.parametrize("version", [2, 3])
def test_finished_run_is_reported_with_its_release(capsys, version):
    extract_release(version)
    files = read_run_files()
    run_command("updn", *SMALL_FLAGS)
    run_command("tds", "--ckpt", UPDN_DIRECTORY, "--alpha", 1, "--bs", 16)
    output = capsys.readouterr().out
    assert read_run_files() == files
    assert output.count(f"is from release {RELEASES[version]}") == 2
    assert output.count("nothing was run") == 2
    run_command("tools.compare", *SMALL_FLAGS, "--methods", "updn+adjust", "--seeds", 2)
    output = capsys.readouterr().out
    assert f"| updn+adjust (from release {RELEASES[version]}) |" in output
    assert "| updn+adjust |" in output


def test_flag_added_since_format3_takes_its_default(capsys, get_command_error):
    extract_release(3)
    arguments = ["baselines.tent", "--ckpt", UPDN_DIRECTORY, "--bs", 16, "--out", "runs/tent"]
    run_command(*arguments)
    assert "nothing was run" in capsys.readouterr().out
    assert "--classifier-only False, not True" in get_command_error(*arguments, "--classifier-only")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("method", ["genb", "baselines.rubi"])
def test_unfinished_run_resumes_to_its_releases_weights(capsys, version, method):
    extract_release(version)
    run_command(method, *SMALL_FLAGS)
    output = capsys.readouterr().out
    assert "resuming after epoch 1" in output
    assert f"is from release {RELEASES[version]}" in output
    name = method.removeprefix("baselines.")
    assert_same_weights(UPDN_DIRECTORY.replace("updn", name), f"unbroken/{name}")


def test_resumed_run_keeps_classes_that_now_count_as_one_number():
    annotations = annotate([["2.5"], ["2.50"], ["2,5"], ["Two."], ["2"]])
    ids = np.arange(5)
    train = Split("train", ids, ids.astype(str), ids.astype(str), annotations)
    restored, _ = restore_training_data(train, "genb", 3)
    assert answer_list(annotations, 1) == ["2.5", "2"]
    assert answer_list(restored.annotations, 1) == ["2.5", "2.50", "2,5", "2"]


def test_format2_minicp_is_labeled_as_the_old_split(capsys):
    extract_release(2)
    run_command("updn", *SMALL_FLAGS, "--data", "minicp", "--seed", 1)
    assert "minicp (the old, invented split) test" in capsys.readouterr().out
    run_command("eval", "--ckpt", UPDN_DIRECTORY.replace("tiny", "minicp"))
    assert "minicp (the old, invented split) test" in capsys.readouterr().out
