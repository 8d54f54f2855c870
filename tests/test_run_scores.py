"""A run's answers get the run's score by every route, including through eval.py --out."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_FLAGS, read_json, run_command, write_features, write_json
from eval_helpers import make_annotation, make_eval_flags, read_csv_rows, run_eval, write_text


def write_dataset_with_repeats():
    """The first 12 of 30 test questions repeat training questions."""
    rows = [
        {"image_id": index % 20, "question": f"Is it {index // 20}?", "answer": "ab"[index % 7 < 2]}
        for index in range(78)
    ]
    write_json("train.json", rows[:60])
    write_json("test.json", rows[48:])
    write_features("features.h5")
    run_command("data", "tiny", "--from", ".")


def downgrade_to_format_3(directory):
    """Rewrite a run directory as format 3 wrote it."""
    rows = read_json(f"{directory}/results.json")
    format_3_rows = [{"question_id": row["question_id"], "answer": row["answer"]} for row in rows]
    write_json(f"{directory}/results.json", format_3_rows)
    write_json(f"{directory}/metrics.json", read_json(f"{directory}/metrics.json") | {"format": 3})


def test_checkpoint_and_results_file_scores_agree(ckpt, shared_directory, capsys):
    expected = read_json(ckpt.parent / "metrics.json")["test"]["all"]
    score = run_eval(capsys, "--ckpt", ckpt, "--device", "cpu")
    assert score["all"] == expected
    assert score["shuffled_images"] < expected - 5 and score["ceiling"] == 100
    annotations = shared_directory / "raw/test_annotations.json"
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(annotations, "a.json")
    for flags in (["--data", "tiny"], ["--annotations", annotations], ["--annotations", "a.zip"]):
        score = run_eval(capsys, "--results", ckpt.parent / "results.json", *flags)
        assert score["all"] == expected


@pytest.mark.parametrize("is_format_3", [False, True])
def test_trained_on_questions_are_excluded_by_every_route(capsys, is_format_3):
    write_dataset_with_repeats()
    run_command("updn", *TINY_FLAGS, "--holdout", 0, "--out", "run")
    expected = read_json("run/metrics.json")["test"]
    assert expected["trained_on"] == 12
    if is_format_3:
        downgrade_to_format_3("run")
    run_command("eval", "--ckpt", "run", "--out", "from_ckpt.csv")
    run_command("eval", "--results", "run/results.json", "--data", "tiny", "--out", "copy.csv")
    for results in ("run/results.json", "from_ckpt.csv", "copy.csv"):
        for flags in (["--data", "tiny"], ["--annotations", "test.json"]):
            score = run_eval(capsys, "--results", results, *flags)
            for key in ("all", "questions", "trained_on"):
                assert score[key] == expected[key], (results, flags)


def test_format_3_run_without_its_data_is_rejected(capsys, get_command_error):
    write_dataset_with_repeats()
    run_command("updn", *TINY_FLAGS, "--holdout", 0, "--out", "run")
    downgrade_to_format_3("run")
    shutil.rmtree("data")
    message = get_command_error("eval", *make_eval_flags("run/results.json", "test.json"))
    assert "copy results.json to another directory" in message
    copy = shutil.copy("run/results.json", ".")
    assert run_eval(capsys, *make_eval_flags(copy, "test.json"))["questions"] == 30


def test_other_models_results_are_also_scored_without_repeats(capsys):
    write_dataset_with_repeats()
    truths = [row["answer"] for row in read_json("test.json")]
    answers = truths[:21] + ["wrong"] * 9
    flags = ["--results", write_json("r.json", dict(enumerate(answers))), "--data", "tiny"]
    score = run_eval(capsys, *flags)
    assert (score["all"], score["repeats"], score["without_repeats"]) == (70, 12, 50)
    run_command("eval", *flags)
    expected = "12 questions repeat a training question; without them, all is 50.00"
    assert expected in capsys.readouterr().out


def test_stream_answers_are_averaged(capsys):
    annotations = write_json("a.json", [make_annotation(index, ["a"]) for index in range(3)])
    rows = [
        {"question_id": 0, "answer": "a", "stream_answers": ["b", "c;=1", "b", "a"]},
        {"question_id": 1, "answer": "a"},
        {"question_id": 2, "answer": "b", "trained_on": True},
    ]
    flags = make_eval_flags(write_json("r.json", rows), annotations)
    assert run_eval(capsys, *flags, "--out", "o.csv")["all"] == 62.5
    assert [row["score"] for row in read_csv_rows("o.csv")] == ["25.0", "100.0", ""]
    assert run_eval(capsys, *make_eval_flags("o.csv", annotations))["all"] == 62.5


def test_heldout_run_needs_its_split_and_uses_its_holdout(tiny_dataset, capsys, get_command_error):
    run_command("updn", *TINY_FLAGS, "--holdout", 7, "--out", "source")
    run_command("tds", "--ckpt", "source", "--split", "heldout", "--bs", 8, "--out", "run")
    flags = ["--results", "run/results.json", "--data", "tiny"]
    assert get_command_error("eval", *flags).endswith("use --split heldout")
    score = run_eval(capsys, *flags, "--split", "heldout")
    expected = read_json("run/metrics.json")["heldout"]["all"]
    assert (score["all"], score["questions"]) == (pytest.approx(expected), 7)


def test_annotation_file_uses_the_runs_normalizers(capsys):
    for name, answer in (("train", "yes"), ("test", "Yes")):
        row = {"question": f"Is it {name}?", "answers": [answer] * 10}
        write_json(f"{name}.json", [row | {"image_id": index} for index in range(9)])
    other_class = {"image_id": 9, "question": "What?", "answer": "no"}
    write_json("train.json", [*read_json("train.json"), other_class])
    write_features("features.h5")
    run_command("data", "tiny", "--from", ".")
    run_command("updn", *TINY_FLAGS, "--holdout", 0, "--epochs", 20, "--out", "run")
    score = run_eval(capsys, *make_eval_flags("run/results.json", "test.json"))
    assert score["all"] == read_json("run/metrics.json")["test"]["all"] == 100


@pytest.mark.parametrize("answer", ["3.0", "['3']", "[3, 4]"])
def test_runs_answers_are_read_verbatim(capsys, answer):
    write_json("metrics.json", {"format": 4, "flags": {"data": "cpv2", "root": "data"}})
    results = write_json("results.json", [{"question_id": 0, "answer": answer}])
    annotations = write_json("a.json", [make_annotation(0, ["3"] * 10)])
    for path, flags in ((results, ["--out", "o.csv"]), ("o.csv", [])):
        score = run_eval(capsys, *make_eval_flags(path, annotations), *flags)
        assert score["all"] == 0


def test_another_programs_metrics_file_is_ignored(capsys):
    write_json("metrics.json", {"flags": ["fast"]})
    results = write_json("results.json", {"0": "a"})
    flags = make_eval_flags(results, write_json("a.json", [make_annotation(0, ["a"])]))
    assert run_eval(capsys, *flags)["all"] == 100


def test_out_writes_each_question_with_or_without_references(raw_directory, capsys):
    questions = read_json(raw_directory / "test_questions.json")
    for row, text in zip(questions, ["=1+1", "1/2", 'A "b",\nc?']):
        row["question"] = text
    write_json(raw_directory / "test_questions.json", questions)
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--out", "run")
    run_command("eval", "--ckpt", "run", "--out", "answers.csv")
    rows = read_csv_rows("answers.csv")
    expected = read_json("run/metrics.json")["test"]["all"]
    assert [row["question"] for row in rows[:3]] == ["'=1+1", "'1/2", 'A "b",\nc?']
    assert np.mean([float(row["score"]) for row in rows]) == pytest.approx(expected)
    assert run_eval(capsys, "--results", "answers.csv", "--data", "tiny")["all"] == expected

    (raw_directory / "test_annotations.json").unlink()
    run_command("data", "tiny", "--from", raw_directory)
    run_command("eval", "--ckpt", "run", "--out", "answers.csv")
    unannotated = [(row["prediction"], row["truth"]) for row in read_csv_rows("answers.csv")]
    assert unannotated == [(row["prediction"], "") for row in rows]


def test_out_never_overwrites_a_users_file_or_an_input(get_command_error):
    annotations = write_json("a.json", [make_annotation(0, ["a"])])
    flags = make_eval_flags(write_json("r.json", {"0": "a"}), annotations)
    write_text("mine.csv", "question,answer")
    assert "did not write it" in get_command_error("eval", *flags, "--out", "mine.csv")
    assert "did not write it" in get_command_error("eval", "--ckpt", "run", "--out", "mine.csv")
    run_command("eval", *flags, "--out", "o.csv")
    flags = make_eval_flags("o.csv", annotations)
    assert "is an input" in get_command_error("eval", *flags, "--out", "o.csv")
    Path("o.csv").write_bytes(Path("o.csv").read_bytes().replace(b"score", b"score,notes"))
    assert "did not write it" in get_command_error("eval", "--ckpt", "run", "--out", "o.csv")


def test_test_only_dataset_scores_and_adapts_but_does_not_train(
    ckpt, raw_directory, capsys, get_command_error, monkeypatch
):
    monkeypatch.delenv("VQA_DATA")
    for path in raw_directory.glob("train*"):
        path.unlink()
    run_command("data", "probe", "--from", raw_directory)
    output = capsys.readouterr().out
    assert "0 train and 65 test questions" in output and "eval.py --ckpt RUN --data probe" in output
    flags = ["--ckpt", ckpt, "--data", "probe"]
    expected = read_json(ckpt.parent / "metrics.json")["test"]["all"]
    assert run_eval(capsys, *flags)["all"] == expected
    run_command("tds", *flags, "--bs", 8, "--out", "adapted")
    metrics = read_json("adapted/metrics.json")
    assert metrics["before"]["all"] == expected
    score = run_eval(capsys, "--results", "adapted/results.json", "--data", "probe")
    assert score["all"] == metrics["test"]["all"]
    assert "only a test split" in get_command_error("updn", "--data", "probe")
    assert "only a test split" in get_command_error("tools.shift", "--data", "probe", "--name", "y")
