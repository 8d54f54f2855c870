"""data.py finds the splits among a directory's files, and its errors have hints that work."""

import gzip
import json
import os
import random
import shutil
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    TINY_FLAGS,
    make_tiny_features,
    make_tiny_split,
    read_json,
    run_command,
    write_features,
    write_h5,
    write_json,
)
from raw_files import ROOT, make_json_editor, make_tsv_rows, prepare_and_load, write_zipped_tsv

from common.datasets.dataset import is_prepared, load_dataset
from common.datasets.input_files import list_directory


def encode_json(value, encoding="utf-8"):
    return json.dumps(value).encode(encoding)


def convert_ids(rows, id_type, fields=("question_id", "image_id")):
    return [row | {field: id_type(row[field]) for field in fields} for row in rows]


# Each takes the rows, and "questions" or "annotations".
JSON_ENCODERS = {
    "wrapped": lambda rows, kind: encode_json({"info": {}, kind: rows}),
    "byte order mark and CRLF": lambda rows, _: (
        json.dumps(rows, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "under annotations": lambda rows, _: encode_json({"annotations": rows}),
    "under any key": lambda rows, _: encode_json({"name": "x", "data": rows}),
    "JSON Lines": lambda rows, _: b"\r\n".join(map(encode_json, rows)) + b"\n\n",
    "UTF-16": lambda rows, _: encode_json(rows, "utf-16"),
    "shuffled": lambda rows, kind: encode_json(random.Random(kind).sample(rows, len(rows))),
    "string ids": lambda rows, kind: encode_json(
        convert_ids(rows, str if kind == "annotations" else int)
    ),
    "VQA v2's answer objects": lambda rows, _: encode_json(rows).replace(
        b'"answer_id"', b'"answer_confidence": "yes", "answer_id"'
    ),
    "float ids": lambda rows, _: encode_json(convert_ids(rows, float)),
}


@pytest.mark.parametrize("variant", JSON_ENCODERS)
def test_json_variant_gives_same_dataset(raw_directory, variant):
    expected = prepare_and_load(raw_directory).fingerprint
    for path in raw_directory.glob("*.json"):
        content = JSON_ENCODERS[variant](read_json(path), path.stem.split("_")[1])
        path.unlink()
        path.with_suffix(".json.gz").write_bytes(gzip.compress(content))
    assert prepare_and_load(raw_directory).fingerprint == expected


CORRUPTIONS_BY_MESSAGE = {
    "found no train.csv or train.json among": lambda raw_directory: (
        raw_directory / "train_questions.json"
    ).unlink(),
    "(question_id, image_id, question); add answer to each row": lambda raw_directory: (
        raw_directory / "train_annotations.json"
    ).unlink(),
    "could be the train split; specify the files with --train": lambda raw_directory: shutil.copy(
        raw_directory / "train_questions.json", raw_directory / "train.json"
    ),
    "train_questions.json is truncated": lambda raw_directory: os.truncate(
        raw_directory / "train_questions.json", 3000
    ),
    "2 repeated question ids (such as 2000)": make_json_editor(
        "test_questions.json", lambda rows: rows + rows[:2]
    ),
    "3 missing question ids (such as 2000)": make_json_editor(
        "test_annotations.json", lambda rows: rows[3:]
    ),
    "1 unknown question ids (such as 2000)": make_json_editor(
        "test_questions.json", lambda rows: rows[1:]
    ),
    "65 questions with another image": make_json_editor(
        "test_annotations.json", lambda rows: [row | {"image_id": 99} for row in rows]
    ),
    'row 1: "question" is empty': make_json_editor(
        "test_questions.json", lambda rows: [rows[0] | {"question": None}]
    ),
    "101 answers, not 1 to 100": make_json_editor(
        "test_annotations.json", lambda rows: [rows[0] | {"answers": [1] * 101}]
    ),
    "glove.txt, line 2": lambda raw_directory: (raw_directory / "glove.txt").write_text(
        "dog 1 2 3\nzebra 1 2"
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_invalid_input_is_reported_and_writes_no_dataset(raw_directory, get_command_error, message):
    CORRUPTIONS_BY_MESSAGE[message](raw_directory)
    assert message in get_command_error("data", "tiny", "--from", raw_directory)
    assert not is_prepared("tiny", ROOT)


def merge_annotations(directory):
    """Replace the four files with train.json and test.json, and return the rows by split."""
    rows_by_split = {}
    for split in ("train", "test"):
        paths = [directory / f"{split}_{kind}.json" for kind in ("questions", "annotations")]
        rows_by_split[split] = [q | a for q, a in zip(*map(read_json, paths))]
        write_json(directory / f"{split}.json", rows_by_split[split])
        for path in paths:
            path.unlink()
    return rows_by_split


def write_encrypted_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.tsv", "x")
        archive.infolist()[0].flag_bits |= 1


UNRELATED_FILE_WRITERS = {
    "old/train_annotations.json": lambda path: write_json(path, []),
    "train_ids.json": lambda path: write_json(path, [1]),
    "train_answers.json": lambda path: write_json(path, ["yes"]),
    "train_question_types.json": lambda path: write_json(path, {}),
    "model.h5": lambda path: write_h5(path, weights=[1]),
    "glove6b_init_300d.npy": lambda path: np.save(path, np.ones((2, 300))),
    "private.zip": write_encrypted_zip,
    "broken.zip": lambda path: path.write_bytes(b"PK"),
    "plot.png": Path.touch,
    "dangling.tsv": lambda path: path.symlink_to("nowhere"),
    "loop": lambda path: path.symlink_to(path.parent),
}


@pytest.mark.parametrize("name", UNRELATED_FILE_WRITERS)
def test_unrelated_files_are_ignored(raw_directory, name):
    if sys.platform == "win32" and name in ("dangling.tsv", "loop"):
        pytest.skip("needs symbolic links")
    expected = prepare_and_load(raw_directory, "expected").fingerprint
    merge_annotations(raw_directory)
    (raw_directory / name).parent.mkdir(exist_ok=True)
    UNRELATED_FILE_WRITERS[name](raw_directory / name)
    assert prepare_and_load(raw_directory).fingerprint == expected


def test_flags_specify_files_with_other_names(raw_directory, get_command_error):
    expected = prepare_and_load(raw_directory, "expected").fingerprint
    stems = ["train_questions", "train_annotations", "test_questions", "test_annotations"]
    paths = [
        (raw_directory / f"{stem}.json").rename(raw_directory / f"{i}.json")
        for i, stem in enumerate(stems)
    ]
    write_features(raw_directory / "other.h5", make_tiny_features() + 1)
    message = get_command_error("data", "tiny", "--from", raw_directory)
    assert str(paths[0]) in message and "specify the file with --train" in message
    split_flags = ["--train", *paths[:2], "--test", *paths[2:]]
    run_command("data", "tiny", *split_flags, "--features", raw_directory / "features.h5")
    assert load_dataset("tiny", ROOT).fingerprint == expected


@pytest.mark.parametrize(
    "renames",
    [
        {"question_id": "qid", "image_id": "img_id", "question": "sent"},
        {"answers": "direct_answers"},
    ],
)
def test_missing_field_error_suggests_working_fields_flag(
    raw_directory, get_command_error, renames
):
    expected = prepare_and_load(raw_directory, "expected").fingerprint
    for split, rows in merge_annotations(raw_directory).items():
        renamed = [{renames.get(key, key): value for key, value in row.items()} for row in rows]
        write_json(raw_directory / f"{split}.json", renamed)
    message = get_command_error("data", "tiny", "--from", raw_directory)
    assert "answer_type, question_type" in message
    assert all(name in message for name in renames.values())
    field_names = {key.replace("answers", "answer"): name for key, name in renames.items()}
    required_fields = [field for field in field_names if field != "question_id"]
    assert message.endswith(" ".join(f"{field}=NAME" for field in required_fields))
    arguments = [f"{field}={name}" for field, name in field_names.items()]
    assert prepare_and_load(raw_directory, "tiny", "--fields", *arguments).fingerprint == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fields", "picture=img"], "FIELD=NAME"),
        (["--fields", "image_id=typo"], "has no typo among its fields"),
        (["--fields", "answer_type=typo"], "has no typo among its fields"),
        (["--features", "nowhere.h5"], "nowhere.h5 does not exist"),
        (["--features", "raw", "--encoder", "x"], "with --features"),
    ],
)
def test_invalid_flags_are_rejected(raw_directory, get_command_error, flags, message):
    assert message in get_command_error("data", "tiny", "--from", raw_directory, *flags)


def write_combined_table(directory, field="split", test_value="test"):
    """Replace the question files with all.json, which has a field for the split."""
    rows_by_split = merge_annotations(directory)
    for split in rows_by_split:
        (directory / f"{split}.json").unlink()
    rows = [row | {field: test_value} for row in rows_by_split["test"]]
    rows += [row | {field: "Train"} for row in rows_by_split["train"]]
    return write_json(directory / "all.json", rows)


@pytest.mark.parametrize("flag_names", [[], ["--train"], ["--train", "--test"]])
@pytest.mark.parametrize("test_value", ["test", "validation"])
def test_one_table_is_divided_by_its_split_field(raw_directory, flag_names, test_value):
    expected = prepare_and_load(raw_directory, "expected").fingerprint
    path = write_combined_table(raw_directory, test_value=test_value)
    flags = [argument for name in flag_names for argument in (name, path)]
    assert prepare_and_load(raw_directory, "tiny", *flags).fingerprint == expected


def test_split_field_with_another_name_is_suggested(raw_directory, get_command_error):
    path = write_combined_table(raw_directory, field="partition")
    assert "--fields split=NAME" in get_command_error(
        "data", "x", "--from", raw_directory, "--train", path
    )
    dataset = prepare_and_load(raw_directory, "x", "--train", path, "--fields", "split=partition")
    assert (len(dataset.train), len(dataset.test)) == (200, 65)


def test_unknown_split_value_is_rejected(raw_directory, get_command_error):
    write_combined_table(raw_directory, test_value="ood")
    assert 'row 1: the split is "ood"' in get_command_error("data", "x", "--from", raw_directory)


def test_blank_image_id_is_skipped_on_request(raw_directory, get_command_error):
    blank_first_row = make_json_editor(
        "test_questions.json", lambda rows: [rows[0] | {"image_id": None}, *rows[1:]]
    )
    blank_first_row(raw_directory)
    assert "--skip-missing" in get_command_error("data", "tiny", "--from", raw_directory)
    dataset = prepare_and_load(raw_directory, "tiny", "--skip-missing")
    assert (len(dataset.test), dataset.metadata["skipped"]) == (64, {"test": 1})


def test_val_file_is_a_third_split(raw_directory):
    rows = [q | a for q, a in zip(*make_tiny_split(range(300, 330)))]
    write_json(raw_directory / "val.json", rows)
    assert len(prepare_and_load(raw_directory).val) == 30
    assert (
        len(
            prepare_and_load(raw_directory, "tiny", "--val", write_json("other.json", rows[:9])).val
        )
        == 9
    )
    run_command("updn", *TINY_FLAGS, "--out", "out")
    assert read_json("out/metrics.json")["val"]["questions"] == 9


def test_unannotated_test_split_alone_is_prepared(raw_directory):
    run_command(
        "data", "x", "--test", raw_directory / "test_questions.json", "--features", raw_directory
    )
    dataset = load_dataset("x", ROOT)
    assert (len(dataset.train), len(dataset.test), dataset.test.annotations) == (0, 65, None)


def test_misnamed_train_file_is_not_mistaken_for_a_test_only_dataset(
    raw_directory, get_command_error
):
    merge_annotations(raw_directory)
    (raw_directory / "train.json").rename(raw_directory / "training.json")
    assert "only a test split, specify its file with --test" in get_command_error(
        "data", "x", "--from", raw_directory
    )
    assert (
        len(prepare_and_load(raw_directory, "x", "--test", raw_directory / "test.json").train) == 0
    )


def test_extracted_copy_replaces_archive_but_subdirectory_copy_is_ambiguous(
    raw_directory, get_command_error
):
    path = raw_directory / "test_questions.json"
    path.with_suffix(".json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert len(prepare_and_load(raw_directory).test) == 65
    (raw_directory / "old").mkdir()
    write_json(path.rename(raw_directory / "old" / path.name), [])
    assert "specify the files with --test" in get_command_error(
        "data", "tiny", "--from", raw_directory
    )


def test_zip_members_are_read_in_linear_time(tmp_path):
    with zipfile.ZipFile("many.zip", "w") as archive:
        for index in range(5000):
            archive.writestr(f"{index}.bin", str(index))

    def read_number(file):
        with file.open() as stream:
            return int(stream.read())

    start = time.process_time()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_number, list_directory(tmp_path, {}))) == list(range(5000))
    assert time.process_time() - start < 10  # reopening the archive per member takes minutes


def test_corrupt_bytes_never_cause_a_traceback(raw_directory):
    rng = random.Random(0)
    write_zipped_tsv(raw_directory, make_tsv_rows())
    (raw_directory / "features.h5").unlink()
    for path in [raw_directory / "f.zip", raw_directory / "test_annotations.json"] * 15:
        content = path.read_bytes()
        is_anywhere = rng.random() < 0.5
        offset = rng.randrange(len(content)) if is_anywhere else len(content) - rng.randrange(150)
        path.write_bytes(content[:offset] + rng.randbytes(3) + content[offset + 3 :])
        try:
            assert len(prepare_and_load(raw_directory).test) == 65
        except SystemExit as error:
            assert error.code.startswith("error: ") and "\n" not in error.code
        path.write_bytes(content)
