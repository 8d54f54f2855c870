"""A stored run is reused or resumed only if nothing that could determine it has changed."""

import importlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import (
    REPO,
    TINY_FLAGS,
    are_state_dicts_equal,
    load_weights,
    make_tiny_features,
    read_json,
    run_command,
    write_features,
    write_json,
)

import genb
import updn
from common import train
from common.jobs.run import Run, is_command_line
from common.runtime import fingerprint
from common.runtime.fingerprint import find_edited_files
from common.runtime.run_directory import get_method_name
from tools.plot.runs import load_runs

ARGV = list(map(str, TINY_FLAGS))
USER_METHOD = """
import updn
from common import flags
from common.train import train
from helper import smooth_labels

def setup(job):
    optimizer = job.optimizer(job.target)
    return lambda batch: updn.step(job.target, optimizer, batch.v, batch.q, smooth_labels(batch.a))

def main():
    train(__file__, flags.training("Mine.", epochs=2, hidden=8), setup)
"""
WRAPPER_METHOD = """
import updn

updn.compute_bce_loss = lambda logits, labels: logits.square().mean()
run = updn.run
"""


def edit_file(name, old, new):
    text = Path(name).read_text(encoding="utf-8")
    assert old in text
    Path(name).write_text(text.replace(old, new, 1), encoding="utf-8")


@pytest.fixture
def write_helper(tiny_dataset, monkeypatch):
    """Creates mine.py. The returned function writes its helper.py, and unloads both."""
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine.py").write_text(USER_METHOD)

    def write(body="return 0.9 * a"):
        Path("helper.py").write_text(f"def smooth_labels(a): {body}")
        importlib.invalidate_caches()
        for name in ("mine", "helper", "late"):
            sys.modules.pop(name, None)

    write()
    yield write
    write()


def test_edits_in_a_copy_of_the_repo(tiny_dataset):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "docs", "runs", "data", "build")
    shutil.copytree(REPO, ".", ignore=ignored, dirs_exist_ok=True)

    def run_updn():
        environment = {**os.environ, "PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
        arguments = [sys.executable, "-B", "updn.py", *ARGV, "--out", "out"]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    assert "saved in" in run_updn().stdout
    first_model = Path("out/model.pt").read_bytes()
    recorded_files = read_json("out/run.json")["inputs"]["code"].keys()
    assert {"updn.py", "data.py", "eval.py", "common/datasets/data_loader.py"} <= recorded_files
    assert not {"tds.py", "genb.py", "backbones/san.py"} & recorded_files

    edit_file("updn.py", "_, keys = image", "(_,\n  keys) = image  # a comment")
    edit_file("updn.py", "A GRU encodes", "Other words")
    edit_file("tds.py", "ALPHA = 0.2", "ALPHA = 0.3")
    assert "nothing was run" in run_updn().stdout

    edit_file("common/datasets/data_loader.py", "yield Batch(", "yield 1 / 0, Batch(")
    stderr = run_updn().stderr
    assert "common/datasets/data_loader.py changed, so this runs anew" in stderr
    assert "ZeroDivision" in stderr
    assert Path("out.old1/model.pt").read_bytes() == first_model
    assert not Path("out/model.pt").exists()


def test_python_call_runs_anew_with_a_patched_constant(tiny_dataset, monkeypatch):
    state_dicts = []
    for weight in (5, 0):
        monkeypatch.setattr(genb, "DISTILL_WEIGHT", weight)
        state_dicts.append(load_weights(genb.run([*ARGV, "--out", "out"])))
    assert not are_state_dicts_equal(*state_dicts)
    assert are_state_dicts_equal(load_weights("out.old1"), state_dicts[0])


def test_python_call_reuses_only_with_the_flag(tiny_dataset, capsys):
    run_command("updn", *TINY_FLAGS)
    directory = updn.run([*ARGV, "--reuse"])
    assert capsys.readouterr().out.count("nothing was run") == 1
    assert updn.run(ARGV) == directory
    assert "nothing was run" not in capsys.readouterr().out


def test_command_does_not_reuse_a_python_calls_run(tiny_dataset, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(updn, "update_parameters", lambda *_: None)
        updn.run([*ARGV, "--out", "out"])
    run_command("updn", *TINY_FLAGS, "--out", "out")
    assert not are_state_dicts_equal(load_weights("out"), load_weights("out.old1"))


@pytest.mark.parametrize(
    ("program", "argv", "has_started", "is_interactive", "expected"),
    [
        ("genb.py", None, False, False, True),
        ("bin/vqa-genb", None, False, False, True),
        ("sweep.py", None, False, False, False),
        ("genb.py", [], False, False, False),
        ("genb.py", None, True, False, False),
        ("genb.py", None, False, True, False),
    ],
)
def test_only_a_scripts_own_process_is_its_command_line(
    monkeypatch, program, argv, has_started, is_interactive, expected
):
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setattr(Run, "has_started", has_started)
    if is_interactive:
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert is_command_line(genb.__file__, genb.run_training, argv) == expected


def test_vqa_plain_invalidates_a_finished_run(tiny_dataset, monkeypatch, capsys):
    run_command("updn", *TINY_FLAGS)
    monkeypatch.setenv("VQA_PLAIN", "1")
    run_command("updn", *TINY_FLAGS)
    assert "VQA_PLAIN changed, so this runs anew" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "name"),
    [("mine.py", "mine"), ("copy/genb.py", "copy.genb"), ("genb.py", "project.genb")],
)
def test_copied_script_gets_its_own_directory(tiny_dataset, monkeypatch, path, name):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path(path).parent.mkdir(exist_ok=True)
    shutil.copy(genb.__file__, path)
    original_directory = genb.run(ARGV)
    copy_directory = runpy.run_path(path)["run"](ARGV)
    assert copy_directory.name == original_directory.name.replace("genb", name)
    assert read_json(copy_directory / "metrics.json")["lineage"] == name
    assert not list(Path("runs").glob("*.old1"))


def test_wrapper_script_does_not_replace_the_wrapped_methods_run(tiny_dataset):
    Path("wrapper.py").write_text(WRAPPER_METHOD)
    run_command("tools.compare", *TINY_FLAGS, "--methods", "wrapper.py", "updn", "--seeds", 1)
    original_directory, wrapper_directory = sorted(Path("runs").iterdir())
    assert wrapper_directory.name == original_directory.name.replace("updn", "wrapper")
    assert not are_state_dicts_equal(
        load_weights(original_directory), load_weights(wrapper_directory)
    )


def test_scripts_that_pass_the_same_name_get_different_directories(write_helper):
    Path("other.py").write_text(USER_METHOD.replace("__file__", '"mine"') + "main()")
    environment = {**os.environ, "PYTHONPATH": str(REPO), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "other.py", "--data", "tiny"], env=environment, check=True)
    assert [path.name for path in Path("runs").iterdir()] == ["other-tiny"]


@pytest.mark.parametrize(
    ("path", "name"),
    [("baselines/adjust.py", "adjust"), ("adjust.py", f"{REPO.name}.adjust"), ("own.py", "own")],
)
def test_only_a_built_in_method_has_its_name(path, name):
    assert get_method_name(str(REPO / path)) == name


def test_modules_of_an_installed_wheel_are_fingerprinted(monkeypatch):
    prefixes = (*fingerprint._get_library_prefixes(), f"{REPO}{os.sep}")
    monkeypatch.setattr(fingerprint, "_get_library_prefixes", lambda: prefixes)
    paths = fingerprint.compute_code_fingerprint().keys()
    assert {"genb.py", "common/train.py"} <= paths
    assert "tests/conftest.py" not in paths


def test_unfinished_run_is_archived_and_not_resumed_after_an_edit(
    write_helper, monkeypatch, capsys
):
    batches = train.TrainingJob.batches

    def exit_in_second_epoch(job, epoch):
        return batches(job, epoch) if epoch == 1 else sys.exit()

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(train.TrainingJob, "batches", exit_in_second_epoch)
        run_command("mine", "--data", "tiny")
    write_helper("return 0.8 * a")
    run_command("mine", "--data", "tiny")
    captured = capsys.readouterr()
    assert "resuming" not in captured.out
    assert "helper.py changed" in captured.err
    assert Path("runs/mine-tiny.old1/resume.pt").exists()
    assert Path("runs/mine-tiny/model.pt").exists()


def test_fingerprint_is_of_the_loaded_code_not_of_a_later_edit(write_helper):
    run_command("mine", "--data", "tiny")
    edit_file("helper.py", "0.9", "0.8")
    run_command("mine", "--data", "tiny", "--seed", 1)
    recorded = read_json("runs/mine-tiny-seed=1/run.json")["inputs"]["code"]
    assert [Path(path).name for path in find_edited_files(recorded)] == ["helper.py"]


def test_edit_to_a_dynamically_imported_module_invalidates_the_run(write_helper, capsys):
    for factor in (1, 0):
        Path("late.py").write_text(f"FACTOR = {factor}")
        write_helper("return __import__('la' + 'te').FACTOR * a")
        run_command("mine", "--data", "tiny")
    assert "late.py changed" in capsys.readouterr().err


def test_library_on_pythonpath_is_not_fingerprinted():
    Path("site/library-1.dist-info").mkdir(parents=True)
    Path("site/library.py").write_text("")
    Path("own.py").write_text("import library")
    code = "import own, common.runtime.fingerprint as f; print(*f.compute_code_fingerprint())"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(REPO), "site"])}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "own.py" in output
    assert "library.py" not in output


def test_changed_data_invalidates_runs_and_labels_plots(raw_directory, capsys, get_command_error):
    pytest.importorskip("matplotlib")
    for features in (make_tiny_features(), 2 * make_tiny_features()):
        write_features(raw_directory / "features.h5", features)
        run_command("data", "tiny", "--from", raw_directory)
        if Path("source").exists():
            for figure in ("answers", "tradeoff", "question"):
                assert "the data changed since" in get_command_error("tools.plot", figure, "source")
        run_command("updn", *TINY_FLAGS, "--out", "source")
        run_command("tds", "--ckpt", "source", "--bs", 32, "--out", "adapted")
    stderr = capsys.readouterr().err
    assert "the data changed" in stderr
    assert "the data, the checkpoint changed" in stderr
    assert len(list(Path().glob("*.old1/metrics.json"))) == 2
    run_command("tools.plot", "curves", "source", "source.old1", "--out", "out.svg")
    assert "updn (before the data changed)" in Path("out.svg").read_text()


def test_plot_labels_a_changed_checkpoint_although_the_data_is_stale(raw_directory):
    run_command("data", "tiny", "--from", raw_directory)
    for name, seed in (("first", 0), ("second", 1)):
        run_command("updn", *TINY_FLAGS, "--seed", seed, "--out", name)
    run_command("tds", "--ckpt", "first", "--bs", 64, "--out", "out")
    shutil.copy("second/model.pt", "first")
    write_features(raw_directory / "features.h5", make_tiny_features() * 2)
    (run,) = load_runs([Path("out")], Path("data"))
    assert run.label == "updn+tds (before the checkpoint changed)"


@pytest.mark.parametrize("change", [None, "model", "precision"])
def test_source_scores_are_reused_only_if_scoring_would_repeat_them(ckpt, change):
    run_command("updn", *TINY_FLAGS, "--out", "source")
    flags = ["--precision", "bfloat16"] if change == "precision" else []
    if change == "model":
        shutil.copy(ckpt, "source")
    shutil.copy("source/model.pt", "alone.pt")
    metrics = read_json("source/metrics.json")
    metrics["test"]["marker"] = True
    write_json("source/metrics.json", metrics)
    for source, directory in (("source", "first"), ("alone.pt", "second")):
        run_command("tds", "--ckpt", source, "--bs", 16, "--lr", 1, *flags, "--out", directory)
    first = read_json("first/metrics.json")
    second = read_json("second/metrics.json")
    assert first["before"].pop("marker", False) == (change is None)
    assert all(first[key] == second[key] for key in ("before", "heldout_before", "changed"))
