"""Matrix products on a CPU, without autograd. Large ones go to oneDNN."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

# PyTorch's products use MKL, which uses AVX-512 only on Intel CPUs. oneDNN uses it on all.
USE_ONEDNN = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
ONEDNN_MIN_MACS = 2**24  # below this many multiply-accumulates, oneDNN's overhead dominates
ONEDNN_MIN_DIM = 16


def is_large_product(x: Tensor, weight: Tensor) -> bool:
    out_features, in_features = weight.shape
    if x.numel() * out_features < ONEDNN_MIN_MACS:
        return False
    row_count = x.numel() // in_features
    return min(row_count, in_features, out_features) >= ONEDNN_MIN_DIM


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`."""
    if USE_ONEDNN and is_large_product(x, weight) and x.dtype == weight.dtype == torch.float32:
        if bias is not None:
            bias = bias.contiguous()  # oneDNN ignores its strides
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def compute_scaled_linear(
    x: Tensor, weight: Tensor, scale: float, bias: Tensor | None = None
) -> Tensor:
    """Return `F.linear(x, scale * weight, bias)`."""
    if scale == 1:
        return compute_linear(x, weight, bias)
    if x.ndim == 2 and not is_large_product(x, weight):
        addend = x.new_zeros(()) if bias is None else bias
        return torch.addmm(addend, x, weight.T, alpha=scale)
    if x.numel() < weight.numel():  # oneDNN has no `alpha`, so scale the smaller operand
        return compute_linear(x * scale, weight, bias)
    return compute_linear(x, weight * scale, bias)


def compute_weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    """Return `grad_output.T @ x`, from (N, out) and (N, in) to (out, in)."""
    row_count, out_features = grad_output.shape
    if out_features > x.shape[1] and row_count > 2 * out_features:
        # oneDNN copies its first operand, so the narrower of two tall matrices goes first.
        return compute_linear(x.T, grad_output.T).T.contiguous()
    return compute_linear(grad_output.T, x.T)
