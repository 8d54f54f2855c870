"""Tokens, classes and soft labels, and the defaults that depend on the data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    TINY_FLAGS,
    load_weights,
    make_tiny_features,
    read_json,
    run_command,
    write_features,
    write_h5,
    write_json,
)
from raw_files import prepare_and_load

import data
import eval as metric
from common.datasets.defaults import get_default_min_count
from data import QUESTION_TYPES, infer_question_types, tokenise


def prepare_two_image_dataset(answer_fields):
    """Prepare 30 train and 30 test questions. Those about image i get `answer_fields[i]`."""
    directory = Path("custom")
    directory.mkdir()
    for split in ("train", "val"):
        rows = [
            {
                "question_id": f"{split}-{index}",
                "image_id": f"ü{index % 2}",
                "question": f"Is it {split}-{index}?",
                **answer_fields[index % 2],
            }
            for index in range(30)
        ]
        write_json(directory / f"{split}.json", rows)
    write_h5(directory / "features.h5", ids=["ü0", "ü1"], features=np.eye(2)[:, None] * 4)
    return prepare_and_load(directory)


def update_rows(path, fields, row_count=None):
    """Set `fields` in the first `row_count` rows of a JSON file, or in all."""
    rows = read_json(path)
    for row in rows[:row_count]:
        row.update(fields)
    write_json(path, rows)


@pytest.mark.parametrize(
    "answer_fields",
    [
        [{"answer": "Yes"}, {"answers": ["No.", "no"]}],
        [{"answer": "A"}, {"answer": 2}],
        [{"answers": ["Yes"] * 10}, {"answers": ["No"] * 10}],
    ],
)
def test_minimal_custom_dataset_trains(answer_fields):
    prepare_two_image_dataset(answer_fields)
    run_command("updn", *TINY_FLAGS, "--hidden", 32, "--epochs", 40, "--out", "out")
    assert read_json("out/metrics.json")["test"]["all"] == 100
    assert read_json("out/results.json")[0]["question_id"] == "val-0"
    run_command("genb", *TINY_FLAGS, "--bs", 26, "--out", "last-batch-of-one")


def test_too_few_classes_error_names_min_count(raw_directory, get_command_error):
    prepare_and_load(raw_directory, "tiny", "--min-count", 1000)
    assert "--min-count" in get_command_error("updn", *TINY_FLAGS)


def test_classes_and_soft_labels_match_hand_computed_values():
    references = ["2"] * 4 + ["3"] * 3 + ["red"] * 2 + ["two"]
    answer_fields = [
        {"answers": references, "multiple_choice_answer": "Two"},
        {"answers": ["3"] * 9 + ["2"]},
    ]
    annotations = prepare_two_image_dataset(answer_fields).train.annotations
    class_indices, _ = data.soft_labels(annotations, ["2"])
    assert class_indices[0, 9] == 0  # "two" is the class "2", unlike in the papers
    annotations = replace(annotations, normalizers=metric.OFFICIAL_NORMALIZERS)
    assert data.answer_list(annotations, 15) == ["2", "3"]
    class_indices, accuracies = data.soft_labels(annotations, ["3", "red", "2"])
    assert class_indices[0].tolist() == [2] * 4 + [0] * 3 + [1] * 2 + [3]
    assert accuracies[0, :9] == pytest.approx([1] * 4 + [0.9] * 3 + [0.6] * 2)
    assert accuracies[1, 9] == pytest.approx(0.3)


def test_soft_labels_pad_rows_with_fewer_annotators():
    annotations = metric.annotate([["b"], ["a", "B", "b"]])
    class_indices, accuracies = data.soft_labels(annotations, ["a", "b"])
    assert class_indices.tolist() == [[1, 2, 2], [0, 1, 1]]
    assert accuracies[class_indices < 2] == pytest.approx([1, 1 / 3, 2 / 3, 2 / 3])


def test_tokenizer_rules_match_each_paper():
    vocabulary = ["is", "not", "'s", "dog", "t", "dollar", "last"]
    questions = ["Isn't, dog's $ t-new?", "", "t " * 20]
    genb_tokens = tokenise(questions, vocabulary, "genb").tolist()
    assert genb_tokens == [[7] * 7 + [0, 1, 3, 2, 5, 4, 7], [7] * 14, [4] * 14]
    assert tokenise(questions, vocabulary, "tds").tolist()[0] == [6, 3, 2, 6, 6] + [7] * 9


def test_question_type_is_longest_matching_prefix():
    indices = infer_question_types(["Is this a dog?", "is  this apple red?", "Island?", "What?"])
    expected = ["is this a", "is this", "none of the above", "what"]
    assert [QUESTION_TYPES[index] for index in indices] == expected


def test_heldout_split_is_deterministic_and_capped(raw_directory, monkeypatch):
    dataset = prepare_and_load(raw_directory)
    splits = dataset.make_splits(0.1)
    assert sorted([*splits["train"].ids, *splits["heldout"].ids]) == list(range(1000, 1200))
    assert [len(dataset.make_splits(holdout)["heldout"]) for holdout in (0, 0.1, 30)] == [0, 20, 30]
    assert splits["heldout"].ids[:3].tolist() == [1005, 1007, 1012]  # checkpoints rely on this
    monkeypatch.setattr(data, "MAX_HELDOUT_COUNT", 5)
    assert len(dataset.make_splits(0.1)["heldout"]) == 5


def test_embedding_is_initialized_from_glove(raw_directory, capsys):
    update_rows(raw_directory / "test_questions.json", {"question": "zebra unheard"}, row_count=1)
    (raw_directory / "glove.6B.6d.txt").write_text(
        "dog 1 2 3 4 5 6\nzebra 6 5 4 3 2 1\nunused 0 0 0 0 0 0\n"
    )
    prepare_and_load(raw_directory)
    capsys.readouterr()
    run_command("updn", *TINY_FLAGS, "--lr", 0, "--out", "out")
    vocabulary = torch.load("out/model.pt", weights_only=True)["words"]
    vectors = dict(zip(vocabulary, load_weights("out")["embedding.weight"].tolist()))
    assert (vectors["dog"][5], vectors["zebra"][5], vectors["cat"][5]) == (6, 1, 0)
    assert {"unheard", "unused"}.isdisjoint(vocabulary)
    assert "from GloVe" in capsys.readouterr().out


def test_glove_vocabulary_uses_tokenizer_rule(raw_directory):
    update_rows(raw_directory / "train_questions.json", {"question": "这猫"})
    (raw_directory / "glove.txt").write_text("猫 1 2\n", encoding="utf-8")
    assert list(prepare_and_load(raw_directory).glove) == ["猫"]


def test_test_split_with_empty_answers_has_no_annotations(raw_directory):
    (raw_directory / "test_annotations.json").unlink()
    update_rows(raw_directory / "test_questions.json", {"answers": []})
    assert prepare_and_load(raw_directory).test.annotations is None


def test_custom_data_keeps_signs_and_ignores_case():
    annotations = prepare_two_image_dataset([{"answer": "B+"}, {"answer": "B-"}]).test.annotations
    assert data.answer_list(annotations, 1) == ["B+", "B-"]
    assert metric.score(["b+."] * 30, annotations, "")["all"] == 50


def test_custom_data_ignores_case_of_unanimous_references():
    annotations = prepare_two_image_dataset([{"answers": ["Yes"] * 10}] * 2).test.annotations
    assert metric.score(["yes"] * 30, annotations, "")["all"] == 100


def test_numeric_classes_keep_their_spelling():
    annotations = prepare_two_image_dataset(
        [{"answer": "1.10"}, {"answer": "2.00"}]
    ).test.annotations
    assert data.answer_list(annotations, 1) == ["1.10", "2.00"]


@pytest.mark.parametrize(
    ("question_count", "expected"), [(4, 1), (3843, 1), (12000, 3), (35924, 9), (10**6, 9)]
)
def test_default_min_count_depends_on_train_size(question_count, expected):
    assert get_default_min_count(question_count) == expected


@pytest.mark.parametrize(
    ("long_question_count", "word_count", "expected"), [(0, 0, 14), (20, 30, 30), (20, 500, 128)]
)
def test_default_question_length_depends_on_questions(
    raw_directory, long_question_count, word_count, expected
):
    update_rows(
        raw_directory / "train_questions.json", {"question": "猫" * word_count}, long_question_count
    )
    dataset = prepare_and_load(raw_directory)
    assert dataset.question_length == expected
    assert (dataset.benchmark.tokenizer_rule, dataset.min_count) == ("any script", 1)


@pytest.mark.parametrize(("rms", "scale"), [(1.1, 1), (3.9, 1), (0.21, 9.5), (50, 0.04)])
def test_default_scale_depends_on_rms_and_features_are_stored_unscaled(
    raw_directory, capsys, rms, scale
):
    features = np.where(make_tiny_features() > 2, rms, -rms)
    write_features(raw_directory / "features.h5", features)
    dataset = prepare_and_load(raw_directory)
    assert dataset.scale == scale
    assert f"(--scale {scale})" in capsys.readouterr().out
    assert np.array_equal(dataset.features.parts[0], features.astype("f2"))
    overridden = prepare_and_load(raw_directory, "tiny", "--scale", 3)
    assert overridden.scale == 3 and overridden.fingerprint != dataset.fingerprint


def test_default_scale_uses_only_training_images(raw_directory):
    for name in ("train_questions.json", "train_annotations.json"):
        update_rows(raw_directory / name, {"image_id": 0})
    features = 99 * make_tiny_features()
    features[0] = 0.5
    write_features(raw_directory / "features.h5", features)
    assert prepare_and_load(raw_directory).scale == 4


@pytest.mark.parametrize("blank", [{"answer": " "}, {"answer": None}, {"answers": []}, {}])
def test_unanswered_questions_are_not_trained_on_or_scored(capsys, blank):
    dataset = prepare_two_image_dataset([{"answers": ["cat", "", None]}, blank])
    score = metric.score(["cat"] * 30, dataset.test.annotations, "")
    assert len(dataset.train) == 15
    assert (score["all"], score["questions"], score["blank"]) == (100, 15, 15)
    assert "15 test questions have no answer" in capsys.readouterr().out


def test_summary_and_run_table_suggest_any_rule_for_alternatives(capsys):
    prepare_two_image_dataset([{"answers": ["ct", "ct scan"]}, {"answers": ["mri", "mr"]}])
    assert "30 questions' answers all differ" in capsys.readouterr().out
    run_command("updn", *TINY_FLAGS, "--hidden", 32, "--epochs", 40, "--out", "out")
    assert "add --rule any to eval.py" in capsys.readouterr().out
    run_command("eval", "--ckpt", "out", "--rule", "any", "--json")
    assert '"all": 100.0' in capsys.readouterr().out


def test_summary_reports_classes_words_repeats_and_features(capsys):
    def write_rows(name, rows):
        write_json(name, [dict(zip(("image_id", "question", "answer"), row)) for row in rows])

    write_rows("train.json", [(0, "Is it?", "a"), (1, "Is it?", "a"), (1, "is " * 200, "b")])
    write_rows("test.json", [(0, "is it", "a"), (1, "Is zebra?", "b")])
    write_h5("features.h5", ids=[0, 1], features=np.full((2, 1, 4), 0.5))
    prepare_and_load(".", "x", "--min-count", 2)
    assert capsys.readouterr().out.splitlines()[-6:-1] == [
        "x: 3 train and 2 test questions",
        "answers: 1 of 2 are classes (--min-count 2), which allows a test score of 50.00",
        "words: 20.00% of questions are truncated at 128; 25.00% of the test's are unknown; "
        "no GloVe vectors",
        "repeats: 1 test questions are also asked of the same image in train",
        "features: 2 images with 1 regions of width 4; root mean square 0.5 (--scale 4)",
    ]
