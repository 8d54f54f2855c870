"""A network's cache of layer outputs, for methods that pass one batch through it several times.

A layer's output depends only on its input and its parameters. So it can be reused while those are
unchanged, whatever the code around the layer does.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook


class TensorState(NamedTuple):
    """Changes when a tensor is modified in place."""

    version: int
    requires_grad: bool
    squared_norm: float | None  # detects a write through `.data`, which leaves `version` unchanged


def get_tensor_state(tensor: Tensor) -> TensorState:
    squared_norm = None
    if tensor.is_cpu:  # on a GPU, reading a value would synchronize with the host
        flat = tensor.detach().ravel()
        squared_norm = flat.dot(flat).item()
    return TensorState(tensor._version, tensor.requires_grad, squared_norm)


class OptimizerStepCounter:
    """Counts the steps of all optimizers, since a fused step leaves `_version` unchanged."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._increment)

    def _increment(self, *hook_args: object) -> None:
        self.count += 1


@functools.cache
def _get_step_counter() -> OptimizerStepCounter:
    """Return the process's counter. Its hook is installed when the first cache is created."""
    return OptimizerStepCounter()


class CacheEntry(NamedTuple):
    state: list[object]
    dependencies: Sequence[Tensor]  # referenced, so that no other tensor can reuse their ids
    outputs: tuple[Tensor, ...]


class ActivationCache:
    """Holds outputs until a backward pass through one of them, an optimizer step or `clear`.

    With `expects_backward`, the outputs have an autograd graph even under `no_grad`, since a later
    pass may need one.
    """

    def __init__(self, expects_backward: bool = True) -> None:
        self.expects_backward = expects_backward
        self._entries: dict[Hashable, CacheEntry] = {}
        self._first_inputs: dict[nn.Module, tuple[Tensor, TensorState]] = {}
        self._step_count = _get_step_counter().count

    def __reduce__(self) -> tuple[object, ...]:
        """A copied or unpickled network gets an empty cache of its own."""
        return ActivationCache, (self.expects_backward,)

    def clear(self) -> None:
        self._entries.clear()
        self._first_inputs.clear()

    def _clear_after_optimizer_step(self) -> None:
        step_count = _get_step_counter().count
        if step_count != self._step_count:
            self._step_count = step_count
            self.clear()

    def get_first_input(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Return the first input of `layer`. If it has none or that was modified, record `x`."""
        self._clear_after_optimizer_step()
        if layer in self._first_inputs:
            first_input, state = self._first_inputs[layer]
            if state == get_tensor_state(first_input):
                return first_input
        self._entries.pop(layer, None)
        self._first_inputs[layer] = x, get_tensor_state(x)
        return x

    def get_or_compute(
        self,
        key: Hashable,
        dependencies: Sequence[Tensor],
        compute: Callable[[], tuple[Tensor, ...]],
        extra_state: object = None,
    ) -> tuple[Tensor, ...]:
        """Return `compute()`, or its earlier outputs if `dependencies` and `extra_state` match."""
        if torch.is_inference_mode_enabled():
            return compute()
        self._clear_after_optimizer_step()
        needs_graph = self.expects_backward or torch.is_grad_enabled()
        state: list[object] = [(id(tensor), get_tensor_state(tensor)) for tensor in dependencies]
        state += [extra_state, needs_graph]
        state += [torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")]
        entry = self._entries.get(key)
        if entry is not None and entry.state == state:
            return entry.outputs
        with torch.set_grad_enabled(needs_graph):
            outputs = compute()
        for output in outputs:
            if output.grad_fn:
                output.register_hook(functools.partial(_clear_on_backward, weakref.ref(self)))
        self._entries[key] = CacheEntry(state, dependencies, outputs)
        return outputs


def _clear_on_backward(cache_reference: weakref.ref[ActivationCache], grad: Tensor) -> None:
    """A backward pass frees the cached graphs. A strong reference would leak them in a cycle."""
    if cache := cache_reference():
        cache.clear()


def _set_cache(network: nn.Module, cache: ActivationCache | None) -> None:
    clear_cache(network)
    for module in network.modules():
        vars(module)["activation_cache"] = cache


def share_passes(network: nn.Module, enabled: bool = True) -> None:
    """Have an accelerated network reuse layer outputs when it sees one batch several times."""
    _set_cache(network, ActivationCache() if enabled else None)


@contextmanager
def share_frozen_passes(network: nn.Module) -> Iterator[None]:
    """Like `share_passes` within a `with` block, for passes that no backward pass follows."""
    previous_cache = vars(network).get("activation_cache")
    _set_cache(network, ActivationCache(expects_backward=False))
    try:
        yield
    finally:
        _set_cache(network, previous_cache)


def clear_cache(network: nn.Module) -> None:
    """Free the outputs that `network` has cached, so that it can share the next batch's."""
    cache = vars(network).get("activation_cache")
    if cache is not None:
        cache.clear()
