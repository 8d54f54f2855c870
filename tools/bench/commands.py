"""The time of whole commands, each in a new process and so with its imports."""

import io
import json
import multiprocessing
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import common.train
import data
import genb
import tds
import updn
from common import checkpoint
from common.datasets.dataset import load_dataset
from tools.bench import reference, synthetic
from tools.bench.steps import SIZES, TDS_LEARNING_RATE

CPV2_TRAIN_COUNT = 438_183
CPV2_TEST_COUNT = 219_928
CPV2_IMAGE_COUNT = 123_287
TDS_TEST_COUNT = 8192
GENB_HIDDEN = 1024
TDS_HIDDEN = 512
DATASET_NAME = "synthetic"


class Timing[T](NamedTuple):
    start_time: float  # from time.time(), which processes share
    end_time: float
    result: T

    @property
    def seconds(self) -> float:
        return self.end_time - self.start_time


def time_in_new_process[T](function: Callable[[list[str]], T], *arguments: object) -> Timing[T]:
    """Time `function(argv)` from the start of its process to the exit."""
    start_time = time.time()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(call_silently, function, list(map(str, arguments))).result()
    return Timing(start_time, time.time(), result)


def call_silently[T](function: Callable[[list[str]], T], argv: list[str]) -> T:
    with redirect_stdout(io.StringIO()):
        return function(argv)


def prepare_dataset(
    directory: Path, train_count: int, test_count: int, feature_dim: int, dtype: str
) -> float:
    """Write raw files with cpv2's questions per image, and return data.py's seconds."""
    sizes = SIZES["papers"]
    raw_directory = directory / "raw"
    raw_directory.mkdir()
    image_count = test_count * CPV2_IMAGE_COUNT // CPV2_TEST_COUNT
    shape = (image_count, sizes.num_regions, feature_dim)
    synthetic.write_features(raw_directory / "features.h5", shape, dtype)
    split_ids = {"train": range(train_count), "test": range(train_count, train_count + test_count)}
    for name, question_ids in split_ids.items():
        synthetic.write_split(raw_directory, name, question_ids, image_count, sizes.num_answers)
    arguments = [DATASET_NAME, "--from", raw_directory, "--min-count", 1, "--root", directory]
    return time_in_new_process(data.run, *arguments).seconds


def _get_run_flags(directory: Path, name: str, args: Namespace) -> list[object]:
    return [
        *("--root", directory, "--out", directory / name),
        *("--device", args.device, "--precision", args.precision),
        *("--bs", 512),  # small data has another default
        "--reuse",  # as in a shell, where tds.py reads the scores of its source run
    ]


def _get_training_flags(hidden: int) -> list[object]:
    return ["--data", DATASET_NAME, "--epochs", 1, "--hidden", hidden, "--embed", 300]


def _get_tds_flags(source_directory: Path) -> list[object]:
    """With --alpha 1 every question is reliable, so no update is skipped."""
    return ["--ckpt", source_directory, "--alpha", 1, "--lr", TDS_LEARNING_RATE]


def run_genb(argv: list[str]) -> tuple[float, float]:
    """Run genb.py, and return the times of its first update and of the end of its last epoch."""
    update_times = []
    end_times = []

    def run_training(job: common.train.TrainingJob) -> None:
        with register_optimizer_step_post_hook(lambda *_: update_times.append(time.time())):
            genb.run_training(job)
        end_times.append(time.time())

    common.train.train(genb.__file__, genb.make_parser(), run_training, argv)
    return update_times[0], end_times[-1]


def measure_commands(args: Namespace) -> Iterator[list[str]]:
    test_count = args.questions or CPV2_TEST_COUNT
    train_count = test_count * CPV2_TRAIN_COUNT // CPV2_TEST_COUNT
    yield [f"{train_count:,} training and {test_count:,} test questions", "seconds"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        seconds = prepare_dataset(directory, train_count, test_count, args.width, "float16")
        yield ["data.py", f"{seconds:.1f}"]

        genb_flags = _get_training_flags(args.hidden or GENB_HIDDEN)
        genb_flags += _get_run_flags(directory, "genb", args)
        if args.device != "cpu":
            genb_flags.append("--cuda-graph")
        timing = time_in_new_process(run_genb, *genb_flags)
        first_update_time, last_epoch_time = timing.result
        yield ["genb.py: until the first update", f"{first_update_time - timing.start_time:.1f}"]
        yield ["genb.py: one epoch, with saving", f"{last_epoch_time - first_update_time:.1f}"]
        yield ["genb.py: the final scoring", f"{timing.end_time - last_epoch_time:.1f}"]

        tds_flags = _get_tds_flags(directory / "genb") + _get_run_flags(directory, "tds", args)
        yield ["tds.py", f"{time_in_new_process(tds.run, *tds_flags).seconds:.1f}"]


def run_reference_tds(argv: list[str]) -> None:
    """The baseline's one pass over the test split. It writes its answers, and scores nothing."""
    directory = Path(argv[0])
    device = torch.device(argv[1])
    source = checkpoint.load(directory / "updn" / "model.pt")
    network = source.network.to(device)
    optimizer = torch.optim.SGD(network.parameters(), TDS_LEARNING_RATE, momentum=0.9)
    split = load_dataset(DATASET_NAME, directory).test
    features = h5py.File(directory / "raw" / "features.h5")["features"]
    tokens = source.tokenize(split.questions)
    examples = data.Examples(features, split.image_ids.astype(np.int64), tokens)
    answers = {}
    for indices in data.make_batch_indices(len(split), 512, 0):
        v, q, _ = reference.load_reference_batch(features, examples, indices, device)
        logits, _ = reference.run_reference_tds_step(network, optimizer, v * source.scale, q, 1)
        for index, answer_index in zip(indices, logits.argmax(1).tolist()):
            answers[str(split.ids[index])] = source.answers[answer_index]
    (directory / "reference.json").write_text(json.dumps(answers))


def compare_tds_command(args: Namespace) -> Iterator[list[str]]:
    """The source model has no held-out split, as in the paper, so tds.py makes one pass too."""
    test_count = args.questions or TDS_TEST_COUNT
    yield ["whole command", "questions", "baseline, s", "optimized, s", "ratio"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        train_count = min(test_count, 2 * SIZES["papers"].num_answers)
        prepare_dataset(directory, train_count, test_count, args.width, "float32")
        updn_flags = [*_get_training_flags(args.hidden or TDS_HIDDEN), "--holdout", 0]
        time_in_new_process(updn.run, *updn_flags, *_get_run_flags(directory, "updn", args))

        baseline_seconds = time_in_new_process(run_reference_tds, directory, args.device).seconds
        tds_flags = _get_tds_flags(directory / "updn") + _get_run_flags(directory, "tds", args)
        seconds = time_in_new_process(tds.run, *tds_flags).seconds
    ratio = baseline_seconds / seconds
    yield ["tds.py", f"{test_count:,}", f"{baseline_seconds:.1f}", f"{seconds:.1f}", f"{ratio:.2f}"]
