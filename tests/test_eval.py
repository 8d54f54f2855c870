"""The accuracy metric: normalization, the three rules, and scores by subset."""

import random
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from conftest import REPO, TINY_FLAGS, read_json, run_command, write_json
from eval_helpers import make_annotation, make_eval_flags, run_eval, write_eval_inputs

import eval as metric


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The Two dogs.", "2 dogs"),
        ("t-shirt", "t shirt"),
        ("red - t-shirt", "red tshirt"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("red,blue", "red blue"),
        ("3.5 ft.", "3.5 ft"),
        ("dont\tknow\n", "don't know"),
        ("none", "0"),
        ("10:30", "10:30"),
    ],
)
def test_official_normalization(answer, expected):
    assert metric.normalize_official(answer) == expected


def test_accuracy_rules_match_hand_computed_values():
    official = [metric.compute_official_accuracy(matches, 10) for matches in range(6)]
    assert official == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])
    simple = [metric.compute_simple_accuracy(matches, 10) for matches in range(5)]
    assert simple == pytest.approx([0, 1 / 3, 2 / 3, 1, 1])
    few_annotators = [metric.compute_official_accuracy(1, count) for count in (1, 2, 3, 4)]
    assert few_annotators == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])


def test_closed_form_equals_leave_one_out_mean():
    rng = random.Random(0)
    for _ in range(300):
        matches = [rng.random() < 0.3 for _ in range(rng.randint(4, 15))]
        expected = np.mean([min((sum(matches) - omitted) / 3, 1) for omitted in matches])
        actual = metric.compute_official_accuracy(sum(matches), len(matches))
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("references", "prediction", "expected"),
    [
        (["2"] * 10, "two", 0),  # ten identical references are not normalized
        (["2"] * 10, " 2\n", 100),
        (["2"] * 9 + ["3"], "Two", 100),
        (["two", "2"] + ["3"] * 8, "2", 60),
        (["Two"], "2", 100),
        (["2.00"] * 10, "2.00", 100),
        (["2"] * 10, "2.00", 0),
    ],
)
def test_normalizer_depends_on_references(capsys, references, prediction, expected):
    flags = write_eval_inputs([make_annotation(1, references)], [(1, prediction)])
    assert run_eval(capsys, *flags)["all"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "prediction", "expected"),
    [
        ("B+", "B-", 0),
        ("-5", "5", 0),
        (">5 mm", "<5 mm", 0),
        ("A", "", 0),
        ("công an", "công", 0),
        ("1.5", "15", 0),
        ("10.0", "1", 0),
        ("1,000", "1", 0),
        ("A", "a", 100),
        ("Left  lung", " left lung.", 100),
        ("Two", "2", 100),
        ("caf\u00e9", "cafe\u0301", 100),
        ("2.5", "2,5", 100),
        ("2.50", "2.5", 100),
        ("10.00", "ten", 100),
    ],
)
def test_few_references_ignore_only_spelling(reference, prediction, expected):
    annotations = metric.annotate([[reference]], metric.OFFICIAL_NORMALIZERS)
    assert metric.score([prediction], annotations, "")["all"] == expected


def test_missing_value_marker_in_a_list_is_an_answer(capsys):
    annotations = [make_annotation(1, ["nan"] * 10), make_annotation(2, ["rice"] * 10)]
    score = run_eval(capsys, *write_eval_inputs(annotations, [(1, "nan"), (2, "bread")]))
    assert (score["all"], score["questions"]) == (50, 2)


def test_scores_by_type_and_simple_rule(capsys):
    annotations = [
        make_annotation(1, ["yes"] + ["no"] * 9, answer_type="yes/no", question_type="is"),
        make_annotation(2, ["2"] * 10, answer_type="number", question_type="how\x1b many"),
    ]
    flags = write_eval_inputs({"annotations": annotations}, [("2", 2), (1, "yes")])
    score = run_eval(capsys, *flags)
    accuracies = [score[name] for name in ("all", "yes/no", "number", "other")]
    assert accuracies == pytest.approx([65, 30, 100, None])
    assert score["question_types"]["is"] == pytest.approx(30)
    assert (score["split"], score["questions"]) == ("a.json", 2)
    assert run_eval(capsys, *flags, "--rule", "simple")["yes/no"] == pytest.approx(100 / 3)
    run_command("eval", *flags)
    assert "how  many  100.00" in capsys.readouterr().out


def test_time_is_linear_in_question_type_count():
    count = 30_000
    question_types = np.array([f"type {index}" for index in range(count)], object)
    annotations = replace(metric.annotate([["a"]] * count), question_types=question_types)
    start = time.process_time()
    score = metric.score(["a"] * count, annotations, "", detailed=True)
    assert time.process_time() - start < 4  # a mask for each type takes over 10 seconds
    assert len(score["question_types"]) == count


def test_gqa_uses_exact_match_and_string_ids(capsys):
    def make_rows(answers):
        return {key: {"imageId": "n1", "question": "What?", "answer": a} for key, a in answers}

    head = write_json("ood_head.json", make_rows([("01", "cat"), ("1", "dog"), ("2", "dog")]))
    tail = write_json("ood_tail.json", make_rows([("3", "two")]))
    answers = {"01": "cat", "1": "dog", "2": "Dog", "3": "2"}
    results = write_json("r.json", [{"questionId": k, "prediction": a} for k, a in answers.items()])
    score = run_eval(capsys, *make_eval_flags(results, head), tail)
    accuracies = [score[name] for name in ("all", "head", "tail", "mean")]
    assert accuracies == pytest.approx([50, 200 / 3, 0, 100 / 3])
    assert run_eval(capsys, *make_eval_flags(results, head))["questions"] == 3


def test_gqa_excludes_unbalanced_questions_and_counts_misspellings(capsys):
    row = {"imageId": "n1", "question": "What?", "answer": "no"}
    annotations = {str(index): row | {"isBalanced": index < 3} for index in range(4)}
    score = run_eval(capsys, *write_eval_inputs(annotations, enumerate(["no", "No.", "yes", "no"])))
    assert score["all"] == pytest.approx(100 / 3)
    assert (score["questions"], score["misspelled"]) == (3, 1)


def test_vqa_ce_id_lists_add_subsets(capsys):
    flags = write_eval_inputs([make_annotation(i, ["x"]) for i in range(4)], enumerate("xyxx"))
    id_files = write_json("hard.json", [2]), write_json("counterexamples.json", [0, 1])
    score = run_eval(capsys, *flags, *id_files)
    assert (score["counterexamples"], score["easy"], score["counts"]["easy"]) == (50, 100, 1)


def test_ceiling_uses_each_questions_normalizer():
    references = [["cat"] * 8 + ["two", "2"], ["cat"] * 10]
    annotations = metric.annotate(references, metric.OFFICIAL_NORMALIZERS)
    assert metric.compute_ceiling(["2", "dog"], annotations) == pytest.approx(30)


def test_repeated_question_counts_once():
    annotations = metric.annotate([["cat"]] * 4)
    score = metric.score(["cat"] * 11 + ["dog"], annotations, "", indices=np.arange(12) % 4)
    assert (score["all"], score["questions"]) == (pytest.approx(100 * 11 / 12), 4)


@pytest.mark.parametrize("predictions", [[(1, "cat")], [(1, "cat"), (2, "dog")]])
@pytest.mark.parametrize("blank", [[""], [None], [], [" "] * 10])
def test_blank_reference_is_not_scored(capsys, blank, predictions):
    annotations = [make_annotation(1, ["cat", ""]), make_annotation(2, blank)]
    score = run_eval(capsys, *write_eval_inputs(annotations, predictions))
    assert (score["all"], score["questions"], score["blank"]) == (100, 1, 1)


def score_answer_types(capsys, answer_types):
    """Only the first question is answered correctly."""
    annotations = [make_annotation(i, [str(i)], answer_type=t) for i, t in enumerate(answer_types)]
    predictions = [(index, "0") for index in range(len(answer_types))]
    return run_eval(capsys, *write_eval_inputs(annotations, predictions))


def test_custom_answer_types_are_scored(capsys):
    score = score_answer_types(capsys, ["CLOSED", "Open", "open ", None])
    assert (score["all"], score["closed"], score["open"]) == (25, 100, 0)
    assert score["counts"]["open"] == 2
    assert score.keys() - score["counts"].keys() <= set(metric.SCORE_KEYS)


def test_answer_types_do_not_overwrite_score_keys(capsys):
    score = score_answer_types(capsys, ["All", "split"])
    assert (score["all"], score["split"], score["all (type)"]) == (50, "a.json", 100)


def test_too_many_answer_types_get_no_subsets(capsys):
    score = score_answer_types(capsys, [f"type {index}" for index in range(300)])
    assert list(score["counts"]) == ["yes/no", "number", "other"]


def test_report_names_rule_and_lenient_score(capsys):
    flags = write_eval_inputs([make_annotation(1, ["coca cola"] * 10)], [(1, "Coca-Cola")])
    run_command("eval", *flags)
    assert "official rule; with spelling forgiven, all is 100.00" in capsys.readouterr().out


def test_alternative_references_suggest_any_rule(capsys):
    annotations = [make_annotation(1, ["a", "b"]), make_annotation(2, ["c"])]
    flags = write_eval_inputs(annotations, [(1, "b"), (2, "c")])
    run_command("eval", *flags)
    assert capsys.readouterr().out.count("add --rule any") == 1
    run_command("eval", *flags, "--rule", "any")
    assert "add --rule any" not in capsys.readouterr().out
    assert run_eval(capsys, *flags)["all"] == 75
    assert run_eval(capsys, *flags, "--rule", "any")["all"] == 100


def test_preparing_and_scoring_results_do_not_import_torch(raw_directory, shared_directory, ckpt):
    results = write_json("r.json", [{"question_id": i, "answer": "2"} for i in range(2000, 2065)])
    root_flags = ["--root", str(raw_directory.parent / "data")]
    prepare_flags = ["x", "--from", str(raw_directory), *root_flags]
    output_flags = ["--out", str(raw_directory.parent / "o.csv"), *root_flags]
    lines = ["import sys, data, eval", f"data.run({prepare_flags})"]
    for path in (results.absolute(), ckpt.parent / "results.json"):
        lines.append(f"eval.run({['--data', 'x', '--results', str(path), *output_flags]})")
    lines.append("sys.exit('torch' in sys.modules)")
    assert subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=REPO).returncode == 0


def test_blind_model_has_zero_image_gain(ckpt, capsys):
    run_command("updn", *TINY_FLAGS, "--epochs", 10, "--backbone", "blind", "--out", "blind")
    assert "shuffled_images  image_gain" in capsys.readouterr().out
    run_command("baselines.adjust", "--ckpt", "blind", "--tau", 9, "--out", "adjusted")
    metrics = read_json("adjusted/metrics.json")
    frozen = [metrics[key] for key in ("before", "test_after", "heldout_before", "heldout_after")]
    assert [score["image_gain"] for score in frozen] == [0] * 4
    assert "image_gain" not in metrics["test"]
    assert abs(frozen[0]["all"] - frozen[1]["all"]) > 5
    updn_score = read_json(ckpt.parent / "metrics.json")["test"]
    assert updn_score["image_gain"] == updn_score["all"] - updn_score["shuffled_images"] > 10
