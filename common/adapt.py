"""A test-time command, and the job whose unlabeled batches its method's loop iterates over."""

import copy
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.checkpoint import Checkpoint, find_checkpoint, load
from common.datasets.data_loader import Batch, load_batches
from common.datasets.dataset import PreparedDataset, load_dataset
from common.errors import InputError
from common.evaluation.evaluator import Evaluator
from common.evaluation.probabilities import apply_offsets
from common.fast import accelerate, clear_cache, share_passes
from common.flags import Argv, Parser
from common.jobs import outputs
from common.jobs.inputs import compute_input_fingerprints
from common.jobs.run import Run
from common.jobs.source_scores import SourceScores
from common.runtime.defaults import get_small_adaptation_defaults
from common.runtime.device import DeviceConfig, select_device
from common.runtime.distributed import DistributedContext
from common.runtime.metric_logger import LogLine, MetricLogger, Terms
from common.runtime.run_directory import get_checkpoint_name
from common.storage.digests import compute_file_digests

LOG_LINE_COUNT = 50
FRACTION_LABELS = {"reliable": "of the questions reliable", "biased": "reliable and biased"}
SCORE_LABELS = {
    "before": "before",
    "test": "online",
    "test_after": "frozen afterwards",
    "heldout_before": "before",
    "heldout": "online",
    "heldout_after": "frozen afterwards",
    "val_before": "before",
    "val": "online",
    "val_after": "frozen afterwards",
    "heldout_once": "online, too short a stream",  # only in format 1
}
# A method either returns its step, which gives the logits and the terms to log, or runs its own
# loop over `job.batches()` and returns None.
type Setup = Callable[[AdaptationJob], Callable[[Batch], tuple[Tensor, Terms]] | None]
type LearningRateRule = Callable[[float], float]  # from the number of steps in a pass


def make_stream_indices(question_count: int, length: int, seed: int) -> np.ndarray:
    """Concatenate permutations of a split up to `length`, with each question at least once.

    A method's effect grows with its steps, so only streams of equal length can be compared.
    """
    rng = np.random.RandomState([seed])
    length = max(question_count, length)
    permutation_count = math.ceil(length / question_count)
    permutations = [rng.permutation(question_count) for _ in range(permutation_count)]
    return np.concatenate(permutations)[:length]


class AdaptationJob:
    """One pass over a split by a copy of the source model. It holds no annotations."""

    def __init__(
        self, args: Namespace, evaluator: Evaluator, split_name: str, logger: MetricLogger
    ) -> None:
        torch.manual_seed(args.seed)
        self.args = args
        self.device = evaluator.device_config.device
        self.checkpoint = copy.deepcopy(evaluator.checkpoint)
        self.network = self.checkpoint.network.to(self.device)  # which repacks a CUDA GRU's weights
        if getattr(args, "classifier_only", False):
            self.network.requires_grad_(False)
            self.network.get_submodule("classifier").requires_grad_(True)

        split = evaluator.splits[split_name]
        self.question_types = evaluator.infer_question_types(split)  # index with `batch.indices`
        self.stream = make_stream_indices(len(split), len(evaluator.splits["test"]), args.seed)
        self.log_lines: list[LogLine] = []
        self._examples = evaluator.make_examples(split)
        self._title = split.name
        self._device_config = evaluator.device_config
        self._logger = logger
        self._predictions: list[Tensor] = []

    def batches(self) -> Iterator[Batch]:
        batch_indices = np.split(self.stream, range(self.args.bs, len(self.stream), self.args.bs))
        step_count = len(batch_indices)
        log_interval = math.ceil(step_count / LOG_LINE_COUNT)
        batches = load_batches(self._examples, batch_indices)
        batches = self._logger.track_progress(batches, self._title, step_count)
        for step_number, batch in enumerate(batches, 1):
            self._current_indices = batch.indices
            yield batch
            clear_cache(self.network)
            if step_number % log_interval == 0 or step_number == step_count:
                self.log_lines.append({"step": step_number, **self._logger.flush()})

    def log(self, logits: Tensor, terms: Terms) -> None:
        """Record the current batch's answers, after the checkpoint's offsets, and its `terms`."""
        logits = apply_offsets(self.checkpoint, logits, self.question_types[self._current_indices])
        top_logits, predictions = logits.max(1)
        self._predictions.append(predictions)
        self._logger.add({"top_logit": top_logits.mean(), **terms}, len(logits))

    def execute(self, setup: Setup) -> list[str]:
        """Adapt with the method `setup`, and return the answers in the order of the stream."""
        share_passes(self.network)
        with self._device_config.autocast():
            step = setup(self)
            if step:
                for batch in self.batches():
                    self.log(*step(batch))
        share_passes(self.network, False)
        return [self.checkpoint.answers[index] for index in torch.cat(self._predictions).tolist()]


def _summarize_pass(job: AdaptationJob, source: Checkpoint, changed_count: int) -> dict[str, Any]:
    """Return the step count, the logged fractions in percent, and a line that states them."""
    step_count = int(job.log_lines[-1]["step"])
    summary: dict[str, Any] = {"steps": step_count}
    phrases = [f"{step_count:,} steps at batch {job.args.bs}"]
    question_counts = [line["seconds"] * line["questions_per_second"] for line in job.log_lines]
    for name, label in FRACTION_LABELS.items():
        if all(name in line for line in job.log_lines):
            fractions = [line[name] for line in job.log_lines]
            summary[name] = 100 * float(np.average(fractions, weights=question_counts))
            phrases.append(f"{summary[name]:.1f}% {label}")
    is_unchanged = all(map(torch.equal, source.network.parameters(), job.network.parameters()))
    if is_unchanged and not changed_count:
        phrases.append("it changed nothing")
    else:
        phrases.append(f"{changed_count:,} answers changed")
    return summary | {"changed": changed_count, "summary": "; ".join(phrases)}


def _run_passes(run: Run, evaluator: Evaluator, setup: Setup, checkpoint_path: Path) -> None:
    """Adapt on --split, and save. After the test split, each other one gets a fresh pass."""
    args = run.args
    split_name = args.split
    validation_names = [name for name in evaluator.evaluation_splits if name != "test"]
    evaluator.preload_splits(split_name, *validation_names)
    extra_pass_names = validation_names if split_name == "test" else []
    steps_per_pass = math.ceil(len(evaluator.splits["test"]) / args.bs)
    step_count = (1 + len(extra_pass_names)) * steps_per_pass
    logger = MetricLogger(step_count, evaluator.device_config.device)

    split = evaluator.splits[split_name]
    job = AdaptationJob(args, evaluator, split_name, logger)
    outputs.print_header(run, split.name, evaluator.device_config, f"{len(job.stream):,} questions")
    online_answers = job.execute(setup)
    scores = {split_name: evaluator.score(split_name, online_answers, job.stream)}

    source_scores = SourceScores(run, evaluator, checkpoint_path)
    scores["before"], source_answers = source_scores.evaluate_with_answers(split_name)
    scores["heldout_after"] = None
    for name in dict.fromkeys([split_name, *validation_names]):
        scores[f"{name}_after"] = evaluator.evaluate(name, job.checkpoint)
    for name in extra_pass_names:
        extra_job = AdaptationJob(args, evaluator, name, logger)
        scores[name] = evaluator.score(name, extra_job.execute(setup), extra_job.stream)
        scores[f"{name}_before"] = source_scores.evaluate(name)

    answers: list[list[str]] = [[] for _ in range(len(split))]  # a stream may repeat a question
    for index, answer in zip(job.stream.tolist(), online_answers):
        answers[index].append(answer)
    changed_count = sum(online[-1] != source for online, source in zip(answers, source_answers))
    summary = _summarize_pass(job, evaluator.checkpoint, changed_count)
    job.checkpoint.lineage += f"+{run.method}"
    outputs.write_results(run, evaluator, split_name, answers)
    metrics = {"training_flags": evaluator.checkpoint.flags, **summary, **scores}
    outputs.finish_run(run, evaluator, job.checkpoint, job.log_lines, metrics)


def _get_defaults(
    run: Run, source: Checkpoint, dataset: PreparedDataset, rule: LearningRateRule | None
) -> dict[str, Any]:
    """Return the defaults that follow from the checkpoint and the data."""
    defaults: dict[str, Any] = {"data": source.dataset_name}
    updates_parameters = "lr" in run.args
    if updates_parameters and not dataset.benchmark.uses_paper_settings:
        defaults |= get_small_adaptation_defaults(len(dataset.test))
    if rule:
        batch_size = run.args.bs if "bs" in run.explicit_flags else defaults.get("bs", run.args.bs)
        defaults["lr"] = rule(len(dataset.test) / batch_size)
    return defaults | (source.backbone.adaptation_defaults or {})


def adapt(
    script: str,
    parser: Parser,
    setup: Setup,
    learning_rate_rule: LearningRateRule | None = None,
    argv: Argv = None,
) -> Path:
    """Run a test-time command, and return its run directory. `script`, its `__file__`, names it."""
    run = Run(script, parser, setup, argv)
    args = run.args
    device_config = select_device(args.device, args.precision)
    if run.is_dry_run:
        return find_checkpoint(args.ckpt) if args.ckpt else Path()

    checkpoint_path = find_checkpoint(args.ckpt)
    source = load(checkpoint_path)
    accelerate(source.network)
    dataset = load_dataset(args.data or source.dataset_name, args.root)
    run.inputs |= compute_input_fingerprints(dataset, source.backbone)
    (run.inputs["checkpoint"],) = compute_file_digests([checkpoint_path], args.root).values()

    parser.set_defaults(data=source.dataset_name, ckpt=args.ckpt)  # the name's suffix implies them
    defaults = _get_defaults(run, source, dataset, learning_rate_rule)
    run.resolve_config(run.method, f"on-{get_checkpoint_name(checkpoint_path)}", defaults)
    if checkpoint_path.resolve().parent == run.directory.resolve():
        raise InputError(f"{run.directory} holds the model to adapt; choose another --out")

    def run_adaptation(device_config: DeviceConfig) -> None:
        evaluator = Evaluator(source, dataset, device_config, args.root, args.trust_features)
        evaluator.check_scorable()
        _run_passes(run, evaluator, setup, checkpoint_path)

    run.execute_run(run_adaptation, device_config, DistributedContext(single_process=True))
    data_arguments = [] if dataset.name == source.dataset_name else ["--data", dataset.name]
    if args.trust_features:
        data_arguments.append("--trust-features")
    outputs.print_report(run, SCORE_LABELS, "eval", *data_arguments)
    return run.directory
