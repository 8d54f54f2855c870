"""The base class of the fast layers."""

from typing import Self

import torch
from torch import Tensor, nn

from common.fast.activation_cache import ActivationCache


def is_cpu_without_autocast(x: Tensor) -> bool:
    """Whether the values of `x` can be read without a device sync, and keep their dtype."""
    return x.is_cpu and not torch.is_autocast_enabled("cpu")


class FastLayer(nn.Module):
    """A leaf layer: none of its submodules depends on the training mode."""

    activation_cache: ActivationCache | None = None  # the network's, set by `share_passes`

    def train(self, mode: bool = True) -> Self:
        vars(self)["training"] = mode  # Module.__setattr__ is slow, and TDS switches at every step
        return self
