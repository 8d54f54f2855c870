"""Prepared data: detecting changed inputs, reusing conversions, and opening format 1."""

import os
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    IMAGE_COUNT,
    REPO,
    make_tiny_features,
    read_json,
    run_command,
    write_features,
    write_json,
    write_raw_files,
)
from raw_files import (
    ROOT,
    list_converted_features,
    make_json_editor,
    make_tsv_rows,
    parse_suggested_flag,
    prepare_and_load,
    write_tsv,
)

import eval as metric
from common.datasets import features, store
from common.datasets.dataset import load_dataset
from common.errors import InputError
from common.storage import digests
from common.storage.files import lock_directory


def get_load_error(root=ROOT):
    with pytest.raises(InputError) as error:
        load_dataset("tiny", root)
    return str(error.value)


def test_finished_conversion_is_reused_after_an_error(raw_directory, get_command_error):
    write_tsv(raw_directory, make_tsv_rows()[:20])
    second_half = b"".join(make_tsv_rows()[20:])
    (raw_directory / "g.tsv").write_bytes(second_half[:-20])
    get_command_error("data", "tiny", "--from", raw_directory)
    (converted_path,) = list_converted_features()
    modification_time = converted_path.stat().st_mtime_ns
    (raw_directory / "g.tsv").write_bytes(second_half)
    assert len(prepare_and_load(raw_directory).features.index_by_id) == IMAGE_COUNT
    assert converted_path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("name", ["features.h5", "train_annotations.json"])
def test_changed_input_file_invalidates_dataset(raw_directory, name):
    original_fingerprint = prepare_and_load(raw_directory).fingerprint
    if name == "features.h5":
        write_features(raw_directory / name, make_tiny_features() + 1)
    else:
        (raw_directory / name).write_text((raw_directory / name).read_text().replace("red", "tan"))
    os.utime(raw_directory / name, (1, 1))
    assert f"{name} has changed since it was prepared; run:" in get_load_error()
    assert prepare_and_load(raw_directory).fingerprint != original_fingerprint
    assert len(list((ROOT / features.FEATURES_DIRECTORY).iterdir())) == 1


def test_input_files_may_be_inside_root_and_deleted(raw_directory):
    ROOT.mkdir()
    prepare_and_load(raw_directory.rename(ROOT / "tiny"))
    for path in [*(ROOT / "tiny").glob("*.json"), ROOT / "tiny" / "features.h5"]:
        path.unlink()
    assert len(load_dataset("tiny", ROOT).train) == 200


@pytest.mark.parametrize("pattern", ["tiny/prepared.npz", "*/*/features.npy", "*/*/index.json"])
def test_truncated_store_is_rejected_and_rebuilt(raw_directory, pattern):
    prepare_and_load(raw_directory)
    (path,) = ROOT.glob(pattern)
    path.write_bytes(path.read_bytes()[:200])
    assert "truncated" in get_load_error()
    assert len(prepare_and_load(raw_directory).features.index_by_id) == IMAGE_COUNT


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_retargeted_symlink_counts_as_changed(raw_directory, tmp_path):
    link = raw_directory / "features.h5"
    link.symlink_to(link.rename(tmp_path / "first.h5"))
    prepare_and_load(raw_directory)
    write_features(tmp_path / "second.h5", make_tiny_features() + 1)
    link.unlink()
    link.symlink_to(tmp_path / "second.h5")
    assert "has changed" in get_load_error()


def test_new_modification_times_cause_one_rehash(raw_directory, monkeypatch):
    expected = prepare_and_load(raw_directory).fingerprint
    for path in raw_directory.iterdir():
        os.utime(path, (1, 1))
    assert load_dataset("tiny", ROOT).fingerprint == expected
    monkeypatch.delattr(digests, "_compute_digest")
    assert load_dataset("tiny", ROOT).fingerprint == expected


@pytest.mark.parametrize(
    ("relocate", "subdirectory", "input_parent"),
    [
        (shutil.move, "", "second"),
        (shutil.copytree, "", "second"),
        (shutil.copytree, "data", "first"),
    ],
)
def test_changes_are_detected_after_relocation(tmp_path, relocate, subdirectory, input_parent):
    Path("first").mkdir()
    write_raw_files(tmp_path / "first/raw")
    run_command("data", "tiny", "--from", tmp_path / "first/raw", "--root", "first/data")
    relocate(Path("first", subdirectory), Path("second", subdirectory))
    root = Path("second/data")
    assert len(load_dataset("tiny", root).test) == 65
    input_directory = tmp_path / input_parent / "raw"
    write_features(input_directory / "features.h5", make_tiny_features() + 1)
    message = get_load_error(root)
    assert f"{input_directory / 'features.h5'} has changed" in message
    assert message.count(str(input_directory)) == 2  # also in the suggested command


def test_features_flag_reuses_conversions_of_deleted_files(raw_directory, get_command_error):
    write_tsv(raw_directory, make_tsv_rows()[:20])
    (raw_directory / "g.tsv").write_bytes(b"".join(make_tsv_rows()[10:]))
    expected_checksum = prepare_and_load(raw_directory).features.checksum
    replace_questions = make_json_editor(
        "test_questions.json", lambda rows: [row | {"question": "New?"} for row in rows]
    )
    replace_questions(raw_directory)
    for name in ("f.tsv", "g.tsv"):
        (raw_directory / name).unlink()
    flags = parse_suggested_flag(
        get_command_error("data", "tiny", "--from", raw_directory), "--features"
    )
    dataset = prepare_and_load(raw_directory, "tiny", *flags)
    assert (dataset.features.checksum, dataset.test.questions[0]) == (expected_checksum, "New?")
    assert len(list_converted_features()) == 2


def test_new_features_replace_previous_conversion(raw_directory):
    prepare_and_load(raw_directory)
    write_tsv(raw_directory, make_tsv_rows(features=np.ones((IMAGE_COUNT, 3, 6))))
    assert (prepare_and_load(raw_directory).features.get_by_id("0") == 1).all()
    assert len(list_converted_features()) == 1


def test_unused_conversion_is_removed_only_after_retention_period(raw_directory, get_command_error):
    prepare_and_load(raw_directory, "deleted")
    (expired_path,) = list_converted_features()
    shutil.rmtree(ROOT / "deleted")
    write_tsv(raw_directory, make_tsv_rows()[1:])
    get_command_error("data", "unfinished", "--from", raw_directory)
    write_tsv(raw_directory, make_tsv_rows())
    os.utime(expired_path.parent, (1, 1))
    prepare_and_load(raw_directory)
    assert len(list_converted_features()) == 2
    assert not expired_path.exists()


def test_unreadable_dataset_prevents_removal_of_conversions(raw_directory):
    prepare_and_load(raw_directory, "corrupt")
    (ROOT / "corrupt" / store.PREPARED_FILE).write_bytes(b"")
    write_tsv(raw_directory, make_tsv_rows())
    prepare_and_load(raw_directory)
    assert len(list_converted_features()) == 2


def test_later_format_is_rejected(raw_directory, monkeypatch):
    prepare_and_load(raw_directory)
    monkeypatch.setattr(store, "FORMAT_VERSION", 1)
    assert "later release" in get_load_error()


@pytest.fixture
def format_1_dataset(raw_directory):
    """Extract release 0.1.0's prepared data, and record `raw`/features.h5 as its source."""
    with zipfile.ZipFile(REPO / "tests/format1.zip") as archive:
        members = [name for name in archive.namelist() if name.startswith("data/")]
        archive.extractall(members=members)
    (index_path,) = ROOT.glob("_features/*/index.json")
    status = (raw_directory / "features.h5").stat()
    sources = {str(raw_directory / "features.h5"): [status.st_size, status.st_mtime_ns]}
    write_json(index_path, read_json(index_path) | {"sources": sources})


@pytest.mark.parametrize(
    ("name", "normalizers"),
    [
        ("tiny", metric.LENIENT_NORMALIZERS),
        ("slake-cp", metric.LENIENT_NORMALIZERS),
        ("minicp", metric.OFFICIAL_NORMALIZERS),
        ("v2", metric.OFFICIAL_NORMALIZERS),
    ],
)
def test_format_1_keeps_its_fingerprint(format_1_dataset, name, normalizers):
    (ROOT / "tiny").rename(ROOT / name)
    dataset = load_dataset(name, ROOT)
    assert dataset.fingerprint == "7c749ea27c1e5820-1161e577fb-9"
    assert dataset.test.annotations.normalizers is normalizers
    assert (dataset.scale, dataset.val) == (1, None)


def test_same_content_prepared_again_has_format_1_fingerprint(format_1_dataset, raw_directory):
    original = load_dataset("tiny", ROOT)
    for split in (original.train, original.test):
        annotations = split.annotations
        masks = annotations.subset_masks
        columns = {
            "question_id": split.ids,
            "image_id": split.image_ids,
            "question": split.questions,
            "answers": annotations.references,
            "multiple_choice_answer": annotations.main_answers,
            "question_type": annotations.question_types,
            "answer_type": np.select(list(masks.values()), list(masks), ""),
        }
        rows = [dict(zip(columns, cells)) for cells in zip(*columns.values())]
        write_json(raw_directory / f"{split.name}_questions.json", rows)
        (raw_directory / f"{split.name}_annotations.json").unlink()
    dataset = prepare_and_load(raw_directory, "new", "--min-count", 9, "--scale", 1)
    assert dataset.fingerprint == original.fingerprint


def test_format_1_compares_modification_times_until_prepared_again(format_1_dataset, raw_directory):
    os.utime(raw_directory / "features.h5", (1, 1))
    assert "features.h5 has changed" in get_load_error()
    (raw_directory / "features.h5").unlink()
    dataset = prepare_and_load(raw_directory, "tiny", "--features", ROOT / "tiny")
    assert len(dataset.features.index_by_id) == IMAGE_COUNT


def test_second_preparation_waits_for_lock_and_says_so(raw_directory, capsys):
    with ThreadPoolExecutor() as pool:
        with lock_directory(ROOT, wait=False):
            future = pool.submit(prepare_and_load, raw_directory)
            output = ""
            while "waiting for another" not in output and not future.done():
                output += capsys.readouterr().out
            assert not future.done()
        assert len(future.result().test) == 65
