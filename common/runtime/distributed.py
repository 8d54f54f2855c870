"""Data-parallel training under torchrun."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from common.errors import InputError


class DistributedContext:
    """The processes of a run, each of which takes a shard of every batch. With a single process,
    or with `single_process=True` under torchrun, every method is a no-op."""

    def __init__(self, single_process: bool = False) -> None:
        uses_torchrun = "LOCAL_RANK" in os.environ and not single_process
        self.world_size = int(os.environ.get("WORLD_SIZE", 1)) if uses_torchrun else 1
        self.rank = int(os.environ["RANK"]) if self.world_size > 1 else 0
        self.is_main_process = self.rank == 0
        self.batch_fraction = 1.0  # this process's fraction of the current batch

    def get_device_name(self, device: str | None) -> str | None:
        """Resolve --device for this process. Under torchrun, each process has its own GPU."""
        if self.world_size == 1:
            return device
        if device and device.startswith("cuda:"):
            raise InputError(
                f"--device {device} would put all {self.world_size} processes on one GPU; "
                "omit it, and choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        if device in (None, "cuda") and torch.cuda.is_available():
            return f"cuda:{os.environ['LOCAL_RANK']}"
        return device

    @contextmanager
    def join_process_group(self, device: torch.device) -> Iterator[None]:
        if self.world_size == 1:
            yield
            return
        # An optimizer would import this later. It would then keep a reference to the group, whose
        # threads would outlive the interpreter and abort the process.
        importlib.import_module("torch._dynamo")
        uses_nccl = device.type == "cuda"
        dist.init_process_group("nccl" if uses_nccl else "gloo")
        try:
            yield
        except BaseException:
            if not uses_nccl:  # NCCL would wait ten minutes for the other processes
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier()

    def shard_batch(self, indices: np.ndarray) -> tuple[np.ndarray, float]:
        """Return this process's indices and their fraction of the batch. An empty shard becomes
        the whole batch with fraction 0, because every process must join every all-reduce."""
        shard = indices[self.rank :: self.world_size]
        if len(shard) == 0:
            return indices, 0.0
        return shard, len(shard) / len(indices)

    def all_reduce_mean(self, value: Tensor) -> Tensor:
        """Return the mean of `value` over the processes, weighted by `batch_fraction`."""
        if self.world_size == 1:
            return value
        total = (value * self.batch_fraction).contiguous()
        dist.all_reduce(total)
        return total

    def average_gradients(self, network: nn.Module) -> None:
        """Register hooks that average the gradients after each backward pass, before clipping.

        They are sent in one all-reduce and in the parameters' order, because the order in which
        they are computed can differ between shards. Buffers, such as batch norm's, stay local.
        """
        if self.world_size == 1:
            return
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        pending_gradients: dict[Tensor, Tensor] = {}

        def all_reduce_gradients() -> None:
            gradients = [pending_gradients.pop(p) for p in parameters if p in pending_gradients]
            flat_mean = self.all_reduce_mean(torch.cat([grad.ravel() for grad in gradients]))
            chunks = flat_mean.split([grad.numel() for grad in gradients])
            means = [chunk.view_as(grad) for chunk, grad in zip(chunks, gradients)]
            torch._foreach_copy_(gradients, means)

        def record_gradient(parameter: Tensor) -> None:
            if not pending_gradients:  # run at the end of the pass, as DistributedDataParallel does
                torch.autograd.Variable._execution_engine.queue_callback(all_reduce_gradients)
            assert parameter.grad is not None
            pending_gradients[parameter] = parameter.grad

        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(record_gradient)
