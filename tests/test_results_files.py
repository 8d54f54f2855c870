"""eval.py --results: finding the predictions, pairing them with references, and the hints."""

import re
import zipfile

import pytest
from conftest import run_command, write_json
from eval_helpers import make_annotation, make_eval_flags, run_eval, write_eval_inputs, write_text

TRUTH_ROWS = [
    {"question_id": index, "question": f"Is it {index}?", "answer": answer}
    for index, answer in enumerate("ab")
]
CAT_ROW = '{"question_id": 1, "answer": "cat"}'


@pytest.mark.parametrize(
    "content",
    [
        CAT_ROW,
        f'{{"answers": [{CAT_ROW}]}}',
        f'{{"split": "test", "rows": [{CAT_ROW}]}}',
        f"[{CAT_ROW}, {CAT_ROW}]",
        f'{CAT_ROW}\n{{"question_id": 7, "answer": "dog"}}\n',
        '{"question_id": 1, "prompt": "What?", "text": "cat", "answer_id": "x"}',
        '[{"questionId": "1", "answer": "cat"}]',
        '[{"question_id": 1, "answer": "the truth", "prediction": "cat"}]',
        '{"1": "cat", "2": "dog"}',
    ],
)
def test_common_json_layouts(capsys, content):
    flags = write_eval_inputs([make_annotation(1, ["cat"])], [])
    write_text("r.json", content)
    assert run_eval(capsys, *flags)["all"] == 100


@pytest.mark.parametrize(
    "content", ["", "[", "[]", "{}", "7", "[1]", '[{"question_id": 1}]', "[" * 10**5], ids=len
)
def test_invalid_results_file_is_rejected(get_command_error, content):
    flags = write_eval_inputs([make_annotation(1, ["a"])], [])
    write_text("r.json", content)
    assert "r.json" in get_command_error("eval", *flags)


def test_zip_with_macos_metadata(capsys):
    write_eval_inputs([make_annotation(1, ["cat"])], [(1, "cat")])
    for name in "ar":
        with zipfile.ZipFile(f"{name}.zip", "w") as archive:
            archive.writestr(f"__MACOSX/._{name}.json", b"\0\5")
            archive.write(f"{name}.json")
    assert run_eval(capsys, *make_eval_flags("r.zip", "a.zip"))["all"] == 100


def test_missing_and_conflicting_ids_are_counted(get_command_error):
    annotations = [make_annotation(index, ["a"]) for index in range(4)]
    flags = write_eval_inputs(annotations, [(0, "a"), (1, "a"), (1, "b"), (9, "a")])
    expected = "2 missing question ids (such as 2), 1 questions with differing answers (such as 1)"
    assert expected in get_command_error("eval", *flags)


def test_extra_predictions_are_counted(capsys):
    run_command("eval", *write_eval_inputs([make_annotation(1, ["cat"])], enumerate("abc")))
    assert "2 answers are to other questions" in capsys.readouterr().err


def test_all_blank_references_are_rejected(get_command_error):
    flags = write_eval_inputs([make_annotation(1, [""])], [(1, "cat")])
    assert "is blank" in get_command_error("eval", *flags)


@pytest.mark.parametrize(
    ("name", "content", "completed_content"),
    [
        (
            "r.jsonl",
            '{"question_id": 0, "prediction": "a"}\n{"question_id": 1, "answer": "b"}',
            '{"question_id": 0, "prediction": "a"}\n{"question_id": 1, "prediction": ""}',
        ),
        ("r.csv", "question_id,prediction\n1\n0,a\n", "question_id,prediction\n1,\n0,a\n"),
    ],
)
def test_missing_prediction_is_an_error_and_empty_one_is_wrong(
    capsys, get_command_error, name, content, completed_content
):
    flags = make_eval_flags(write_text(name, content), write_json("a.json", TRUTH_ROWS))
    assert re.search(r'row \d: "prediction" is missing', get_command_error("eval", *flags))
    write_text(name, completed_content)
    assert run_eval(capsys, *flags)["all"] == 50


@pytest.mark.parametrize("empty", ["", None, "NaN", []])
def test_all_empty_predictions_are_rejected(capsys, get_command_error, empty):
    rows = [{"question_id": index, "prediction": empty, "output": "a"} for index in range(2)]
    flags = make_eval_flags(write_json("r.json", rows), write_json("a.json", TRUTH_ROWS))
    assert "--fields prediction=NAME" in get_command_error("eval", *flags)
    assert run_eval(capsys, *flags, "--fields", "prediction=output")["all"] == 50


@pytest.mark.parametrize("name", ["output", "text", "pred", "score"])
def test_reference_column_is_never_scored_as_prediction(capsys, get_command_error, name):
    combined = write_json("r.json", [row | {name: "a"} for row in TRUTH_ROWS])
    for annotations in (write_json("a.json", TRUTH_ROWS), combined):
        flags = make_eval_flags(combined, annotations)
        assert "prediction=NAME" in get_command_error("eval", *flags)
        assert "has no typo" in get_command_error("eval", *flags, "--fields", "prediction=typo")
        assert "has no typo" in get_command_error("eval", *flags, "--fields", "answer=typo")
        assert "a field typo" in get_command_error("eval", *flags, "--fields", "question_id=typo")
        assert run_eval(capsys, *flags, "--fields", f"prediction={name}")["all"] == 50
    for field in ("prediction=answer", f"answer={name}"):
        assert "unclear" in get_command_error("eval", *flags, "--fields", field)


def test_fields_flag_is_not_suggested_without_a_candidate_column(get_command_error):
    message = get_command_error("eval", *make_eval_flags(*[write_json("a.json", TRUTH_ROWS)] * 2))
    assert "unclear" in message and "--fields" not in message


def test_one_file_may_have_answers_and_answer(capsys):
    rows = [{"question_id": i, "answers": [a], "answer": "a"} for i, a in enumerate("ab")]
    flags = make_eval_flags(write_json("a.json", rows), "a.json")
    assert run_eval(capsys, *flags, "--fields", "prediction=answer")["all"] == 50


def test_renamed_reference_column_is_not_the_prediction(capsys):
    annotations = [{"qid": i, "text": "Is it?", "label": a} for i, a in enumerate("ab")]
    results = [{"question_id": i, "text": "a", "label": a} for i, a in enumerate("ab")]
    flags = make_eval_flags(write_json("r.json", results), write_json("a.json", annotations))
    assert run_eval(capsys, *flags, "--fields", "answer=label", "question_id=qid")["all"] == 50


def test_predictions_for_other_question_texts_are_rejected(capsys, get_command_error):
    flags = make_eval_flags("r.json", write_json("a.json", TRUTH_ROWS))

    def write_results(template):
        rows = [{"question_id": i, "prompt": template.format(i), "text": "a"} for i in range(2)]
        write_json("r.json", rows)

    write_results("<image> is it {}? Answer in one word.")
    assert run_eval(capsys, *flags)["all"] == 50
    write_results("Is it 0?")
    assert "1 ids with another question" in get_command_error("eval", *flags)
    rows = [{"question_id": index, "text": "Is it 7?", "prediction": "a"} for index in range(2)]
    write_json("r.json", rows)
    assert "2 ids with another question" in get_command_error("eval", *flags)


def test_results_need_ids_if_annotations_have_them(get_command_error):
    results = write_json("r.json", [{"answer": "a"}] * 2)
    message = get_command_error("eval", *make_eval_flags(results, write_json("a.json", TRUTH_ROWS)))
    assert "has no question_id" in message and message.endswith("add question_id to each row")


def test_one_table_without_ids_is_numbered(capsys):
    table = write_text("o.csv", "picture,truth,guess\nk,a,a\nk,b,b\nk,a,a\nk,b,c\n")
    flags = [*make_eval_flags(table, table), "--fields", "answer=truth", "prediction=guess"]
    assert run_eval(capsys, *flags)["all"] == 75


def test_annotations_without_ids_are_numbered_as_in_data_py(capsys):
    annotations = write_text("test.csv", "image_id,question,answer\n1,A?,a\n0,B?,b\n")
    results = write_text("r.csv", "question_id,answer\n1,b\n0,a\n")
    assert run_eval(capsys, *make_eval_flags(results, annotations))["all"] == 100


@pytest.mark.parametrize("id_name", ["question_id", "qid"])
def test_numbering_never_overrides_another_id_column(capsys, get_command_error, id_name):
    annotations = write_text("a.csv", "qid,answer\n1,b\n0,a\n")
    flags = make_eval_flags(write_text("r.csv", f"{id_name},prediction\n0,a\n1,b\n"), annotations)
    suggestion = re.search(r"add (\S+) to --fields", get_command_error("eval", *flags))[1]
    assert run_eval(capsys, *flags, "--fields", suggestion)["all"] == 100


def test_files_without_ids_need_equal_row_counts(capsys, get_command_error):
    flags = make_eval_flags("r.json", write_json("a.json", [{"answer": "a"}, {"answer": "b"}]))
    write_json("r.json", [{"answer": "a"}] * 3)
    assert "cannot be paired by order" in get_command_error("eval", *flags)
    write_json("r.json", [{"answer": "a"}] * 2)
    assert run_eval(capsys, *flags)["all"] == 50


def test_split_field_selects_the_predicted_split(capsys, get_command_error):
    splits = ["train", "train", "test", "test"]
    annotations = [make_annotation(i, ["a"], split=name) for i, name in enumerate(splits)]
    score = run_eval(capsys, *write_eval_inputs(annotations, [(2, "a"), (3, "b")]))
    assert (score["all"], score["questions"]) == (50, 2)
    assert "1 missing" in get_command_error("eval", *write_eval_inputs(annotations, [(2, "a")]))


@pytest.mark.parametrize("other_name", ["augmented", "test", ""])
def test_unknown_split_value_selects_no_rows(get_command_error, other_name):
    splits = ["human", other_name]
    annotations = [make_annotation(i, ["a"], split=name) for i, name in enumerate(splits)]
    assert "1 missing" in get_command_error("eval", *write_eval_inputs(annotations, [(0, "a")]))


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], [1, 2, 1, 2], None])
@pytest.mark.parametrize("predicted_split", ["train", "test"])
def test_one_table_scores_only_the_splits_with_predictions(capsys, ids, predicted_split):
    rows = [{"split": "val", "answer": "b", "prediction": ""} for _ in range(2)]
    rows += [{"split": predicted_split, "answer": "a", "prediction": text} for text in ("a", "")]
    if ids:
        rows = [row | {"question_id": question_id} for row, question_id in zip(rows, ids)]
    score = run_eval(capsys, *make_eval_flags(write_json("a.json", rows), "a.json"))
    assert (score["all"], score["questions"]) == (50, 2)


def write_restarting_ids(**counts):
    """Write annotations whose ids restart in each split, and whose answer is the split's name."""
    rows = [
        make_annotation(index, [name], split=name)
        for name, count in counts.items()
        for index in range(count)
    ]
    return write_json("a.json", rows)


@pytest.mark.parametrize(
    ("counts", "expected_split"),
    [
        ({"train": 2, "test": 2}, "test"),
        ({"train": 3, "val": 2, "test": 4}, "val"),
        ({"train": 2, "test": 1}, "train"),
    ],
)
def test_ids_may_restart_in_each_split(capsys, counts, expected_split):
    results = write_json("r.json", dict.fromkeys("01", expected_split))
    score = run_eval(capsys, *make_eval_flags(results, write_restarting_ids(**counts)))
    assert (score["all"], score["questions"]) == (100, 2)


def test_ambiguous_split_needs_a_split_field_in_the_results(capsys, get_command_error):
    row = {"question_id": 0, "prediction": "val"}
    flags = make_eval_flags(write_json("r.json", [row]), write_restarting_ids(val=1, test=1))
    assert "with a split field" in get_command_error("eval", *flags)
    write_json("r.json", [row | {"split": "val"}])
    assert run_eval(capsys, *flags)["all"] == 100


def test_pairing_by_order_needs_equal_image_ids(capsys, get_command_error):
    annotations = write_text("a.csv", "image_id,answer\n1,a\n1,b\n2,c\n2,d\n")
    results = write_text("r.csv", "image_id,prediction\n1,a\n2,c\n2,d\n1,b\n")
    flags = make_eval_flags(results, annotations)
    assert "row 2 has image 2" in get_command_error("eval", *flags)
    write_text("r.csv", "image_id,prediction\n1,a\n1,b\n2,c\n2,d\n")
    assert run_eval(capsys, *flags)["all"] == 100


def test_disjoint_predictions_print_an_example(capsys):
    annotations = [make_annotation(index, [index]) for index in range(2)]
    run_command("eval", *write_eval_inputs(annotations, enumerate(["teal", "plum"])))
    assert 'question 0 has the prediction "teal" and the answer "0"' in capsys.readouterr().err
    run_command("eval", *write_eval_inputs(annotations, enumerate(["1", "0"])))
    assert "no prediction" not in capsys.readouterr().err
