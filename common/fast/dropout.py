"""Dropout whose random bits come from NumPy, which generates them faster on a CPU."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from common.fast.layer import FastLayer, is_cpu_without_autocast

MAX_32_BIT_DRAWS = 2**14  # a larger mask uses 16-bit draws, which resolve the rate to 1 in 65,536


def sample_keep_mask(like: Tensor, rate: float) -> Tensor:
    """Return a mask in the shape of `like` that is 0 with probability `rate`, and else 1."""
    if not like.is_cpu:
        return torch.rand_like(like) >= rate
    generator = np.random.SFC64(int(torch.randint(2**62, ())))  # so it follows torch.manual_seed
    count = like.numel()
    bytes_per_draw = 2 if count > MAX_32_BIT_DRAWS else 4
    random_words = generator.random_raw(math.ceil(count * bytes_per_draw / 8))  # uint64
    draws = random_words.view(f"u{bytes_per_draw}")[:count]
    keep = draws >= int(rate * 256**bytes_per_draw)
    return torch.from_numpy(keep.view(np.uint8).reshape(like.shape))


class FastDropout(FastLayer, nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        is_active = self.training and 0 < self.p < 1
        if self.inplace or not (is_active and is_cpu_without_autocast(input)):
            return super().forward(input)
        mask = sample_keep_mask(input, self.p).to(input.dtype)
        return input * mask.mul_(1 / (1 - self.p))
