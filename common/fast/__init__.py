"""Faster layers with the same weights and results, swapped into a plain network from outside.

Only PyTorch's own leaf layers are swapped, each for a subclass, so a network's code always runs
as it is written. With the environment variable VQA_PLAIN=1, nothing is swapped.
"""

from common.fast.activation_cache import clear_cache, share_frozen_passes, share_passes
from common.fast.dropout import sample_keep_mask
from common.fast.swap import accelerate, to_float32

__all__ = [
    "accelerate",
    "clear_cache",
    "sample_keep_mask",
    "share_frozen_passes",
    "share_passes",
    "to_float32",
]
