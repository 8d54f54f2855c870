"""The number of kernels that a step would launch on a GPU, counted on the meta device."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tools.bench.steps import Sizes, Variant, build_step


class LaunchCounter(TorchDispatchMode):
    """Counts the operations on the meta device, other than views and allocations."""

    count = 0

    def __torch_dispatch__(
        self, operation: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = operation.overloadpacket.__name__
        first_argument = next(iter(tree_leaves(args)), None)
        is_on_device = operation.namespace == "aten" and getattr(first_argument, "is_meta", True)
        if is_on_device and not (operation.is_view or "empty" in name or "view" in name):
            self.count += 1
        if name == "_local_scalar_dense" and is_on_device:
            return True  # TDS asks whether any question is reliable
        if name == "_fused_sgd_":  # which has no meta kernel
            return None
        return operation(*args, **(kwargs or {}))


def count_launches(method: str) -> int:
    """Count in the second step, in float32, and without the GRU, which is one call of cuDNN."""
    device = torch.device("meta")
    v = torch.zeros(8, 4, 32, device=device)
    q = torch.zeros(8, 14, dtype=torch.long, device=device)
    a = torch.zeros(8, 50, device=device)
    with (  # choose the foreach and fused kernels, as on CUDA
        patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", _get_meta),
        patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", _get_meta),
        patch("torch.optim.optimizer._get_fused_kernels_supported_devices", _get_meta),
        patch.object(nn.GRU, "forward", lambda _, x, hx=None: (x, x[None, :, -1])),
    ):
        _, step = build_step(method, Variant.OPTIMIZED, Sizes(4, 32, 16, 100, 50), 16, device)
        for _ in range(2):
            with LaunchCounter() as counter:
                step(v, q, a)
    return counter.count


def _get_meta() -> list[str]:
    return ["meta"]


def count_all_launches() -> Iterator[list[str]]:
    yield ["a step", "kernel launches, without the GRU"]
    for method in ("GenB", "TDS", "UpDn"):
        yield [method, str(count_launches(method))]
