"""A training command, and the job that its method's loop iterates over."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import data
import updn
from backbones import BACKBONES
from common.checkpoint import write_torch_file
from common.datasets.data_loader import Batch, load_batches
from common.datasets.dataset import PreparedDataset, load_dataset
from common.evaluation.evaluator import Evaluator
from common.fast import accelerate
from common.flags import Argv, Parser
from common.jobs import outputs
from common.jobs.inputs import compute_input_fingerprints
from common.jobs.run import Run
from common.jobs.training_evaluation import finish_training, score_validation_splits
from common.jobs.training_setup import TargetFactory
from common.jobs.training_state import TrainingState
from common.runtime import cuda_graph
from common.runtime.defaults import LARGE_DATASET_SIZE, get_small_training_defaults
from common.runtime.device import DeviceConfig, select_device
from common.runtime.distributed import DistributedContext
from common.runtime.metric_logger import LogLine, MetricLogger, Terms
from common.storage.format import FORMAT_VERSION

SCORE_LABELS = {"test": "test", "heldout": "held-out", "val": "val"}
# A method either returns its step, or runs its own loop over `job.epochs()` and returns None.
type Setup = Callable[[TrainingJob], Callable[[Batch], updn.Losses] | None]


class TrainingJob:
    """What a method trains with: the flags, the target network, the epochs and the log."""

    def __init__(
        self,
        run: Run,
        dataset: PreparedDataset,
        device_config: DeviceConfig,
        distributed: DistributedContext,
    ) -> None:
        self.args = run.args
        self.device = device_config.device
        self.remarks: list[str] = []  # printed under the final scores
        self._run = run
        self._distributed = distributed
        self._state = TrainingState()
        self._graphed_steps: list[cuda_graph.GraphedStep] = []
        self._factory = TargetFactory(run, dataset)

        torch.manual_seed(self.args.seed)
        self.target = self.build_network()
        checkpoint = self._factory.make_checkpoint(self.target)
        self.num_answers = len(checkpoint.answers)
        self.feature_dim = dataset.features.feature_dim
        if checkpoint.backbone.needs_boxes:
            self.feature_dim += 4

        self._evaluator = Evaluator(checkpoint, dataset, device_config, self.args.root)
        self._evaluator.preload_splits("train", *self._evaluator.evaluation_splits)
        self.training_set = self._factory.make_training_set(self._evaluator)

    @property
    def log_lines(self) -> list[LogLine]:
        """The mean of each logged term, for each finished epoch."""
        return self._state.log_lines

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.training_set.split) / self.args.bs)

    def build_network(self) -> nn.Module:
        """Return a new network of the chosen backbone, initialized from GloVe or BERT."""
        return accelerate(self._factory.build_network()).to(self.device)

    def sample_batch(self, size: int) -> Batch:
        """Return up to `size` evenly spaced training questions, the same for every seed."""
        question_count = len(self.training_set.split)
        indices = np.arange(0, question_count, math.ceil(question_count / size))
        return next(load_batches(self.training_set.examples, [indices]))

    def optimizer(
        self,
        *modules: nn.Module,
        kind: Callable[[Iterable[Tensor], float], Optimizer] = updn.adamax,
        learning_rate: float | None = None,
    ) -> Optimizer:
        """Return one optimizer for `modules`, of this `kind` unless the backbone has its own.

        The modules are accelerated, moved to the device, and saved after each epoch.
        """
        module_list = nn.ModuleList(accelerate(module) for module in modules).to(self.device)
        if learning_rate is None:
            learning_rate = self.args.lr
        backbone = BACKBONES[self.args.backbone]
        if backbone.is_pretrained:
            step_count = self.args.epochs * self.steps_per_epoch
            optimizer = backbone.network_class.optimizer(module_list, learning_rate, step_count)
        else:
            optimizer = kind(module_list.parameters(), learning_rate)
        self._state.modules.append(module_list)
        self._state.optimizers.append(optimizer)
        self._distributed.average_gradients(module_list)
        return optimizer

    def wrap_step(self, step: updn.Step) -> updn.Step:
        """Return the function to call in place of `step`, which --cuda-graph replays."""
        if not self.args.cuda_graph:
            return step
        graphed_step = cuda_graph.GraphedStep(step, self._state.modules, self._state.optimizers)
        self._graphed_steps.append(graphed_step)
        return graphed_step

    def epochs(self) -> Iterator[Iterator[Batch]]:
        """Yield the batches of each remaining epoch, and evaluate and save after each."""
        is_main_process = self._distributed.is_main_process
        self._distributed.barrier()
        resume_path = self._run.directory / "resume.pt"
        if resume_path.exists():
            self._state.load(resume_path)
        if is_main_process:
            self._print_header()
        remaining_epochs = range(len(self.log_lines) + 1, self.args.epochs + 1)
        step_count = len(remaining_epochs) * self.steps_per_epoch
        reduce = self._distributed.all_reduce_mean
        self._logger = MetricLogger(step_count, self.device, is_main_process, reduce)
        if self.args.cuda_graph and not self._graphed_steps:
            cuda_graph.print_fallback("the method does not call job.wrap_step before its loop")
        for epoch in remaining_epochs:
            for graphed_step in self._graphed_steps:
                graphed_step.request_trace()  # it may read a value that is scheduled by epoch
            yield self.batches(epoch)
            self.log_lines.append({"epoch": epoch, **self._logger.flush()})
            if is_main_process:
                self.log_lines[-1] |= score_validation_splits(self._evaluator)
                self._run.write_record()
                self._state.save(resume_path)
                outputs.write_log(self._run, self.log_lines)
                outputs.print_epoch(self.log_lines[-1], self.args.epochs)

    def _print_header(self) -> None:
        if self.log_lines:
            print(f"resuming after epoch {len(self.log_lines)}", flush=True)
        title = self._evaluator.dataset.title
        sizes = self._factory.describe_sizes()
        outputs.print_header(self._run, title, self._evaluator.device_config, sizes)

    def batches(self, epoch: int) -> Iterator[Batch]:
        """Yield one epoch. Only --seed and `epoch` seed it, so that resuming is exact."""
        distributed = self._distributed
        seed = self.args.seed
        question_count = len(self.training_set.split)
        batch_indices = data.make_batch_indices(question_count, self.args.bs, seed, epoch)
        torch.manual_seed(np.random.RandomState([seed, epoch, distributed.rank]).randint(2**31))
        shards, fractions = zip(*map(distributed.shard_batch, batch_indices))
        batches = load_batches(self.training_set.examples, shards)
        batches = self._logger.track_progress(batches, f"epoch {epoch}", len(shards))
        for batch, indices, fraction in zip(batches, batch_indices, fractions):
            distributed.batch_fraction = fraction
            self._batch_size = len(indices)  # over all processes
            yield batch

    def log(self, terms: Terms) -> None:
        """Record the current batch's terms, which are numbers or scalar tensors."""
        self._logger.add(terms, self._batch_size)

    def save_module(self, filename: str, module: nn.Module, **values: Any) -> None:
        """Save a module other than the target in the run directory, together with `values`."""
        if self._distributed.is_main_process:
            weights = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
            content = {"format": FORMAT_VERSION, "weights": weights, **values}
            write_torch_file(self._run.directory / filename, content)

    def execute(self, setup: Setup) -> None:
        """Train with the method `setup`, then score and save the target."""
        with self._evaluator.device_config.autocast():
            step = setup(self)
            if step:
                train_step = self.wrap_step(lambda *tensors: step(Batch(*tensors)))
                for batches in self.epochs():
                    for batch in batches:
                        self.log(train_step(*batch))
        self._distributed.barrier()
        if self._distributed.is_main_process:
            split = self.training_set.split
            finish_training(self._run, self._evaluator, split, self.log_lines, self.remarks)


def get_dataset_defaults(dataset: PreparedDataset, parser: Parser) -> dict[str, float]:
    """Return the defaults that follow from the data, which override the parser's."""
    question_count = len(dataset.train)
    benchmark = dataset.benchmark
    is_large = benchmark.uses_paper_settings or question_count >= LARGE_DATASET_SIZE
    defaults: dict[str, float] = {"length": dataset.question_length}
    if benchmark.uses_coco_boxes or not is_large:
        glove_dim = len(next(iter(dataset.glove.values()), ()))
        defaults |= get_small_training_defaults(question_count, glove_dim)
        if parser.adjust_small_data_defaults:
            steps_per_epoch = (1 - data.HOLDOUT_FRACTION) * question_count / defaults["bs"]
            parser.adjust_small_data_defaults(defaults, steps_per_epoch)
    return defaults


def train(script: str, parser: Parser, setup: Setup, argv: Argv = None) -> Path:
    """Run a training command, and return its run directory. `script`, its `__file__`, names it."""
    run = Run(script, parser, setup, argv)
    args = run.args
    distributed = DistributedContext()
    args.nproc_per_node = distributed.world_size
    run.explicit_flags.add("nproc_per_node")
    parser.set_defaults(nproc_per_node=1)
    device_config = select_device(distributed.get_device_name(args.device), args.precision)
    if args.cuda_graph:
        cuda_graph.check_support(device_config.device, distributed.world_size)

    dataset = load_dataset(args.data, args.root)
    dataset.check_trainable()
    backbone = BACKBONES[args.backbone]
    run.inputs |= compute_input_fingerprints(dataset, backbone)
    defaults = get_dataset_defaults(dataset, parser) | (backbone.training_defaults or {})
    if backbone.is_pretrained:
        pretrained_defaults, pretrained_version = backbone.network_class.inspect_pretrained(args)
        defaults |= pretrained_defaults
        run.inputs["--pretrained weights"] = pretrained_version
    if run.is_dry_run:
        dataset.make_splits(args.holdout)  # which checks --holdout
        return Path()

    parser.set_defaults(data=args.data)  # so that the directory's name has it only once
    run.resolve_config(f"{run.method}-{args.data}", "", defaults)

    def run_training(device_config: DeviceConfig) -> None:
        TrainingJob(run, dataset, device_config, distributed).execute(setup)

    run.execute_run(run_training, device_config, distributed)
    if distributed.is_main_process:
        outputs.print_report(run, SCORE_LABELS, "tds")
    return run.directory
