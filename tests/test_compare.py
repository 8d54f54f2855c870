"""tools.compare runs methods over several seeds and tabulates their scores."""

import csv
import multiprocessing
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from conftest import REPO, TINY_FLAGS, read_json, run_command, write_json

from common.datasets.dataset import load_dataset
from common.errors import InputError
from common.evaluation import comparison_table
from common.evaluation.comparison import extract_values, predict_blind_baselines
from common.evaluation.comparison_table import Measurement, Row, Table
from common.evaluation.run_scores import compare_runs
from common.runtime.script_process import run_script
from data import Split
from eval import annotate
from tools.compare import Stage, parse_method

TDS_METHOD = "updn+tds --bs 8 --alpha 1 --lr 0.3"
COMPARISON_FLAGS = [*TINY_FLAGS, "--seeds", 2, "--methods", "updn", TDS_METHOD, "updn+adjust"]
PATCHING_SCRIPT = """
import updn
original_forward = updn.UpDn.forward
updn.UpDn.forward = lambda network, v, q: -original_forward(network, v, q)

def run(argv=None):
    from common import flags, train
    return train.train(__file__, flags.training("Negated logits."), updn.run_training, argv)
"""
REPORTING_SCRIPT = """
import os, pathlib, sys

def run(argv):
    print("to stderr", file=sys.stderr)
    return pathlib.Path(os.getcwd(), os.environ.get("VQA_TEST", "unset"), *argv)
"""


def read_csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_modification_times():
    return {path.parent.name: path.stat().st_mtime_ns for path in Path().glob("runs/*/model.pt")}


@pytest.fixture(scope="module")
def comparison_directory(shared_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    with chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("VQA_DATA", str(shared_directory / "data"))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        run_command("tools.compare", *COMPARISON_FLAGS, "--out", "table.csv")
    return directory


@pytest.fixture
def csv_rows(comparison_directory, tiny_dataset):
    """Copy the runs of COMPARISON_FLAGS to the working directory; return their table's rows."""
    shutil.copytree(comparison_directory, ".", dirs_exist_ok=True)
    return read_csv_rows("table.csv")


def get_run_directories(csv_rows, method):
    return [Path(row["run_directory"]) for row in csv_rows if row["method"] == method]


def test_finished_runs_are_reused_and_summarized(csv_rows, capsys):
    modification_times = get_modification_times()
    run_command("tools.compare", *COMPARISON_FLAGS, "--out", "table.csv")
    output = capsys.readouterr()
    assert len(modification_times) == 6
    assert get_modification_times() == modification_times
    assert output.err.count("nothing was run") == 10
    assert read_csv_rows("table.csv") == csv_rows
    directories = get_run_directories(csv_rows, "updn")
    scores = [read_json(path / "metrics.json")["test"]["all"] for path in directories]
    assert f"| updn | {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f} | - |" in output.out
    assert output.out.count("| blind: ") == 3
    assert r"| ceiling | shuffled\_images | image\_gain |" in output.out
    assert "95% interval over seeds and test images" in output.out


def test_command_line_run_reuses_a_run_of_the_comparison(csv_rows):
    modification_times = get_modification_times()
    subprocess.run([sys.executable, REPO / "updn.py", *map(str, TINY_FLAGS)], check=True)
    assert get_modification_times() == modification_times


def test_image_gain_equals_all_minus_shuffled_in_every_row(csv_rows):
    frozen_rows = [row for row in csv_rows if row["image_gain"]]
    methods = {row["method"] for row in frozen_rows}
    assert methods == {"updn", f"{TDS_METHOD}, frozen afterwards", "updn+adjust"}
    for row in frozen_rows:
        expected = float(row["all"]) - float(row["shuffled_images"])
        assert float(row["image_gain"]) == pytest.approx(expected)


def test_differences_match_the_recorded_scores(csv_rows, shared_directory):
    directories = [get_run_directories(csv_rows, method) for method in (TDS_METHOD, "updn")]
    differences = compare_runs(*directories, "tiny", shared_directory / "data")
    assert differences.keys() == {"all", "yes/no", "number", "other"}
    for name, difference in differences.items():
        scores = [[read_json(p / "metrics.json")["test"][name] for p in ps] for ps in directories]
        assert difference.mean == pytest.approx(np.mean(scores[0]) - np.mean(scores[1]))
    row = next(row for row in csv_rows if row["method"] == TDS_METHOD)
    cells = [float(row[name]) for name in comparison_table.CSV_DIFFERENCE_COLUMNS]
    assert cells == pytest.approx(list(differences["all"]))
    assert differences["all"].low < differences["all"].high


def test_runs_on_other_data_are_rejected(csv_rows, raw_directory):
    questions = read_json(raw_directory / "test_questions.json")
    write_json(
        raw_directory / "test_questions.json", [row | {"question": "Why?"} for row in questions]
    )
    run_command("data", "tiny", "--from", raw_directory, "--root", "edited")
    directories = get_run_directories(csv_rows, "updn")
    with pytest.raises(InputError, match="current test split"):
        compare_runs(directories, directories, "tiny", Path("edited"))


def test_rule_rescores_every_column_that_is_shown(csv_rows):
    flags = [*TINY_FLAGS, "--seeds", 1, "--methods", "updn", TDS_METHOD]
    run_command("tools.compare", *flags, "--rule", "any", "--out", "any.csv")
    rows = read_csv_rows("any.csv")
    score_columns = ["all", "yes/no", "number", "other"]
    assert rows[0].keys() - {*comparison_table.RESERVED_COLUMNS} == {*score_columns, "seconds"}
    assert len(rows) == 5
    for row in rows:  # both answers of each question type have an annotator
        official = next(other for other in csv_rows if other["method"] == row["method"])
        assert float(official["all"]) < float(row["all"])
    assert {row[column] for row in rows[2:] for column in score_columns} == {"100.0"}


@pytest.mark.parametrize("format_version", [3, 4])
def test_difference_excludes_trained_on_questions(raw_directory, format_version):
    questions = read_json(raw_directory / "test_questions.json")
    for question, repeated in zip(
        questions[:30], read_json(raw_directory / "train_questions.json")
    ):
        question |= {"question": repeated["question"], "image_id": repeated["image_id"]}
    write_json(raw_directory / "test_questions.json", questions)
    annotations = read_json(raw_directory / "test_annotations.json")
    for annotation, question in zip(annotations, questions):
        annotation["image_id"] = question["image_id"]
    write_json(raw_directory / "test_annotations.json", annotations)
    run_command("data", "tiny", "--from", raw_directory)
    scores = []
    for name, learning_rate in (("trained", 0.02), ("untrained", 0)):
        run_command("updn", *TINY_FLAGS, "--lr", learning_rate, "--out", name)
        metrics = read_json(f"{name}/metrics.json")
        assert metrics["test"]["trained_on"] > 20
        scores.append(metrics["test"]["all"])
        if format_version == 3:
            write_json(f"{name}/metrics.json", metrics | {"format": 3})
            rows = read_json(f"{name}/results.json")
            keys = ("question_id", "answer")
            write_json(f"{name}/results.json", [{key: row[key] for key in keys} for row in rows])
    differences = compare_runs([Path("trained")], [Path("untrained")], "tiny", Path("data"))
    assert differences["all"].mean == pytest.approx(scores[0] - scores[1])
    assert scores[0] != scores[1]


def test_editing_a_copied_script_retrains_only_the_copy(tiny_dataset, capsys):
    Path("my methods").mkdir()
    copy_path = Path(shutil.copy(REPO / "genb.py", "my methods/mine.py"))
    methods = ["genb", "'my methods/mine.py'", "'my methods/mine.py'+tds --bs 32+prior"]
    arguments = [*TINY_FLAGS, "--seeds", 1, "--methods", *methods]
    run_command("tools.compare", *arguments)
    assert "+0.0 (+0.0 to +0.0)" in capsys.readouterr().out
    modification_times = get_modification_times()
    assert len(modification_times) == 3
    copy_path.write_bytes(copy_path.read_bytes().replace(b"NOISE_DIM = 128", b"NOISE_DIM = 8"))
    run_command("tools.compare", *arguments)
    assert "test images only: with one seed" in capsys.readouterr().out
    unchanged = dict(get_modification_times().items() & modification_times.items())
    assert [name.split("-")[0] for name in unchanged] == ["genb"]


def test_scripts_that_would_share_run_directories_are_rejected(get_command_error):
    paths = [Path("a/methods/mine.py"), Path("b/methods/mine.py")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    assert "rename one" in get_command_error("tools.compare", "--methods", *paths)


def test_patches_do_not_leak_between_scripts(csv_rows):
    Path("negated.py").write_text(PATCHING_SCRIPT)
    shutil.rmtree("runs")
    flags = [*TINY_FLAGS, "--seeds", 1, "--methods", "negated.py", "updn"]
    run_command("tools.compare", *flags, "--out", "patched.csv")
    negated_row, updn_row, *_ = read_csv_rows("patched.csv")
    assert updn_row["all"] == csv_rows[0]["all"] != negated_row["all"]


@pytest.mark.parametrize("start_methods", [["forkserver", "spawn"], ["spawn"]])
def test_child_inherits_directory_environment_and_stderr(monkeypatch, capsys, start_methods):
    if start_methods[0] not in multiprocessing.get_all_start_methods():
        pytest.skip("needs a fork server")
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: start_methods)
    path = Path("reporting.py").resolve()
    path.write_text(REPORTING_SCRIPT)
    monkeypatch.setenv("VQA_TEST", "first")
    assert run_script(path, ["x"]).run_directory == Path.cwd() / "first" / "x"
    monkeypatch.delenv("VQA_TEST")
    monkeypatch.chdir("..")
    assert run_script(path, []).run_directory == Path.cwd() / "unset"
    assert capsys.readouterr().err == "to stderr\n" * 2


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", "must define run(argv)"),
        ("def run(argv): pass", "must return"),
        ("def run(argv): open('missing.txt')", "missing.txt"),
        ("import os; os._exit(9)", "exited with code 9"),
    ],
)
def test_child_failure_is_one_line(tiny_dataset, get_command_error, source, expected):
    Path("mine.py").write_text(source)
    assert expected in get_command_error("tools.compare", "--data", "tiny", "--methods", "mine.py")


def test_bug_in_a_script_shows_its_traceback(capsys):
    Path("mine.py").write_text("def run(argv): 1 / 0")
    with pytest.raises(InputError, match="did not finish"):
        run_script(Path("mine.py"), [])
    assert re.search('mine.py", line 1.*ZeroDivisionError', capsys.readouterr().err, re.S)


@pytest.mark.parametrize(
    "method",
    [
        "tds",
        "updn+genb",
        "updn+tds+tent",
        "updn+",
        "+tds",
        "updn '",
        "updn --out x",
        "hooks",
        "x.py",
    ],
)
def test_invalid_method_is_rejected(tiny_dataset, get_command_error, method):
    assert "method" in get_command_error("tools.compare", "--data", "tiny", "--methods", method)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("genb+tds --alpa 1", "--alpa"),
        ("genb --device cuda9", "--device cuda9"),
        ("genb --holdout 500", "--holdout 500"),
    ],
)
def test_flags_are_validated_before_training(tiny_dataset, get_command_error, method, expected):
    assert expected in get_command_error("tools.compare", *TINY_FLAGS, "--methods", "updn", method)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "name", ["table.txt", "notes.md", "notes.csv", "notes.md/table.md", "a.tex"]
)
def test_invalid_output_path_is_rejected_before_training(tiny_dataset, get_command_error, name):
    for path in ("notes.md", "notes.csv"):
        Path(path).write_text("method,seed,all\n")
    Path("a.tex").mkdir()
    assert "--out" in get_command_error("tools.compare", *TINY_FLAGS, "--out", name)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("genb --lr 1e+0+tds", [("genb", ["--lr", "1e+0"]), ("tds", [])]),
        (r"C:\new\mine.py+2step.py", [(r"C:\new\mine.py", []), ("2step.py", [])]),
        ("'c++/a #1.py' --x + tds", [("c++/a #1.py", ["--x"]), ("tds", [])]),
        ("updn+tds --bs 8+prior", [("updn", []), ("prior", ["--tds", "--bs", "8"])]),
    ],
)
def test_parse_method(method, expected):
    assert parse_method(method) == [Stage(*stage) for stage in expected]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (".md", r"| =a\|b\_ \<i\> --c 5% \\x | -1.5 |"),
        (".csv", "'=a|b_\n<i> --c 5% \\x\",0,,official,-1.5"),
        (".tex", r"=a\textbar{}b\_ \textless{}i\textgreater{} -{}-c 5\% \textbackslash{}x & -1.5"),
    ],
)
def test_output_escapes_text_and_replaces_an_earlier_table(suffix, expected):
    path = Path("tables", f"table{suffix}")
    for label in ("earlier", "=a|b_\n<i> --c 5% \\x"):
        rows = {label: Row([Measurement({"all": -1.5}, seed=0)])}
        comparison_table.write_table(Table(rows, ["all"], "official", []), path)
    assert expected in path.read_text(encoding="utf-8")
    assert "earlier" not in path.read_text(encoding="utf-8")


def test_subset_named_like_a_column_keeps_its_value():
    scores = {"test": {"all": 1, "val": 2, "counts": {"val": 9}}, "val": {"all": 3}}
    assert extract_values(scores) == {"all": 1, "val (subset)": 2, "val": 3}


def test_blind_baselines_ignore_answers_below_two_percent():
    annotations = annotate([["yes"]] * 80 + [["no"]] * 19 + [["outlier"]])
    questions = np.full(100, "Is it?")
    split = Split("", np.arange(100), questions, questions, annotations)
    baselines = predict_blind_baselines(split, split)
    assert [answers[0] for answers in baselines.values()] == ["yes", "no", "yes"]


def test_blind_baselines_answer_by_type(shared_directory):
    dataset = load_dataset("tiny", shared_directory / "data")
    prior, inverted, constant = predict_blind_baselines(dataset.train, dataset.test).values()
    assert prior == constant
    assert len(set(prior)) == 3
    assert set(prior).isdisjoint(inverted)
