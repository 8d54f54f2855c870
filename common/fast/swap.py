"""`accelerate`, which swaps the classes of a network's leaf layers for faster subclasses."""

import os

from torch import Tensor, nn

from common.fast.dropout import FastDropout
from common.fast.gru import FastEmbedding, FastGRU
from common.fast.linear import FastLinear, WeightNormLinear, is_weight_norm_linear


class SingleRowBatchNorm(nn.BatchNorm1d):
    """Also accepts one row, which a last batch of one image with one region produces."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1 or input.ndim > 2:
            return super().forward(input)
        return super().forward(input.expand(2, -1))[:1]  # a duplicated row has the same statistics


REPLACEMENT_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: FastLinear,
    nn.Embedding: FastEmbedding,
    nn.GRU: FastGRU,
    nn.Dropout: FastDropout,
    nn.BatchNorm1d: SingleRowBatchNorm,
}


def to_float32(x: Tensor) -> Tensor:
    """Upcast a 16-bit tensor to float32. Wider dtypes are unchanged."""
    return x.float() if x.itemsize < 4 else x


def _upcast_output(module: nn.Module, inputs: object, output: object) -> object:
    return to_float32(output) if isinstance(output, Tensor) else output


def _register_upcast_hook(module: nn.Module) -> None:
    if _upcast_output not in module._forward_hooks.values():
        module.register_forward_hook(_upcast_output)


def _swap_class(module: nn.Module) -> None:
    if is_weight_norm_linear(module):
        module.__class__ = WeightNormLinear
    elif type(module) in REPLACEMENT_CLASSES:
        module.__class__ = REPLACEMENT_CLASSES[type(module)]


def accelerate[Network: nn.Module](network: Network) -> Network:
    """Speed up `network` in place and return it. Its logits stay float32 under autocast."""
    for module in network.modules():
        if not os.environ.get("VQA_PLAIN"):
            _swap_class(module)
        classifier = getattr(module, "classifier", None)
        if isinstance(classifier, nn.Module):
            _register_upcast_hook(classifier)
    if not hasattr(network, "classifier"):
        _register_upcast_hook(network)
    return network
