"""Autograd functions for linear layers, with weight norm applied as one scalar factor.

Weight norm is weight = gain * direction / ||direction||, with one gain for the whole matrix.
"""

import math
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.fast.matmul import compute_scaled_linear, compute_weight_gradient

ROW_SKIPPING_MIN_MACS = 2**28  # from this size, searching for rows with zero gradient pays off
ROW_SKIPPING_MAX_FRACTION = 0.8  # with more nonzero rows than this, gathering them does not


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gain: Tensor | None = None
) -> Tensor:
    """`F.linear` on a CPU. With a `gain`, `weight` is the direction of weight norm."""
    if torch.is_grad_enabled():
        return LinearFunction.apply(x, weight, bias, gain)
    _, scale = _compute_norm_and_scale(weight, gain)
    return compute_scaled_linear(x, weight, scale, bias)


def _compute_norm_and_scale(direction: Tensor, gain: Tensor | None) -> tuple[float, float]:
    """Return ||direction|| and gain / ||direction||. Both are 1 without a `gain`."""
    if gain is None:
        return 1, 1
    flat = direction.ravel()
    norm = flat.dot(flat).item() ** 0.5
    if norm == 0:
        return math.nan, math.nan  # as in PyTorch's weight norm
    return norm, gain.item() / norm


def _drop_zero_gradient_rows(grad_output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the rows that add nothing to the parameters' gradients, such as those a loss masks."""
    is_nonzero = grad_output.amax(1).ne(0) | grad_output.amin(1).ne(0)
    indices = is_nonzero.nonzero()[:, 0]
    if len(indices) >= ROW_SKIPPING_MAX_FRACTION * len(x):
        return grad_output, x
    return grad_output.index_select(0, indices), x.index_select(0, indices)


def _compute_differentiable_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """The backward pass of `LinearFunction` under `create_graph=True`, left to autograd."""
    inputs = ctx.saved_tensors
    x, weight, bias, gain = inputs
    if gain is not None:
        weight = weight * (gain / weight.norm())
    required_inputs = list(compress(inputs, ctx.needs_input_grad))
    output = F.linear(x, weight, bias)
    grads = iter(torch.autograd.grad(output, required_inputs, grad_output, create_graph=True))
    return tuple(next(grads) if is_required else None for is_required in ctx.needs_input_grad)


class LinearFunction(torch.autograd.Function):
    """A linear layer that never materializes the normalized weight in its autograd graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gain: Tensor | None
    ) -> Tensor:
        ctx.norm, ctx.scale = _compute_norm_and_scale(weight, gain)
        ctx.save_for_backward(x, weight, bias, gain)
        output = compute_scaled_linear(x, weight, ctx.scale, bias)
        return output.detach()  # autograd would reject an in-place ReLU on a view

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _compute_differentiable_gradients(ctx, grad_output)
        x, weight, _, gain = ctx.saved_tensors
        needs_grad_x, _, needs_grad_bias, _ = ctx.needs_input_grad
        out_features, in_features = weight.shape
        rows = x.reshape(-1, in_features)
        grad_output = grad_output.reshape(-1, out_features)

        grad_x = None
        if needs_grad_x:
            grad_x = compute_scaled_linear(grad_output, weight.T, ctx.scale).view_as(x)
        if rows.numel() * out_features >= ROW_SKIPPING_MIN_MACS:
            grad_output, rows = _drop_zero_gradient_rows(grad_output, rows)
        grad_bias = grad_output.sum(0) if needs_grad_bias else None
        grad_weight = compute_weight_gradient(grad_output, rows)
        if gain is None:
            return grad_x, grad_weight, grad_bias, None

        # The gain gets the component along the direction, and the direction gets the remainder.
        component = grad_weight.ravel().dot(weight.ravel()).item() / ctx.norm
        grad_direction = grad_weight.sub_(weight, alpha=component / ctx.norm).mul_(ctx.scale)
        return grad_x, grad_direction, grad_bias, gain.new_full((), component)


class WeightNormFunction(torch.autograd.Function):
    """Materializes the normalized weight, in half the kernel launches that autograd needs."""

    @staticmethod
    def forward(ctx: Any, gain: Tensor, direction: Tensor) -> Tensor:
        norm = direction.norm()
        ctx.save_for_backward(gain, direction, norm)
        return direction * (gain / norm)

    @staticmethod
    def backward(ctx: Any, grad_weight: Tensor) -> tuple[Tensor, Tensor]:
        gain, direction, norm = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the norm in the graph
            norm = direction.norm()
        grad_gain = grad_weight.ravel().dot(direction.ravel()) / norm
        remainder = grad_weight.addcmul(direction, grad_gain / norm, value=-1)
        return grad_gain, remainder * (gain / norm)
