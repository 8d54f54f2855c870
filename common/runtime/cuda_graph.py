"""--cuda-graph: capture a whole training step as one CUDA graph, and replay it for each batch.

A replay launches the recorded kernels and runs no Python. So a step is captured only after eager
(ordinary) steps have shown that it always runs the same operations, and it is traced again from
time to time. If a check fails, one line names the cause and all later steps are eager.
"""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from tqdm import tqdm

from common.errors import InputError
from updn import Losses

WARMUP_STEPS = 7  # eager steps before the capture; all but the first are traced
RETRACE_INTERVAL = 200  # replays between two traced steps
UPDATE_TOLERANCE = 0.1  # of the update's norm; Adamax amplifies rounding errors in tiny gradients
LOSS_TOLERANCE = 0.01
HOST_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

type Arguments = tuple[tuple[object, ...], dict[str, object]]  # a call's args and kwargs


def check_support(device: torch.device, world_size: int) -> None:
    if world_size > 1:
        raise InputError(f"--cuda-graph needs one process, not torchrun's {world_size}; omit it")
    if device.type != "cuda":
        raise InputError(f"--cuda-graph needs a CUDA device, but this run uses {device}; omit it")


def print_fallback(reason: str) -> None:
    tqdm.write(f"--cuda-graph: {reason}; continuing without a graph", sys.stderr)


class StepTrace(TorchDispatchMode):
    """Records the operations of an eager step, with everything that a graph would freeze: scalar
    arguments, shapes, and the addresses of the tensors that outlive the step."""

    def __init__(self, batch: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operations: list[list[str]] = []  # each is a name, followed by the arguments
        self.host_sync: str | None = None  # the first operation that needed the host
        # Weights, optimizer state and constants, by address. The references prevent address reuse.
        self.persistent_storages: dict[int, UntypedStorage] = {}
        self._temporary_addresses = {tensor.untyped_storage().data_ptr() for tensor in batch}

    def __torch_dispatch__(
        self, operation: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        inputs = tree_leaves((args, kwargs))
        self.operations.append([str(operation), *map(self._record_argument, inputs)])
        result = operation(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for output in outputs:
            if output.layout == torch.strided:
                self._temporary_addresses.add(output.untyped_storage().data_ptr())
        if self.host_sync is None and self._needs_host(operation, inputs, outputs):
            self.host_sync = str(operation)
        return result

    def _record_argument(self, value: object) -> str:
        if isinstance(value, UntypedStorage):  # how cuDNN's GRU is given its weights
            return f"a storage{self._record_storage(value)}"
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float | str) else type(value).__name__
        if value.device != self.device and value.ndim == 0:
            return repr(value.item())  # a kernel receives it as a scalar
        description = f"{value.dtype}{list(value.shape)}"
        if value.device != self.device or value.layout != torch.strided:
            return description
        return description + self._record_storage(value.untyped_storage())

    def _record_storage(self, storage: UntypedStorage) -> str:
        address = storage.data_ptr()
        if storage.nbytes() and address not in self._temporary_addresses:
            self.persistent_storages[address] = storage
        return f" at {address:#x}" if address in self.persistent_storages else ""

    def _needs_host(
        self, operation: OpOverload, inputs: list[object], outputs: list[Tensor]
    ) -> bool:
        """Whether `operation` waits for a value on the device, or uses an array on the host."""
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if any(x.device != self.device and x.ndim and x.numel() for x in tensors + outputs):
            return True
        if not any(tensor.device == self.device for tensor in tensors):
            return False
        if operation is torch.ops.aten.index.Tensor:  # only a mask makes its shape dynamic
            return any(index.dtype == torch.bool for index in tensors[1:])
        is_copy_from_host = operation is torch.ops.aten.lift_fresh.default  # torch.tensor(...)
        return is_copy_from_host or not HOST_SYNC_TAGS.isdisjoint(operation.tags)

    def find_difference(self, previous: StepTrace) -> str | None:
        """Describe the first operation or argument that differs from `previous`."""
        for old, new in zip_longest(previous.operations, self.operations, fillvalue=["nothing"]):
            if old[0] != new[0]:
                return f"the step ran {new[0]} where it had run {old[0]}"
            for old_argument, new_argument in zip_longest(old, new):
                if old_argument != new_argument:
                    return f"an argument of {new[0]} changed from {old_argument} to {new_argument}"
        return None


def capture_graph(function: Callable[[], Losses]) -> tuple[Callable[[], None], Losses]:
    """Record `function`'s kernels without running them. Return the function that replays them,
    and the tensors that each replay overwrites."""
    gc.collect()  # destroying an earlier run's graph during the capture would invalidate it
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    # The default error mode forbids the data loader's threads to allocate and synchronize.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        losses = function()
    return graph.replay, losses


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.get_device_module(device).Stream()


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. Eager steps use the capture stream too, because
    autograd nodes that outlive a step remember their stream."""
    backend = torch.get_device_module(device)
    caller_stream = backend.current_stream()
    capture_stream = _get_capture_stream(device)
    capture_stream.wait_stream(caller_stream)
    try:
        with backend.stream(capture_stream):
            yield
    finally:
        caller_stream.wait_stream(capture_stream)


def _make_capturable(optimizer: Optimizer) -> None:
    """Keep `optimizer`'s step counts on the device, where a replay can increment them."""
    if "capturable" not in optimizer.defaults:
        return
    for group in optimizer.param_groups:
        group["capturable"] = True
    for parameter, state in optimizer.state.items():  # not empty after resuming
        if "step" in state:
            state["step"] = state["step"].to(parameter.device)
    optimizer.register_state_dict_post_hook(_clear_capturable)
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


def _clear_capturable(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """`load_state_dict` restores this setting, and the run may resume without a graph."""
    for group in state_dict["param_groups"]:
        group["capturable"] = False


class GraphedStep:
    """Called like `step`, which updates `modules` with `optimizers` and returns scalar losses.

    Its tensor arguments are the batch, and its other arguments must stay equal. A batch of another
    shape than the first one gets an eager step. The returned tensors stay valid after later calls.
    """

    def __init__(
        self,
        step: Callable[..., Losses],
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
    ) -> None:
        self.step = step
        self.modules = modules
        self.optimizers = optimizers
        self.replay_count = 0
        self.fallback_reason: str | None = None
        self._eager_count = 0  # of batches with the first one's shape
        self._trace: StepTrace | None = None
        self._replays_until_trace = 0
        self._replay_graph: Callable[[], None] | None = None
        self._static_batch: list[Tensor] = []
        self._static_losses: Losses = {}

    def request_trace(self) -> None:
        """Trace the next step. Call this when a Python value that it reads may have changed."""
        self._replays_until_trace = 0

    def __call__(self, *args: object, **kwargs: object) -> Losses:
        arguments = args, kwargs
        is_first_call = self._eager_count == 0
        if is_first_call:
            self._initialize(arguments)
        with _use_capture_stream(self._device):
            if is_first_call:  # not traced, since it creates the optimizers' state
                self._eager_count += 1
                return self._run_eager(arguments)
            if self.fallback_reason is None:
                self._check_settings(arguments)
            if self.fallback_reason or self._get_shapes(arguments) != self._shapes:
                return self._run_eager(arguments)
            if self._eager_count < WARMUP_STEPS or self._replays_until_trace == 0:
                return self._run_traced(arguments)
            if self._replay_graph is None:
                return self._capture_and_verify(arguments)
            self.replay_count += 1
            self._replays_until_trace -= 1
            return self._replay(arguments)

    def _initialize(self, arguments: Arguments) -> None:
        """Not in __init__, since a run loads its saved state between that and the first step."""
        self._parameters = list(nn.ModuleList(self.modules).parameters())
        self._device = self._parameters[0].device
        for optimizer in self.optimizers:
            _make_capturable(optimizer)
        self._shapes = self._get_shapes(arguments)
        self._settings = self._get_settings(arguments)

    def _is_device_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device == self._device

    def _get_batch(self, arguments: Arguments) -> list[Tensor]:
        return list(filter(self._is_device_tensor, tree_leaves(arguments)))

    def _get_shapes(self, arguments: Arguments) -> list[tuple[torch.Size, torch.dtype]]:
        return [(tensor.shape, tensor.dtype) for tensor in self._get_batch(arguments)]

    def _get_settings(self, arguments: Arguments) -> dict[str, object]:
        """The Python values that are cheap enough to compare before every step."""

        def get_value(leaf: object) -> object:
            if self._is_device_tensor(leaf):
                return None  # a replay reads its current value
            return leaf.tolist() if isinstance(leaf, Tensor | np.ndarray) else leaf

        settings: dict[str, object] = {
            "an argument of the step": list(map(get_value, tree_leaves(arguments))),
            "requires_grad": [parameter.requires_grad for parameter in self._parameters],
        }
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for index, group in enumerate(groups):
            for key in sorted(group.keys() - {"params"}):
                settings[f"{key} of parameter group {index}"] = tree_map(get_value, group[key])
        return settings

    def _check_settings(self, arguments: Arguments) -> None:
        for name, value in self._get_settings(arguments).items():
            if name not in self._settings or value != self._settings[name]:
                self._fall_back(f"{name} changed")
                return

    def _run_eager(self, arguments: Arguments) -> Losses:
        args, kwargs = arguments
        return {name: loss.detach() for name, loss in self.step(*args, **kwargs).items()}

    def _run_traced(self, arguments: Arguments) -> Losses:
        trace = StepTrace(self._get_batch(arguments), self._device)
        self._eager_count += 1
        with trace:
            losses = self._run_eager(arguments)
        if trace.host_sync:
            self._fall_back(f"the step synchronizes with the host in {trace.host_sync}")
        elif self._trace and (difference := trace.find_difference(self._trace)):
            self._fall_back(difference)
        else:
            self._trace = trace
            self._replays_until_trace = RETRACE_INTERVAL
        return losses

    def _replay(self, arguments: Arguments) -> Losses:
        assert self._replay_graph
        for static, tensor in zip(self._static_batch, self._get_batch(arguments), strict=True):
            static.copy_(tensor)
        self._replay_graph()
        return {name: loss.clone() for name, loss in self._static_losses.items()}

    def _capture_and_verify(self, arguments: Arguments) -> Losses:
        """Capture the step, replay it, and undo that. Then compare with an eager step."""
        try:
            with self._restore_state_afterwards():
                self._capture(arguments)
                initial_weights = self._flatten_weights()
                replay_losses = self._replay(arguments)
                replay_update = self._flatten_weights() - initial_weights
        except Exception as error:
            cause = error.__context__ or error  # ending a failed capture raises a second error
            first_line = str(cause).partition("\n")[0]
            self._fall_back(f"the capture failed ({type(cause).__name__}: {first_line})")
        if self.fallback_reason:  # outside the handler, whose traceback holds the capture's memory
            return self._run_eager(arguments)

        losses = self._run_eager(arguments)
        update = self._flatten_weights() - initial_weights
        if not (replay_update - update).norm() <= UPDATE_TOLERANCE * update.norm():
            self._fall_back("the first replay and an eager step gave different weights")
        elif not _are_losses_close(replay_losses, losses):
            self._fall_back("the first replay and an eager step gave different losses")
        return losses

    def _capture(self, arguments: Arguments) -> None:
        static_arguments = tree_map(
            lambda leaf: leaf.clone() if self._is_device_tensor(leaf) else leaf, arguments
        )
        self._static_batch = self._get_batch(static_arguments)
        static_step = partial(self._run_eager, static_arguments)
        self._replay_graph, self._static_losses = capture_graph(static_step)

    def _flatten_weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._parameters])

    @contextmanager
    def _restore_state_afterwards(self) -> Iterator[None]:
        """Restore the random state, the gradients, and every persistent tensor of the step."""
        assert self._trace
        storages = list(self._trace.persistent_storages.values())
        copies = [storage.clone() for storage in storages]
        gradients = [parameter.grad for parameter in self._parameters]
        try:
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                yield
        finally:
            for storage, copy in zip(storages, copies, strict=True):
                storage.copy_(copy)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient

    def _fall_back(self, reason: str) -> None:
        self.fallback_reason = reason
        self._trace = None
        self._replay_graph = None
        self._static_batch = []
        self._static_losses = {}
        print_fallback(reason)


def _are_losses_close(actual: Losses, expected: Losses) -> bool:
    return actual.keys() == expected.keys() and all(
        torch.allclose(actual[name], loss, rtol=LOSS_TOLERANCE, atol=1e-4)
        for name, loss in expected.items()
    )
