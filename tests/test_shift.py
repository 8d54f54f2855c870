"""tools.shift splits a data set so that its priors change."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import read_json, run_command, write_features, write_json

from common.datasets.dataset import load_dataset
from tools import shift

SHIFT_COMMAND = ["tools.shift", "--data", "tiny", "--name", "shifted"]


def prepare_source(raw_directory, type_count=5):
    """Prepare "tiny" with `type_count` question types for each answer."""
    annotations = read_json(raw_directory / "train_annotations.json")
    for index, annotation in enumerate(annotations):
        annotation["question_type"] += "." * (index % type_count)
    write_json(raw_directory / "train_annotations.json", annotations)
    run_command("data", "tiny", "--from", raw_directory)


def load_shifted():
    return load_dataset("shifted", Path("data"))


def list_group_keys(split):
    return list(zip(split.question_types, split.typed_annotations.main_answers))


@pytest.mark.parametrize("seed", range(3))
def test_groups_are_disjoint_and_train_covers_test_answers(raw_directory, capsys, seed):
    prepare_source(raw_directory)
    run_command(*SHIFT_COMMAND, "--seed", seed)
    shifted = load_shifted()
    train = shifted.train
    test = shifted.test
    source_ids = load_dataset("tiny", Path("data")).train.ids.tolist()
    assert sorted([*train.ids, *test.ids]) == source_ids
    assert f"shifted: {len(train)} train and {len(test)} test" in capsys.readouterr().out
    assert set(list_group_keys(train)).isdisjoint(list_group_keys(test))
    assert 40 < len(test) < 80
    assert set(test.annotations.main_answers) <= set(train.annotations.main_answers)


def test_dataset_without_movable_groups_is_rejected(raw_directory, get_command_error):
    prepare_source(raw_directory, type_count=1)
    assert "several question types" in get_command_error(*SHIFT_COMMAND)


def test_unshifted_dataset_is_not_overwritten(raw_directory, get_command_error):
    prepare_source(raw_directory)
    run_command(*SHIFT_COMMAND)
    message = get_command_error("tools.shift", "--data", "shifted", "--name", "tiny")
    assert "already prepared" in message


def test_single_answer_default_puts_each_group_in_both_splits(raw_directory):
    annotations = read_json(raw_directory / "train_annotations.json")
    for annotation in annotations:
        annotation["answers"] = annotation["answers"][:1]
    write_json(raw_directory / "train_annotations.json", annotations)
    prepare_source(raw_directory, type_count=2)
    run_command(*SHIFT_COMMAND)
    shifted = load_shifted()
    train_counts = Counter(list_group_keys(shifted.train))
    test_counts = Counter(list_group_keys(shifted.test))
    for key, size in (train_counts + test_counts).items():
        assert abs(min(train_counts[key], test_counts[key]) - 0.1 * size) < 1
    assert len(train_counts & test_counts) >= 10


@pytest.mark.parametrize(("group_size", "expected"), [(1, 0), (2, 0), (3, 0.1), (25, 0.1)])
def test_minority_fraction_holds_for_small_groups(group_size, expected):
    indices = np.arange(2000 * group_size).reshape(-1, group_size)
    groups = dict(enumerate(indices.tolist()))
    minority_indices = shift.sample_minority(groups, 0.1, np.random.RandomState(0))
    assert len(set(minority_indices)) / indices.size == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_stale_dataset_hint_reproduces_the_split(
    raw_directory, get_command_error, monkeypatch, is_legacy
):
    monkeypatch.setattr(shift, "get_default_minority", lambda split: 0.1)
    prepare_source(raw_directory)
    run_command(*SHIFT_COMMAND, "--seed", 3, "--minority", 0 if is_legacy else 0.3)
    if is_legacy:  # release 0.3.0 had no --minority
        with np.load("data/shifted/prepared.npz") as file:
            arrays = dict(file)
        metadata = json.loads(arrays["about"].tobytes())
        metadata |= {"format": 3, "cut": [*SHIFT_COMMAND[1:], "--seed", 3]}
        arrays["about"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        np.savez("data/shifted/prepared.npz", **arrays)
    expected_ids = load_shifted().test.ids.tolist()
    write_features(raw_directory / "features.h5", np.ones((40, 3, 6)))
    run_command("data", "tiny", "--from", raw_directory)
    hint = get_command_error("updn", "--data", "shifted").split("run: python -m ")[1]
    run_command(*hint.split())
    assert load_shifted().test.ids.tolist() == expected_ids
    assert (load_shifted().features.get_by_id("0") == 1).all()
