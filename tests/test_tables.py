"""Every table format gives the same data and score, and written cells stay text."""

import csv
import gzip
import io
import json
import random
import re
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import REPO, write_features, write_json
from eval_helpers import make_eval_flags, read_csv_rows, run_eval, write_text
from raw_files import prepare_and_load

from common.datasets import tables
from common.datasets.csv_files import escape_cell, unescape_cell
from common.datasets.input_files import InputFile
from common.errors import InputError

ROWS = [
    {"question_id": 7, "image_id": 0, "question": 'Is it "wet", or; ü?', "answer": "yes"},
    {"question_id": 8, "image_id": 1, "question": "How\nmany?", "answer": 2},
    {"question_id": 9, "image_id": 2, "question": "Which code?", "answer": "007"},
]
# A spreadsheet computes or rewrites each of these.
REWRITTEN_TEXTS = [
    *"=1+1 +1 -1 @SUM(A1) \uff1d1 1e5 1.10 2.00 10% $5 TRUE false MAR1 3/4 1-2 007 1,000".split(),
    *[
        "\t=1",
        "\n=1",
        " =1",
        "\xa0=1",
        "may 5",
        "10:30 am",
        "(5)",
        "1" * 12,
        "#REF!",
        "'=1",
        "'tis",
    ],
]
PLAIN_TEXTS = ["red", "2", "0", "t-shirt", "2 dogs", "Is there 1 cat?", 'a "b", c', "猫", "none"]
INNER_FORMULAS = ["x;=1+1;y", "x\t=1", "x,@y", 'x;"=1";', "x\n-1", "x;'=1", "x|+1"]
TEXTS = [*REWRITTEN_TEXTS, *PLAIN_TEXTS, *INNER_FORMULAS, "null", "nan", "2,5", "[x]"]
PADDED_TEXTS = [" red", "red ", "\tred\n", " 2 "]


def format_csv(rows, prefix="", encoding="utf-8", **dialect):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return (prefix + stream.getvalue()).encode(encoding)


def write_input_directory(content, suffix):
    """Write `content` as both train and test into a new directory."""
    directory = Path(tempfile.mkdtemp(dir="."))
    write_features(directory / "features.h5")
    for split in ("train", "test"):
        (directory / f"{split}{suffix}").write_bytes(content)
    return directory


def prepare_rows(rows, name="tiny"):
    return prepare_and_load(write_input_directory(json.dumps(rows).encode(), ".json"), name)


TITLE_CASE_ROWS = [{f" {k.title().replace('_', ' ')}": v for k, v in row.items()} for row in ROWS]
PANDAS_ROWS = [{"": 0, **row, "question_id": 1.0 * row["question_id"]} for row in ROWS]
CSV_VARIANTS = {
    "commas": format_csv(ROWS),
    "semicolons and byte order mark": format_csv(ROWS, encoding="utf-8-sig", delimiter=";"),
    "tabs in UTF-16": format_csv(ROWS, encoding="utf-16", delimiter="\t"),
    "title and empty rows": format_csv(ROWS, "sep=,\nMy questions,,,\n\n") + b",,,\r\n",
    "title with delimiters": format_csv(ROWS, "Export, January; 2026\nAuthor,me,,\n"),
    "delimiter line": format_csv(ROWS, "sep=|\r\n", delimiter="|"),
    "quoted, with spaces": format_csv(ROWS, quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "carriage returns": format_csv(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "repeated header": format_csv(ROWS[:1]) + format_csv(ROWS[1:]),
    "title case": format_csv(TITLE_CASE_ROWS),
    "pandas": format_csv([row | {"image_id": 1.0 * row["image_id"]} for row in PANDAS_ROWS]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_same_dataset_as_json(variant):
    dataset = prepare_and_load(write_input_directory(CSV_VARIANTS[variant], ".csv"))
    assert dataset.fingerprint == prepare_rows(ROWS, "expected").fingerprint


def write_all_formats(stem, rows):
    contents = {
        ".json": json.dumps(rows).encode(),
        ".jsonl": "\n".join(map(json.dumps, rows)).encode(),
        ".csv": format_csv(rows),
        "-excel.csv": format_csv(rows, "Sheet, 1\r\n", "utf-8-sig", delimiter=";"),
        ".tsv": format_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
        ".txt": format_csv(rows, encoding="utf-16", delimiter="\t"),
    }
    for suffix, content in contents.items():
        Path(stem + suffix).write_bytes(content)
    return [stem + suffix for suffix in contents]


def sample_annotations_and_results(rng):
    scalars = [*TEXTS, *PADDED_TEXTS, 2, 2.0, 2.5, True, None, float("nan")]
    annotations = []
    results = []
    for index in range(40):
        question_id = rng.choice([index, f"q{index}", f"0{index}", 10**17 + index])
        references = rng.choices(rng.sample(TEXTS, 2), k=rng.choice([1, 3, 10]))
        answer = rng.choice([references, rng.choice(scalars)])
        correct = rng.choice(references) if answer is references else answer
        prediction = rng.choice([correct, correct, [correct], rng.choice(scalars)])
        if isinstance(prediction, str):
            prediction = rng.choice(["{}", " {}", "{} ", "\t{}\n"]).format(prediction)
        if prediction != prediction or str(prediction) == "[nan]":
            prediction = None
        annotations.append({"question_id": question_id, "answer": answer})
        results.append({"question_id": question_id, "prediction": prediction})
    return annotations, results


@pytest.mark.parametrize("seed", range(5))
def test_score_is_equal_in_every_format(capsys, seed):
    annotations, results = sample_annotations_and_results(random.Random(seed))
    scores = [
        run_eval(capsys, *make_eval_flags(results_path, annotations_path))
        for annotations_path in write_all_formats("a", annotations)
        for results_path in write_all_formats("r", results)
    ]
    assert len({(score["all"], score["questions"]) for score in scores}) == 1
    assert 40 < scores[0]["all"] < 100


@pytest.mark.parametrize("seed", range(5))
def test_out_has_no_formula_under_any_delimiter_and_reads_back(capsys, seed):
    annotations, results = sample_annotations_and_results(random.Random(seed))
    flags = make_eval_flags(write_json("r.json", results), write_json("a.json", annotations))
    score = run_eval(capsys, *flags, "--out", "o.csv")
    text = Path("o.csv").read_bytes().decode("utf-8-sig")
    for delimiter in ",;\t|":
        for cells in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter):
            assert not [cell for cell in cells if re.match(r"\s*[-+=@\uff1d]", cell)]
    rows = read_csv_rows("o.csv")
    question_scores = [float(row["score"]) for row in rows if row["score"]]
    assert np.mean(question_scores) == pytest.approx(score["all"], abs=0.05)
    for path in ("o.csv", *write_all_formats("resaved", rows)[2:]):
        assert run_eval(capsys, *make_eval_flags(path, "a.json")) == score


@pytest.mark.parametrize("seed", range(3))
def test_exact_match_score_is_equal_in_every_format_and_reads_back(capsys, seed):
    rng = random.Random(seed)
    gqa_rows = {
        str(index): {"imageId": "n1", "question": "What?", "answer": rng.choice(PADDED_TEXTS[:3])}
        for index in range(8)
    }
    annotations = write_json("a.json", gqa_rows)
    results = [
        {"question_id": f" {index}", "prediction": text}
        for index, text in enumerate(rng.sample(PADDED_TEXTS * 2, 8))
    ]
    for path in write_all_formats("r", results):
        assert run_eval(capsys, *make_eval_flags(path, annotations), "--out", "o.csv")["all"] == 75
        assert run_eval(capsys, *make_eval_flags("o.csv", annotations))["all"] == 75


@pytest.mark.parametrize("cell", ["[2014, 2016]", ["red", "pink"], "('a', 'b')", {"x": 1}, [[1]]])
def test_list_prediction_is_rejected_in_every_format_until_nested(capsys, get_command_error, cell):
    def write_files(value):
        rows = [{"question_id": 1, "answer": value}]
        return write_all_formats("r", rows)

    annotations = write_json("a.json", [{"question_id": 1, "answer": [str(cell)]}])
    for path in write_files(cell):
        assert 'such as ["[1, 2]"]' in get_command_error(
            "eval", *make_eval_flags(path, annotations)
        )
    for path in write_files([str(cell)]):
        assert run_eval(capsys, *make_eval_flags(path, annotations), "--out", "o.csv")["all"] == 100
    assert run_eval(capsys, *make_eval_flags("o.csv", annotations))["all"] == 100


@pytest.mark.parametrize(
    "cell", ["(1, 2)", "{1, 2}", "[1], [2]", "('a',)", "['a', '']", "{'answer': 'a'}", "[2.0]"]
)
def test_prediction_equal_to_its_reference_cell_is_correct(capsys, cell):
    path = write_json("a.json", [{"answer": cell, "prediction": cell}])
    assert run_eval(capsys, *make_eval_flags(path, path))["all"] == 100


@pytest.mark.parametrize("blank", [None, "", "NaN", []])
def test_blank_answers_cell_falls_back_to_answer(capsys, blank):
    rows = [
        {"question_id": 1, "answers": ["red"], "answer": ""},
        {"question_id": 2, "answers": blank, "answer": "blue"},
    ]
    results = write_json("r.json", {"1": "red", "2": "pink"})
    for path in write_all_formats("a", rows):
        assert run_eval(capsys, *make_eval_flags(results, path))["all"] == 50
        score = run_eval(capsys, *make_eval_flags(path, path), "--fields", "prediction=answer")
        assert (score["all"], score["blank"]) == (0, 1)


def test_escaping_marks_exactly_the_rewritten_texts():
    assert [escape_cell(text) for text in REWRITTEN_TEXTS if text[0] not in "\t\n"] == [
        f"'{text}" for text in REWRITTEN_TEXTS if text[0] not in "\t\n"
    ]
    assert list(map(escape_cell, PLAIN_TEXTS)) == PLAIN_TEXTS


def test_escaping_is_reversible():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices("'\"=-;,\t\n 1e.x#", k=rng.randint(0, 6)))
        assert unescape_cell(escape_cell(text)) == text


@pytest.mark.parametrize(
    ("reference", "prediction"),
    [
        (2, 2.0),
        (2.0, "2.0"),
        ("2.0", 2),
        ("0.5", 0.5),
        (2.5, "2,5"),
        ("True", True),
        ("a", ["a"]),
        ("a", "['a']"),
        (["2"] * 10, "2.0"),
        (["2.0"] * 10, "2.0"),
    ],
)
def test_equal_values_match_whatever_their_type(capsys, reference, prediction):
    annotations = [{"question_id": 1, "answer": reference}, {"question_id": 2, "answer": "x"}]
    results = [{"question_id": 1.0, "answer": prediction}, {"question_id": "2.0", "answer": None}]
    flags = make_eval_flags(write_json("r.json", results), write_json("a.json", annotations))
    assert run_eval(capsys, *flags)["all"] == 50


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(marker, ("",)) for marker in ("null", "NULL", "NaN", "#N/A", "[]")],
        ("none", ("none",)),
        ("n/a", ("n/a",)),
        ("2.0", ("2.0",)),
        ("[unanswerable]", ("[unanswerable]",)),
        ("[2, 3]", ("2", "3")),
        ("['null']", ("null",)),
        ('["a", "it\'s"]', ("a", "it's")),
        ("['a' \"it's\"\n 'b c']", ("a", "it's", "b c")),  # NumPy's format
        ("('red', 'pink')", ("red", "pink")),
        ("(2, 3)", ("(2, 3)",)),
        ("[np.str_('red'), np.str_('np.str_(')]", ("red", "np.str_(")),
        ("[np.int64(2), np.float32(2.5)]", ("2", "2.5")),
        ("[{'answer': 'a', 'answer_id': 1}, {'answer': 'b'}]", ("a", "b")),
    ],
)
def test_answer_cell_is_converted_alike_in_csv_and_json(cell, expected):
    rows = [ROWS[0] | {"answer": cell}, ROWS[1]]
    from_csv = prepare_and_load(write_input_directory(format_csv(rows), ".csv"), "from-csv")
    assert from_csv.test.annotations.references[0] == expected
    assert from_csv.fingerprint == prepare_rows(rows).fingerprint


@pytest.mark.parametrize(
    ("value", "text"), [(2.0, "2"), (0.5, "0.5"), (True, "true"), (0, "0"), ("2.0", "2.0")]
)
def test_every_field_has_the_same_conversion(value, text):
    fields = ("answer", "multiple_choice_answer", "answer_type", "question_type")
    rows = [ROWS[0] | dict.fromkeys(fields, value), ROWS[1] | dict.fromkeys(fields[1:], np.nan)]
    annotations = prepare_rows(rows).test.typed_annotations
    assert annotations.main_answers.tolist() == [text, "2"]
    assert annotations.references.tolist() == [(text,), ("2",)]
    assert list(annotations.subset_masks)[3:] == [text]
    assert annotations.question_types.tolist() == [text, "how many"]


def test_rows_are_keyed_by_id_or_numbered():
    rows = [{key: value for key, value in row.items() if key != "question_id"} for row in ROWS]
    for content, ids in ((dict(zip("abc", rows)), list("abc")), (rows, [0, 1, 2])):
        test = prepare_rows(content).test
        assert test.ids.tolist() == ids
        assert test.annotations.main_answers.tolist() == ["yes", "2", "007"]


@pytest.mark.parametrize(("name", "flags"), [("split", []), ("fold", ["--fields", "split=fold"])])
def test_split_file_with_several_splits_is_rejected(get_command_error, name, flags):
    rows = [row | {name: value} for row, value in zip(ROWS, ["train", "val", "test"])]
    directory = write_input_directory(format_csv(rows), ".csv")
    message = get_command_error("data", "x", "--from", directory, *flags)
    assert "train.csv is read as one split, but its split field has test, train, val" in message


@pytest.mark.parametrize(
    ("name", "values"), [("split", ["val"] * 3), ("coco_split", ["train", "val", "val"])]
)
def test_published_split_fields_are_accepted(name, values):
    rows = [row | {name: value} for row, value in zip(ROWS, values)]
    assert prepare_rows(rows).fingerprint == prepare_rows(ROWS, "expected").fingerprint


NESTED_QUESTIONS = {"images": [{"image_id": 0, "pairs": [{"question": "Is it?", "answer": "a"}]}]}


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (b"PAR1\xff\0", ".parquet"),
        (b"0|Is it?|yes\n", ".txt"),
        (b"0|Is it?|yes\n", ".csv"),
        (b'[["Is it?", "yes", 0]]', ".json"),
        (json.dumps([ROWS[0] | {"answer": {"yes": 1}}]).encode(), ".json"),
        (json.dumps({key: {"0": value} for key, value in ROWS[0].items()}).encode(), ".json"),
        (json.dumps(NESTED_QUESTIONS).encode(), ".json"),
        (format_csv([ROWS[0] | {"answer": {"yes": 1}}]), ".csv"),
        (format_csv([ROWS[0] | {"answer": "['a', open('f', 'w')]"}]), ".csv"),
        (format_csv([ROWS[0] | {"answer": "array(['a', 'b'], dtype=object)"}]), ".csv"),
        (format_csv([ROWS[0] | {"answer": "[nan, 'a']"}]), ".csv"),
    ],
)
def test_unsupported_shape_suggests_only_conversion(get_command_error, content, suffix):
    directory = write_input_directory(content, suffix)
    file_flags = ["--train", directory / f"train{suffix}", "--test", directory / f"test{suffix}"]
    for flags in ([], file_flags):
        message = get_command_error("data", "x", "--from", directory, *flags)
        assert '"Other shapes" in docs/data.md' in message
        assert "truncated" not in message and "--fields" not in message


def test_documented_conversion_flattens_nested_rows():
    for split in ("train", "test"):
        pairs = [{"q": f"Is it {split}?", "a": "yes"}, {"q": "How many?", "a": 2}]
        write_json(f"{split}.json", [{"id": 3, "pairs": pairs}])
        Path(f"{split}.txt").touch()
    page = (REPO / "docs/data.md").read_text(encoding="utf-8")
    recipe = re.search(r"## Other shapes.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(recipe.replace("# Nested: ", ""), {})
    write_features("features.h5")
    dataset = prepare_and_load(".", "x", "--train", "train.jsonl", "--test", "test.jsonl")
    assert dataset.test.questions.tolist() == ["Is it test?", "How many?"]


def test_unquoted_delimiter_is_rejected_and_quoting_fixes_it(get_command_error):
    template = "image_id,question,answer\n0,{},red\n"
    directory = write_input_directory(template.format('"Red", or blue?').encode(), ".csv")
    assert "line 2: it has more cells" in get_command_error("data", "x", "--from", directory)
    directory = write_input_directory(template.format('"""Red"", or blue?"').encode(), ".csv")
    assert prepare_and_load(directory).test.questions.tolist() == ['"Red", or blue?']


def test_truncated_last_row_is_rejected(get_command_error):
    directory = write_input_directory(b"image_id,question,answer\n0,Is it?,a\n1,Is", ".csv")
    assert "too few cells (2 of 3)" in get_command_error("data", "x", "--from", directory)


def test_tsv_header_with_commas_is_split_at_tabs(capsys):
    table = write_text("o.tsv", "truth, short\tguess, short\na, b\ta, b\n")
    fields = ["--fields", "answer=truth, short", "prediction=guess, short"]
    assert run_eval(capsys, *make_eval_flags(table, table), *fields)["all"] == 100


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_small_json_file_allocates_little_memory():
    file = InputFile(write_json("a.json", [1]))
    assert measure_peak_bytes(lambda: tables.read_json(file)) < 2**23


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.zip"])
def test_oversized_table_is_rejected_without_loading_it(monkeypatch, name):
    monkeypatch.setattr(tables, "MAX_BYTES", 2**23)
    content = b" " * (2**23 + 1)
    Path("a.json").write_bytes(content)
    Path("a.json.gz").write_bytes(gzip.compress(content, 1))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.json")

    def read_file():
        with pytest.raises(InputError, match="over the limit"):
            tables.read_json(InputFile(Path(name), "a.json" if name == "a.zip" else ""))

    assert measure_peak_bytes(read_file) < 2**21


def test_one_long_answer_list_adds_only_the_stored_padding():
    rows = [{"image_id": 0, "question": "Is it?", "answers": ["a"]}] * 3000
    prepare_rows(rows[:1], "warmup")
    baseline = measure_peak_bytes(lambda: prepare_rows(rows, "short"))
    long_row = rows[0] | {"answers": ["a"] * 100}
    peak = measure_peak_bytes(lambda: prepare_rows([*rows, long_row], "long"))
    assert peak - baseline < 8 * 100 * 2 * len(rows)  # a padded object array alone would take this
