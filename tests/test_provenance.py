"""A model is not scored on its training questions, nor run on differently extracted features."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    TINY_FLAGS,
    are_state_dicts_equal,
    load_weights,
    make_tiny_features,
    read_json,
    run_command,
    write_features,
    write_h5,
    write_json,
    write_raw_files,
)

from common.datasets import benchmarks
from common.evaluation.feature_statistics import compute_statistics, describe_difference

FILE_KINDS = ("questions", "annotations")
FORMAT_4_KEYS = ("probe_norms", "feature_statistics", "feature_checksum")
FORMAT_2_KEYS = ("probes", "trained", "contents")
CHANNEL_MEANS = np.geomspace(0.1, 4, 12)


def copy_training_questions_to_test(directory, count):
    """The copies have new ids, and differ in case and punctuation."""
    for kind in FILE_KINDS:
        copies = read_json(directory / f"train_{kind}.json")[:count]
        for entry in copies:
            entry["question_id"] += 5000
            if "question" in entry:
                entry["question"] = entry["question"].upper().removesuffix("?")
        test_path = directory / f"test_{kind}.json"
        write_json(test_path, read_json(test_path) + copies)


def resplit_files(directory, split_entries):
    """`split_entries` maps the train and test entries to new ones."""
    for kind in FILE_KINDS:
        paths = [directory / f"{split}_{kind}.json" for split in ("train", "test")]
        for path, entries in zip(paths, split_entries(*map(read_json, paths))):
            write_json(path, entries)


def register_tiny_as_benchmark(monkeypatch):
    question_files = benchmarks.BENCHMARKS["minicp"].question_files
    benchmark = benchmarks.Benchmark(question_files=question_files)
    monkeypatch.setitem(benchmarks.BENCHMARKS, "tiny", benchmark)


def save_without_keys(source, destination, keys):
    content = torch.load(source, weights_only=True)
    torch.save({key: value for key, value in content.items() if key not in keys}, destination)


def get_eval_score(capsys, *arguments):
    capsys.readouterr()
    run_command("eval", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def test_trained_on_questions_are_excluded_from_scores(raw_directory, capsys):
    copy_training_questions_to_test(raw_directory, 5)
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--out", "first")
    assert "tiny test: 5 questions that the model trained on" in capsys.readouterr().out
    run_command("tds", "--ckpt", "first", "--bs", 16, "--out", "out")
    metrics = read_json("out/metrics.json")
    assert metrics["before"]["questions"] == 65
    assert metrics["test"]["questions"] == 65


def test_resplit_under_another_name_scores_only_unseen_questions(ckpt, raw_directory):
    resplit_files(raw_directory, lambda train, test: (test, train))
    run_command("data", "other", "--from", raw_directory, "--root", "here")
    run_command("tds", "--ckpt", ckpt, "--data", "other", "--root", "here", "--out", "out")
    score = read_json("out/metrics.json")["test"]
    assert score["questions"] == 20  # the model's held-out questions
    assert score["trained_on"] == 180


def test_resplit_benchmark_excludes_trained_on_questions(
    ckpt, raw_directory, monkeypatch, get_command_error
):
    resplit_files(raw_directory, lambda train, test: (train[:100] + test, train[100:]))
    run_command("data", "tiny", "--from", raw_directory, "--root", "here")
    register_tiny_as_benchmark(monkeypatch)
    run_command("baselines.adjust", "--ckpt", ckpt, "--root", "here", "--out", "out")
    assert read_json("out/metrics.json")["test"]["trained_on"] > 80
    save_without_keys(ckpt, "old.pt", ["trained"])
    assert "split differently" in get_command_error("eval", "--ckpt", "old.pt", "--root", "here")


def test_heldout_results_file_gets_the_run_score(ckpt, capsys):
    split_flags = ["--split", "heldout"]
    run_command("baselines.adjust", "--ckpt", ckpt, "--tau", 0, *split_flags, "--out", "out")
    score = get_eval_score(capsys, "--results", "out/results.json", "--data", "tiny", *split_flags)
    assert score["all"] == pytest.approx(read_json("out/metrics.json")["before"]["all"])


@pytest.mark.parametrize(("training_data", "expected_count"), [("tiny", 70), ("other", 65)])
def test_benchmark_test_split_stays_complete_for_its_own_models(
    raw_directory, monkeypatch, training_data, expected_count
):
    copy_training_questions_to_test(raw_directory, 5)
    for name in ("tiny", "other"):
        run_command("data", name, "--from", raw_directory)
    register_tiny_as_benchmark(monkeypatch)
    run_command("updn", *TINY_FLAGS, "--data", training_data, "--out", "source")
    run_command("baselines.adjust", "--ckpt", "source", "--data", "tiny", "--out", "out")
    assert read_json("out/metrics.json")["test"]["questions"] == expected_count


def test_fully_trained_on_test_split_has_no_score(raw_directory, capsys):
    resplit_files(raw_directory, lambda train, test: (train, []))
    copy_training_questions_to_test(raw_directory, 5)
    run_command("data", "tiny", "--from", raw_directory)
    run_command("updn", *TINY_FLAGS, "--out", "out")
    run_command("eval", "--ckpt", "out")
    assert read_json("out/metrics.json")["test"]["all"] is None
    assert capsys.readouterr().out.count("5 questions that the model trained on") == 2


def test_checkpoint_without_training_record_needs_its_data(
    ckpt, raw_directory, capsys, get_command_error
):
    save_without_keys(ckpt, "old.pt", FORMAT_4_KEYS + FORMAT_2_KEYS)
    copy_training_questions_to_test(raw_directory, 5)
    run_command("data", "other", "--from", raw_directory, "--root", "here")
    arguments = ["--ckpt", "old.pt", "--data", "other", "--root", "here"]
    assert "tiny is not prepared" in get_command_error("tds", *arguments)
    message = get_command_error("eval", *arguments)

    run_command("eval", *arguments, "--out", "answers.csv")
    with open("answers.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 70
    assert all(row["prediction"] and not row["score"] for row in rows)

    suggested_command = message.split("run: ")[1].replace("DIRECTORY", str(raw_directory))
    words = shlex.split(suggested_command)
    run_command("data", *words[words.index("tiny") :])
    assert get_eval_score(capsys, *arguments)["trained_on"] == 5


@pytest.mark.parametrize(
    "transform", [lambda x: x[::-1], lambda x: x[..., ::-1], lambda x: 1.5 * x]
)
def test_changed_features_under_the_same_name_are_rejected(
    ckpt, raw_directory, get_command_error, transform
):
    write_features(raw_directory / "features.h5", transform(make_tiny_features()))
    run_command("data", "tiny", "--from", raw_directory, "--root", "here")
    for command in (["eval"], ["tds"], ["tools.ask", 1, "Is it?"]):
        arguments = [*command, "--ckpt", ckpt, "--root", "here"]
        message = get_command_error(*arguments)
        assert "other features" in message
        assert "--trust-features" in message
        run_command(*arguments, "--trust-features")


@pytest.mark.parametrize("transform", [lambda x: x[..., ::-1], lambda x: 1.1 * x])
def test_transformed_training_images_are_rejected_under_another_name(
    ckpt, raw_directory, get_command_error, transform
):
    """The statistics of these features are within the tolerances, but the probes detect them."""
    write_features(raw_directory / "features.h5", transform(make_tiny_features()))
    run_command("data", "other", "--from", raw_directory, "--root", "here")
    message = get_command_error("eval", "--ckpt", ckpt, "--data", "other", "--root", "here")
    assert "transformed values" in message


def extract_features(rng, image_count):
    """Simulate an extractor whose channels have different means."""
    return rng.exponential(CHANNEL_MEANS, (image_count, 3, len(CHANNEL_MEANS))).astype("f4")


def prepare_images(name, features, first_id, root):
    """Prepare one question about each image. The last 40 images are the test split."""
    directory = Path(root).parent / f"{name}_files"
    directory.mkdir()
    image_ids = range(first_id, first_id + len(features))
    write_h5(directory / "features.h5", ids=np.array(image_ids), features=features)
    rows = [
        {"question_id": i, "image_id": i, "question": "Is it red?", "answer": ["yes", "no"][i % 2]}
        for i in image_ids
    ]
    if len(rows) > 40:
        write_json(directory / "train.json", rows[:-40])
    write_json(directory / "test.json", rows[-40:])
    run_command("data", name, "--from", directory, "--root", root)


@pytest.fixture(scope="module")
def extractor_run(tmp_path_factory):
    """Holds a model trained on `extract_features`, its format 3 version, and its data."""
    directory = tmp_path_factory.mktemp("extractor")
    root = directory / "data"
    prepare_images("source", extract_features(np.random.RandomState(0), 240), 0, root)
    arguments = ["--data", "source", "--root", root, "--out", directory / "run", "--device", "cpu"]
    run_command("updn", *TINY_FLAGS, *arguments)
    shutil.copy(directory / "run/model.pt", directory / "format4.pt")
    save_without_keys(directory / "format4.pt", directory / "format3.pt", FORMAT_4_KEYS)
    return directory


@pytest.fixture(params=["statistics", "training data", "probes"])
def reference(request, extractor_run):
    """What the checkpoint "model.pt" can compare features with."""
    name = "format4.pt" if request.param == "statistics" else "format3.pt"
    shutil.copy(extractor_run / name, "model.pt")
    if request.param == "training data":
        shutil.copytree(extractor_run / "data", "data")
    return request.param


SECOND_DATASET_FLAGS = ["--ckpt", "model.pt", "--data", "second"]


@pytest.mark.parametrize("transform", [lambda x: x[..., ::-1], lambda x: 2 * x, lambda x: x / 2])
def test_another_extractor_is_rejected_on_new_images(reference, get_command_error, transform):
    features = transform(extract_features(np.random.RandomState(1), 80))
    prepare_images("second", features, 1000, "data")
    assert "--trust-features" in get_command_error("eval", *SECOND_DATASET_FLAGS)


def test_same_extractor_is_accepted_on_new_images(reference, capsys):
    prepare_images("second", extract_features(np.random.RandomState(1), 80), 1000, "data")
    assert get_eval_score(capsys, *SECOND_DATASET_FLAGS)["questions"] == 40


def test_colliding_image_ids_are_scored(reference, capsys, get_command_error):
    prepare_images("second", extract_features(np.random.RandomState(1), 80), 0, "data")
    arguments = SECOND_DATASET_FLAGS
    if reference == "probes":
        assert "may be other images" in get_command_error("eval", *arguments)
        arguments = [*arguments, "--trust-features"]
    assert get_eval_score(capsys, *arguments)["questions"] == 40


def test_dataset_with_only_a_test_split_is_scored(extractor_run, capsys, get_command_error):
    prepare_images("second", extract_features(np.random.RandomState(1), 40), 0, "data")
    arguments = ["--ckpt", extractor_run / "run", "--data", "second"]
    assert get_eval_score(capsys, *arguments)["questions"] == 40
    run_command("tds", *arguments, "--out", "out")
    assert read_json("out/metrics.json")["test"]["questions"] == 40
    assert "no heldout split" in get_command_error("eval", *arguments, "--split", "heldout")


def test_another_extractor_is_rejected_for_the_test_split_alone(extractor_run, get_command_error):
    features = extract_features(np.random.RandomState(0), 240)
    features[-40:] = features[-40:, :, ::-1]
    prepare_images("second", features, 0, "data")
    message = get_command_error("eval", "--ckpt", extractor_run / "run", "--data", "second")
    assert "channel means" in message


@pytest.mark.parametrize("sample_size", [1, 3, 20, 500])
def test_statistics_tolerate_sampling_error(sample_size):
    rng = np.random.RandomState(0)
    reference = compute_statistics(extract_features(rng, 200).mean(1))
    samples = [compute_statistics(extract_features(rng, sample_size).mean(1)) for _ in range(100)]
    assert sum(describe_difference(reference, sample) is not None for sample in samples) <= 1


def test_scale_is_stored_in_the_checkpoint(raw_directory):
    """A factor of 8 is exact in floating point, so both models must get the same weights."""
    run_command("data", "tiny", "--from", write_raw_files(Path("default")))
    write_features(raw_directory / "features.h5", make_tiny_features().astype(np.float16) / 8)
    run_command("data", "small", "--from", raw_directory, "--scale", 8)
    run_command("data", "unscaled", "--from", raw_directory, "--scale", 1)
    for name in ("tiny", "small"):
        run_command("updn", *TINY_FLAGS, "--data", name, "--epochs", 10, "--out", name)
    assert are_state_dicts_equal(load_weights("tiny"), load_weights("small"))
    assert torch.load("small/model.pt", weights_only=True)["scale"] == 8
    arguments = ["--ckpt", "small", "--data", "unscaled", "--tau", 0, "--out", "out"]
    run_command("baselines.adjust", *arguments)
    assert read_json("out/results.json") == read_json("small/results.json")
