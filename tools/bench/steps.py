"""The time of one step of each method, for the baseline and for this repo."""

import multiprocessing
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import h5py
import numpy as np
import torch
from torch import Tensor, nn

import data
import genb
import tds
import updn
from common.datasets.data_loader import FeatureLoader, load_batches
from common.datasets.feature_files import detect_feature_file
from common.datasets.features import FeatureStore, convert_source
from common.datasets.input_files import InputFile
from common.fast import accelerate, clear_cache, share_passes
from common.runtime.cuda_graph import GraphedStep
from common.runtime.device import DeviceConfig, select_device
from tools.bench import reference, synthetic

QUESTION_COUNT = 16384
IMAGE_COUNT = 2048
QUESTIONS_PER_IMAGE = 2.2  # as in VQA-CP v2's test split
RELIABLE_FRACTION = 0.6  # of the questions, which pass TDS's entropy filter
TDS_LEARNING_RATE = 1e-6  # low enough to keep that fraction
MIN_CUDA_STEP_COUNT = 20  # in a round; enough for the warm-up round to capture a graph

type Step = Callable[[Tensor, Tensor, Tensor], object]  # of v, q and a


class Sizes(NamedTuple):
    num_regions: int
    feature_dim: int
    embedding_dim: int
    vocab_size: int
    num_answers: int


class Case(NamedTuple):
    method: str
    hidden: int
    batch_size: int
    step_count: int  # in a round


class Variant(StrEnum):
    BASELINE = "baseline"
    PRELOADED_BASELINE = "baseline without loading"
    OPTIMIZED = "optimized"
    GRAPH = "graph"

    @property
    def is_baseline(self) -> bool:
        return self in (Variant.BASELINE, Variant.PRELOADED_BASELINE)


class Settings(NamedTuple):
    directory: Path  # of `write_inputs`
    sizes: Sizes
    case: Case
    variant: Variant
    device: str
    precision: str


class Measurement(NamedTuple):
    seconds_per_step: float
    peak_bytes: int  # of GPU memory in this process so far; 0 on a CPU


SIZES = {"papers": Sizes(36, 2048, 300, 18455, 2274), "small": Sizes(10, 88, 64, 6000, 260)}
CASES = {
    "papers": [
        Case("GenB", 1024, 512, 1),
        Case("TDS", 512, 512, 2),
        Case("TDS", 512, 1, 60),
        Case("UpDn", 1024, 512, 1),
        Case("evaluation", 1024, 512, 4),
    ],
    "small": [
        Case("GenB", 128, 256, 10),
        Case("TDS", 128, 64, 50),
        Case("TDS", 128, 1, 200),
        Case("UpDn", 128, 256, 20),
        Case("evaluation", 128, 512, 16),
    ],
}


def write_inputs(directory: Path, sizes: Sizes) -> None:
    """Write tokens.npy, features.h5, and a feature store with the same features."""
    questions, _ = synthetic.sample_questions(np.random.default_rng(0), QUESTION_COUNT)
    unused_words = [f"unused{index}" for index in range(sizes.vocab_size)]
    vocabulary = [*data.word_list(questions, "genb"), *unused_words][: sizes.vocab_size]
    np.save(directory / "tokens.npy", data.tokenise(questions, vocabulary, "genb"))
    path = directory / "features.h5"
    synthetic.write_features(path, (IMAGE_COUNT, sizes.num_regions, sizes.feature_dim))
    source = detect_feature_file(InputFile(path))
    assert source
    (directory / "part.txt").write_text(convert_source(source, directory))


def build_step(
    method: str, variant: Variant, sizes: Sizes, hidden: int, device: torch.device
) -> tuple[nn.Module, Step]:
    """Return a new target network, and the step of `method` that uses it."""
    shape = sizes.vocab_size, sizes.num_answers, sizes.feature_dim, hidden, sizes.embedding_dim
    target = updn.UpDn(*shape)
    networks: list[nn.Module] = [target]
    if method == "GenB":
        networks.append(genb.BiasModel(updn.UpDn(*shape), hidden, sizes.feature_dim, False))
        networks.append(genb.discriminator(sizes.num_answers, hidden))
    for network in networks:
        network.to(device)
        if not variant.is_baseline:
            accelerate(network)

    if method == "evaluation":
        return target, lambda v, q, _: tds.predict_logits(target, v, q).argmax(1).cpu()
    if method == "TDS":
        return target, _build_tds_step(target, variant)
    optimizers = [updn.adamax(network.parameters(), 1e-3) for network in networks]
    if variant.is_baseline and method == "GenB":
        return target, partial(reference.run_reference_genb_step, networks, optimizers)
    if variant.is_baseline:
        return target, partial(reference.run_reference_updn_step, target, optimizers[0])
    if method == "GenB":
        step = partial(genb.step, networks, optimizers)
    else:
        step = partial(updn.step, target, optimizers[0])
    return target, GraphedStep(step, networks, optimizers) if variant == Variant.GRAPH else step


def _build_tds_step(network: nn.Module, variant: Variant) -> Step:
    if variant.is_baseline:
        sgd = torch.optim.SGD(network.parameters(), TDS_LEARNING_RATE, momentum=0.9)
        return lambda v, q, _: reference.run_reference_tds_step(network, sgd, v, q)
    optimizer = tds.sgd(network.parameters(), TDS_LEARNING_RATE)
    share_passes(network)

    def run_step(v: Tensor, q: Tensor, _: Tensor) -> None:
        tds.step(network, optimizer, v, q)
        clear_cache(network)

    return run_step


@torch.no_grad()
def sharpen_classifier(network: nn.Module, v: Tensor, q: Tensor) -> None:
    """Scale the logits until RELIABLE_FRACTION of them pass TDS's entropy filter. With random
    weights none would, and TDS would skip every update."""
    network.get_parameter("classifier.2.bias").zero_()
    gain = network.get_parameter("classifier.2.parametrizations.weight.original0")
    logits = network(v, q)
    while tds.is_reliable(logits, tds.ALPHA).float().mean() < RELIABLE_FRACTION:
        logits *= 1.02
        gain.mul_(1.02)


class StepBenchmark:
    """One variant of one case, from the files to the update."""

    def __init__(self, settings: Settings) -> None:
        directory, sizes, self.case, self.variant, device, precision = settings
        if self.variant.is_baseline:
            self.device_config = DeviceConfig(torch.device(device), torch.float32)
        else:
            self.device_config = select_device(device, precision)
        self.device = self.device_config.device
        self.is_cuda = self.device.type == "cuda"
        self.step_count = max(self.case.step_count, MIN_CUDA_STEP_COUNT if self.is_cuda else 1)
        self.rng = np.random.default_rng(1)
        self.examples = self._load_examples(directory, sizes)
        self.load_reference_batch = partial(
            reference.load_reference_batch,
            h5py.File(directory / "features.h5")["features"],
            self.examples,
            device=self.device,
        )
        torch.manual_seed(0)
        method = self.case.method
        target, self.step = build_step(method, self.variant, sizes, self.case.hidden, self.device)
        if method == "TDS":
            v, q, _ = self.load_reference_batch(range(0, 1280, 10))
            sharpen_classifier(target, v, q)

    def _load_examples(self, directory: Path, sizes: Sizes) -> data.Examples:
        store = FeatureStore(directory, [(directory / "part.txt").read_text()])
        loader = FeatureLoader(store, self.device_config)
        if not self.variant.is_baseline:
            loader.preload_if_memory_allows(np.array(store.ids))
        image_indices = (np.arange(QUESTION_COUNT) / QUESTIONS_PER_IMAGE).astype(int) % IMAGE_COUNT
        tokens = np.load(directory / "tokens.npy")
        classes = self.rng.choice(sizes.num_answers, (QUESTION_COUNT, 1))
        scores = np.ones(classes.shape, np.float32)
        return data.Examples(loader, image_indices, tokens, (classes, scores), sizes.num_answers)

    def _load_batches(self) -> Iterable[Sequence[Tensor]]:
        question_count = self.step_count * self.case.batch_size
        if self.case.method == "evaluation":  # which groups the questions by image
            indices = np.arange(question_count)
        else:
            indices = self.rng.choice(QUESTION_COUNT, question_count)
        batch_indices = np.split(indices, self.step_count)
        if self.variant == Variant.PRELOADED_BASELINE:
            return list(map(self.load_reference_batch, batch_indices))
        if self.variant == Variant.BASELINE:
            return map(self.load_reference_batch, batch_indices)
        return load_batches(self.examples, batch_indices)

    def _read_clock(self) -> float:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def measure_round(self) -> Measurement:
        batches = self._load_batches()  # lazy, except for the preloaded baseline
        start_time = self._read_clock()
        with self.device_config.autocast():
            for v, q, a, *_ in batches:
                self.step(v, q, a)
        seconds = self._read_clock() - start_time
        peak_bytes = torch.cuda.max_memory_reserved(self.device) if self.is_cuda else 0
        return Measurement(seconds / self.step_count, peak_bytes)


get_benchmark = cache(StepBenchmark)  # one in each worker process


def prepare_benchmark(settings: Settings) -> None:
    get_benchmark(settings)


def measure_round(settings: Settings) -> Measurement:
    return get_benchmark(settings).measure_round()


def measure_variants(variants: Sequence[Settings], round_count: int) -> list[Measurement]:
    """Return the median time and the peak memory of each variant, after one warm-up round.

    Each has its own process, and so its own allocator. They alternate, so that a change in the
    machine's speed affects all of them.
    """
    context = multiprocessing.get_context("spawn")
    rounds: dict[Settings, list[Measurement]] = {settings: [] for settings in variants}
    with ExitStack() as stack:
        pools = {key: stack.enter_context(ProcessPoolExecutor(1, context)) for key in variants}
        futures = [pool.submit(prepare_benchmark, settings) for settings, pool in pools.items()]
        for future in futures:
            future.result()
        for _ in range(1 + round_count):
            for settings, pool in pools.items():
                rounds[settings].append(pool.submit(measure_round, settings).result())
    results = []
    for _warmup, *measurements in rounds.values():
        seconds = median(measurement.seconds_per_step for measurement in measurements)
        results.append(Measurement(seconds, measurements[-1].peak_bytes))
    return results


def measure_steps(part: str, args: Namespace) -> Iterator[list[str]]:
    """Yield the table of a key of SIZES. The ratio is of a row's first and last times."""
    is_cuda = args.device != "cpu"
    columns = list(Variant) if is_cuda else [Variant.BASELINE, Variant.OPTIMIZED]
    header = [f"{part} sizes", "batch", *(f"{variant}, ms" for variant in columns), "ratio"]
    yield [*header, "peak memory of each, GiB"] if is_cuda else header
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), SIZES[part])
        for case in CASES[part]:
            has_graph = case.method in ("GenB", "UpDn")
            variants = [
                Settings(Path(directory), SIZES[part], case, variant, args.device, args.precision)
                for variant in columns
                if has_graph or variant != Variant.GRAPH
            ]
            results = measure_variants(variants, args.rounds)
            times = [f"{1000 * result.seconds_per_step:,.1f}" for result in results]
            times += [""] * (len(columns) - len(results))
            ratio = results[0].seconds_per_step / results[-1].seconds_per_step
            row = [case.method, str(case.batch_size), *times, f"{ratio:.2f}"]
            if is_cuda:
                row.append(", ".join(f"{result.peak_bytes / 2**30:.1f}" for result in results))
            yield row
