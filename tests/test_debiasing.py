"""Each method learns to use the image, and the debiasing methods exceed UpDn under a prior shift.

`image_gain` is 0 for any model whose answers depend on the question alone.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_json, run_command, write_h5, write_json

SEEDS = range(3)
SHORT_FLAGS = ["--hidden", 32, "--embed", 8, "--bs", 100, "--lr", 0.01]
LONG_FLAGS = [*SHORT_FLAGS, "--hidden", 64, "--lr", 0.004, "--epochs", 15]
QUESTIONS = ["Is it", "How many", "What time", "Why"]  # each of another question type


def prepare_shifted_dataset(root, name, num_answers, prior_probability, feature_accuracy):
    """Each question type has a majority answer, which differs between train and test.

    A question has that answer with `prior_probability`, and its image's features encode its answer
    with probability `feature_accuracy`. Otherwise both are uniform.
    """
    rng = np.random.RandomState(0)
    encoded_answers = []
    input_directory = root / name
    input_directory.mkdir()
    for shift, split in enumerate(("train", "test")):
        entries = []
        for type_index in rng.randint(4, size=1000):
            if rng.rand() < prior_probability:
                answer = (type_index + shift) % num_answers
            else:
                answer = rng.randint(num_answers)
            ids = dict.fromkeys(("question_id", "image_id"), len(encoded_answers))
            entries.append({**ids, "question": QUESTIONS[type_index], "answer": f"c{answer}"})
            is_accurate = rng.rand() < feature_accuracy
            encoded_answers.append(answer if is_accurate else rng.randint(num_answers))
        write_json(input_directory / f"{split}.json", entries)
    features = 4 * np.eye(num_answers)[encoded_answers, None] + rng.rand(2000, 2, num_answers)
    write_h5(input_directory / "features.h5", ids=np.arange(2000), features=features)
    run_command("data", name, "--from", input_directory, "--root", root)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A data root with both data sets, and an UpDn run on `shifted` for each seed."""
    root = tmp_path_factory.mktemp("shifts")
    prepare_shifted_dataset(root, "easy", 2, prior_probability=0.2, feature_accuracy=1)
    prepare_shifted_dataset(root, "shifted", 8, prior_probability=0.85, feature_accuracy=0.6)
    torch.set_num_threads(1)
    for seed in SEEDS:
        location_flags = ["--root", root, "--device", "cpu", "--out", root / f"updn{seed}"]
        run_command("updn", "--data", "shifted", *LONG_FLAGS, "--seed", seed, *location_flags)
    return root


@pytest.mark.parametrize(
    "method", ["genb", "tds", "baselines.lmh", "baselines.gge", "baselines.adjust"]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_method_raises_accuracy_and_image_gain_under_shift(root, method, seed):
    updn_run = root / f"updn{seed}"
    flags_by_method = {
        "genb": [*LONG_FLAGS, "--epochs", 45],
        "tds": ["--ckpt", updn_run, "--bs", 20, "--lr", 0.05],
        "baselines.adjust": ["--ckpt", updn_run],
    }
    flags = flags_by_method.get(method, LONG_FLAGS)
    run_command(method, "--data", "shifted", *flags, "--root", root, "--seed", seed, "--out", "out")
    updn_score = read_json(updn_run / "metrics.json")["test"]
    metrics = read_json("out/metrics.json")
    frozen_score = metrics.get("test_after", metrics["test"])
    assert metrics["test"]["all"] > updn_score["all"] + 12
    assert frozen_score["image_gain"] > updn_score["image_gain"] + 10
    if method == "tds":
        assert 0 < metrics["reliable"] < 100


def train_on_easy_dataset(root, arguments):
    """With two answers the released recipe is sensitive to rounding, so tests use the paper's."""
    name, *flags = arguments.split()
    flags += ["--data", "easy", *SHORT_FLAGS, "--epochs", 10]
    run_command(f"baselines.{name}", *flags, "--root", root, "--out", "out")


@pytest.mark.parametrize(
    "arguments",
    [
        "rubi",
        "rubi --loss bce",
        "lmh",
        *(f"gge --variant {variant}" for variant in ("d", "q", "dq-tog", "dq-iter")),
        "genb_variants --bias-model question",
        "genb_variants --bias-model generated-image --recipe paper",
        *(f"genb_variants --loss {name}" for name in ("gge", "rubi", "lmh")),
    ],
)
def test_training_baseline_learns_to_use_the_image(root, arguments):
    train_on_easy_dataset(root, arguments)
    assert read_json("out/metrics.json")["test"]["image_gain"] > 30  # the maximum is 50


@pytest.mark.parametrize("arguments", ["updn", "image", "generated-question --recipe paper"])
def test_bias_model_with_the_real_image_learns_to_use_it(root, arguments):
    """Such a bias model removes the target's labels here, so the target is not scored."""
    train_on_easy_dataset(root, f"genb_variants --bias-model {arguments}")
    log = map(json.loads, Path("out/log.jsonl").read_text().splitlines())
    assert min(line["bias_bce"] for line in log) < 1.1  # the priors alone give 1.35
