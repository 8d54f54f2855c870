"""tools.plot: what each figure draws, and how runs are labeled."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import (
    FEATURE_DIM,
    REPO,
    TINY_FLAGS,
    make_tiny_split,
    read_json,
    run_command,
    write_json,
)

import genb
from common import checkpoint
from common.datasets.dataset import load_dataset
from common.evaluation.probabilities import compute_log_probabilities
from data import infer_question_types
from tools.ask import ask
from tools.plot.runs import load_runs

pyplot = pytest.importorskip("matplotlib.pyplot")


def get_labels(*directories):
    return [run.label for run in load_runs([Path(name) for name in directories], Path("data"))]


def draw_figure(*arguments):
    """Run tools.plot, and return its figure without rendering it."""
    with patch("matplotlib.figure.Figure.savefig", autospec=True) as savefig:
        run_command("tools.plot", *arguments)
    return savefig.call_args.args[0]


def read_stacked_bars(figure):
    """Return each bar's segment widths, by the bar's label and then by answer."""
    (axes,) = figure.axes
    answers = [text.get_text() for text in figure.legends[0].texts]
    bars = {}
    for index, label in enumerate(axes.get_yticklabels()):
        widths = [container[index].get_width() for container in axes.containers]
        bars[label.get_text()] = dict(zip(answers, widths))
    return bars


def read_top_answers(figure):
    """Return each column's top answers and their probabilities, by the column's title."""
    column_count = len(figure.axes) // 2
    columns = {}
    for image_axes, answer_axes in zip(figure.axes, figure.axes[column_count:]):
        answers = [label.get_text() for label in answer_axes.get_yticklabels()]
        probabilities = [bar.get_width() / 100 for bar in answer_axes.patches]
        columns[image_axes.get_title()] = dict(zip(answers, probabilities))
    return columns


def read_curves(figure):
    """Return the points of each panel's first curve, by the panel's title."""
    return {axes.get_title(): axes.lines[0].get_xydata().tolist() for axes in figure.axes}


def edit_metrics(directory, **values):
    path = Path(directory, "metrics.json")
    write_json(path, read_json(path) | values)


@pytest.fixture
def run_with_repeated_ids(raw_directory):
    """A run on data whose splits have different questions under the same ids."""
    for split, keys in {
        "train": range(200),
        "test": range(200, 240),
        "val": range(300, 340),
    }.items():
        questions, annotations = make_tiny_split(keys)
        for index, (question, annotation) in enumerate(zip(questions, annotations)):
            question["question_id"] = annotation["question_id"] = index
            question["question"] += f" ({split} {index})"
        write_json(raw_directory / f"{split}_questions.json", questions)
        write_json(raw_directory / f"{split}_annotations.json", annotations)
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--out", "out")
    return "out"


@pytest.mark.parametrize("figure", ["answers", "priors", "tradeoff", "curves", "question"])
def test_figure_does_not_parse_markup_in_labels_or_questions(raw_directory, figure):
    questions = read_json(raw_directory / "test_questions.json")
    questions[0]["question"] = r"Is $\oops$ <b>?"
    write_json(raw_directory / "test_questions.json", questions)
    run_command("data", "tiny", "--from", raw_directory)
    run_command("genb", *TINY_FLAGS, "--backbone", "san", "--out", "first")
    run_command("tds", "--ckpt", "first", "--bs", 16, "--out", "second")
    arguments = ["first", "second", "--labels", r"_$\bad$", "other", "--out", "out.svg"]
    if figure == "question":
        pyplot.imsave("photo.png", np.zeros((48, 64, 3)))
        arguments += ["--photo", "photo.png"]
    run_command("tools.plot", figure, *arguments)
    svg = Path("out.svg").read_text()
    assert r"_$\bad$" in svg
    assert "<b>" not in svg
    assert ("logit adjustment" in svg) == (figure == "tradeoff")


def test_labels_pool_only_runs_that_differ_in_seed(tiny_dataset):
    training_flags = {"a": ["--seed", 0], "b": ["--seed", 1], "c": ["--backbone", "san"]}
    for name, flags in training_flags.items():
        run_command("updn", *TINY_FLAGS, *flags, "--out", f"{name}-source")
        run_command("tds", "--ckpt", f"{name}-source", "--out", name)
    a, b, c = get_labels("a", "b", "c")
    assert a == b != c == "updn+tds trained with backbone=san"


def test_answers_reports_missing_results(tiny_dataset, get_command_error):
    run_command("updn", *TINY_FLAGS, "--out", "out")
    write_json("out/results.json", read_json("out/results.json")[1:])
    assert "1 missing question ids" in get_command_error("tools.plot", "answers", "out")


def test_question_is_found_in_the_right_split(run_with_repeated_ids, get_command_error):
    expected_by_flags = {
        "": "(test 0)",
        "--id 5": "(test 5)",
        "--id 100": "(train 100)",
        "--split val": "(val 0)",
        "--split train --id 5": "(train 5)",
    }
    for flags, expected in expected_by_flags.items():
        figure = draw_figure("question", run_with_repeated_ids, *flags.split())
        assert expected in figure.get_suptitle()
    command = ["tools.plot", "question", run_with_repeated_ids]
    message = get_command_error(*command, "--split", "val", "--id", 100)
    assert "has no val question 100" in message
    run_command(*command, *message.split("try ")[1].split())


def test_answers_rejects_val_results_with_the_ids_of_test(run_with_repeated_ids, get_command_error):
    run_command("tds", "--ckpt", run_with_repeated_ids, "--split", "val", "--out", "on-val")
    assert "answered --split val" in get_command_error("tools.plot", "answers", "on-val")


def test_question_draws_the_probabilities_that_ask_returns(ckpt, shared_directory):
    entry = read_json(shared_directory / "raw/test_questions.json")[3]
    figure = draw_figure("question", ckpt.parent, "--id", entry["question_id"])
    (top,) = read_top_answers(figure).values()
    assert top == pytest.approx(ask(ckpt, entry["image_id"], entry["question"]).top)


def test_answers_draws_the_frequencies_of_one_question_type(ckpt, shared_directory):
    figure = draw_figure("answers", ckpt.parent, "--type", "is the", "--labels", "model")
    bars = read_stacked_bars(figure)
    annotations = read_json(shared_directory / "raw/test_annotations.json")
    has_type = np.array([entry["question_type"] == "is the" for entry in annotations])
    answers_by_label = {
        "truth in test": [entry["multiple_choice_answer"] for entry in annotations],
        "model on test": [entry["answer"] for entry in read_json(ckpt.parent / "results.json")],
    }
    for label, answers in answers_by_label.items():
        assert bars[label]["yes"] == pytest.approx(
            100 * np.mean(np.array(answers)[has_type] == "yes")
        )


def test_priors_draws_the_mean_label_and_mean_prediction_on_train(tiny_dataset, shared_directory):
    run_command("updn", *TINY_FLAGS, "--out", "out")
    run_command("baselines.adjust", "--ckpt", "out", "--tau", 2, "--out", "adjusted")
    figure = draw_figure("priors", "out", "adjusted", "--type", "is the", "--labels", "a", "b")
    bars = read_stacked_bars(figure)
    dataset = load_dataset("tiny", shared_directory / "data")
    split = dataset.train.take(dataset.train.question_types == "is the")
    yes_labels = np.where(split.annotations.main_answers == "yes", 1.0, 0.6)  # 8 or 2 annotators
    assert bars["mean label"]["yes"] == pytest.approx(100 * yes_labels.mean() / 1.6)

    model = checkpoint.load("out")
    features = np.stack([dataset.features.get_by_id(key) for key in split.image_ids])
    v = torch.from_numpy(features).float() * model.scale
    sigmoids = model.network.eval()(v, torch.from_numpy(model.tokenize(split.questions))).sigmoid()
    frequencies = model.answer_frequencies[infer_question_types(split.questions)].clamp(min=0.02)
    for label, weights in {"a": sigmoids, "b": sigmoids / frequencies**2}.items():
        mean = 100 * (weights / weights.sum(1, keepdim=True)).mean(0)
        expected = mean[model.answers.index("yes")].item()
        assert bars[f"{label}, mean prediction"]["yes"] == pytest.approx(expected, rel=1e-3)


def test_curves_draws_an_unfinished_run_whose_log_keys_differ(ckpt, get_command_error):
    Path("unfinished").mkdir()
    shutil.copy(ckpt.parent / "run.json", "unfinished")
    assert "holds no run's output" in get_command_error("tools.plot", "curves", "unfinished")
    log = [
        {"epoch": 1, "bce": 3.0, "seconds": 1},
        {"val": 40.0, "epoch": 2},
        {"epoch": 3, "bce": 1.0},
    ]
    Path("unfinished/log.jsonl").write_text("\n".join(map(json.dumps, log)))
    curves = read_curves(draw_figure("curves", "unfinished"))
    assert curves == {"bce": [[1, 3], [3, 1]], "val accuracy, %": [[2, 40]]}
    assert "is not finished" in get_command_error("tools.plot", "answers", "unfinished")


def test_labels_pool_runs_unless_a_file_of_both_differs(ckpt):
    fingerprints = {
        "first": {"/a/updn.py": "1", "/loss.py": "2"},
        "same": {"/a/updn.py": "1", "/loss.py": "2", "/extra.py": "3"},
        "edited": {"/a/updn.py": "1", "/loss.py": "4"},
        "other-script": {"/b/updn.py": "5", "/loss.py": "2"},
    }
    inputs = read_json(ckpt.parent / "metrics.json")["inputs"]
    for name, code in fingerprints.items():
        shutil.copytree(ckpt.parent, name)
        edit_metrics(name, inputs=inputs | {"code": code})
    with patch("tools.plot.runs.find_edited_files", return_value=[]):
        assert get_labels(*fingerprints) == ["updn", "updn", "updn #2", "updn #3"]
    assert get_labels("first") == ["updn (before updn.py, loss.py changed)"]


def test_label_names_a_copied_script_and_its_edit(tiny_dataset, monkeypatch):
    shutil.copy(REPO / "genb.py", "my_genb.py")
    monkeypatch.syspath_prepend(".")
    try:
        run_command("genb", *TINY_FLAGS, "--out", "original")
        run_command("my_genb", *TINY_FLAGS, "--out", "copy")
    finally:
        sys.modules.pop("my_genb", None)
    with Path("my_genb.py").open("a") as file:
        file.write("# A comment is not code.\n")
        file.flush()
        assert get_labels("original", "copy") == ["genb", "my_genb"]
        file.write("NOISE_DIM = 64\n")
    assert get_labels("original", "copy") == ["genb", "my_genb (before my_genb.py changed)"]


def test_label_names_the_release_of_a_format_3_run_and_not_the_flags_added_since(ckpt):
    shutil.copytree(ckpt.parent, "old")
    flags = read_json("old/metrics.json")["flags"]
    del flags["clip"]
    edit_metrics("old", format=3, flags=flags)
    assert get_labels("old", ckpt.parent) == ["updn (release 0.3.0)", "updn"]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_bias_draws_the_saved_bias_model_beside_the_target(
    tiny_dataset, shared_directory, is_sparse
):
    run_command("genb", *TINY_FLAGS, "--hidden", 32, "--out", "out")
    content = torch.load("out/bias_model.pt") | {"is_sparse": is_sparse}
    torch.save(content, "out/bias_model.pt")
    entry = read_json(shared_directory / "raw/test_questions.json")[3]
    columns = read_top_answers(draw_figure("bias", "out", "--id", entry["question_id"]))
    assert len({tuple(top.values()) for top in columns.values()}) == 5
    assert columns["target: genb"] == pytest.approx(
        ask("out", entry["image_id"], entry["question"]).top
    )

    model = checkpoint.load("out")
    bias_model = genb.BiasModel(model.network, 32, FEATURE_DIM, is_sparse).eval()
    bias_model.load_state_dict(content["weights"])
    features = load_dataset("tiny", shared_directory / "data").features.get_by_id(
        str(entry["image_id"])
    )
    v = torch.tensor(features[None]).float() * model.scale
    q = torch.from_numpy(model.tokenize([entry["question"]]))
    bias_model.forward_generated(v.expand(2000, -1, -1), q.expand(2000, -1))  # sets the shift
    expected = compute_log_probabilities(bias_model(v, q))[0].exp().tolist()
    for answer, probability in columns["bias model, real image"].items():
        assert probability == pytest.approx(expected[model.answers.index(answer)], rel=0.01)


def test_bias_rejects_a_missing_or_mismatched_bias_model(ckpt, get_command_error):
    shutil.copytree(ckpt.parent, "out")
    assert "out has no bias_model.pt" in get_command_error("tools.plot", "bias", "out")
    torch.save({"weights": {}, "is_sparse": False}, "out/bias_model.pt")
    assert "does not match genb.BiasModel" in get_command_error("tools.plot", "bias", "out")
    assert "one run, not 2" in get_command_error("tools.plot", "bias", "out", "out")
