"""A CPU GRU that computes the state of each distinct prefix in a batch once.

A state depends only on the tokens so far, and questions share their padding and first words.
On a GPU, finding the prefixes would synchronize with the host, so cuDNN processes every token.

The equations are `nn.GRU`'s, for a node with input x whose parent has state h:

    r = sigmoid(input_r + hidden_r)         input_*  = W_ih x + b_ih, in three chunks
    z = sigmoid(input_z + hidden_z)         hidden_* = W_hh h + b_hh, in three chunks
    n = tanh(input_n + r * hidden_n)
    state = (1 - z) * n + z * h

Shapes: N nodes of the prefix tree, hidden size H.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.fast.linear_functions import apply_linear
from common.fast.matmul import compute_linear, compute_weight_gradient
from common.fast.prefix_tree import PrefixTree, build_prefix_tree

ONEDNN_MIN_HIDDEN_SIZE = 256  # below this, oneDNN's compilation for each new shape dominates


def run_prefix_gru(gru: nn.GRU, embedding: nn.Embedding, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return `gru(embedding(tokens))` for a one-layer, unidirectional, batch-first GRU."""
    tree = build_prefix_tree(tokens.numpy())
    vectors = F.embedding(tree.distinct_tokens, embedding.weight, embedding.padding_idx)
    linear: Any = apply_linear if gru.hidden_size >= ONEDNN_MIN_HIDDEN_SIZE else F.linear
    token_inputs = linear(vectors, gru.weight_ih_l0, gru.bias_ih_l0)  # (distinct tokens, 3 H)
    states = PrefixGRUFunction.apply(token_inputs, gru.weight_hh_l0, gru.bias_hh_l0, tree)
    last_nodes = tree.node_indices[None, :, -1]
    return F.embedding(tree.node_indices, states), F.embedding(last_nodes, states)


class PrefixGRUFunction(torch.autograd.Function):
    """Computes the (N, H) states, level by level.

    The backward pass is explicit so that the gradient of W_hh is one product, not one per level.
    """

    @staticmethod
    def forward(
        ctx: Any, token_inputs: Tensor, weight_hh: Tensor, bias_hh: Tensor, tree: PrefixTree
    ) -> Tensor:
        hidden_size = weight_hh.shape[1]
        linear = compute_linear if hidden_size >= ONEDNN_MIN_HIDDEN_SIZE else F.linear
        inputs = token_inputs.index_select(0, tree.token_indices)  # (N, 3 H)
        gates = torch.empty_like(inputs)  # holds hidden_*, then r, z and hidden_n
        candidates = inputs[:, -hidden_size:].clone()  # holds input_n, then n
        states = inputs.new_empty(len(inputs), hidden_size)

        # One split of each buffer is much faster than one slice per level.
        sizes = tree.level_sizes
        input_rz = inputs[:, :-hidden_size].split_with_sizes(sizes)
        hidden = gates.split_with_sizes(sizes)
        rz = gates[:, :-hidden_size].split_with_sizes(sizes)
        r, z, hidden_n = (chunk.split_with_sizes(sizes) for chunk in gates.chunk(3, 1))
        n = candidates.split_with_sizes(sizes)
        level_states = states.split_with_sizes(sizes)

        h = weight_hh.new_zeros(1, hidden_size)  # the root's state
        for level, branching in enumerate(tree.branchings):
            parent_hidden = linear(h, weight_hh, bias_hh)
            if branching is None:
                hidden[level].copy_(parent_hidden)
            else:
                torch.index_select(parent_hidden, 0, branching.parent_indices, out=hidden[level])
                h = h.index_select(0, branching.parent_indices)
            rz[level].add_(input_rz[level]).sigmoid_()
            n_array = n[level].addcmul_(r[level], hidden_n[level]).numpy()
            np.tanh(n_array, out=n_array)  # faster than torch.tanh
            h = torch.lerp(n[level], h, z[level], out=level_states[level])

        ctx.tree = tree
        ctx.save_for_backward(weight_hh, gates, candidates, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the fast GRU has no second derivative; set VQA_PLAIN=1")
        tree: PrefixTree = ctx.tree
        weight_hh, gates, candidates, states = ctx.saved_tensors
        hidden_size = weight_hh.shape[1]

        node_grads, d_input_n = _compute_state_derivatives(gates, candidates, states)
        grad_states = F.pad(grad_output, (0, 0, 1, 0))  # (1 + N, H), with the root first
        grad_hidden = _backpropagate_levels(tree, weight_hh, node_grads, grad_states)

        # The root's state is zero, so its row adds nothing to the weight's gradient.
        parent_states = states[: len(grad_hidden) - 1]
        if hidden_size >= ONEDNN_MIN_HIDDEN_SIZE:
            grad_weight = compute_weight_gradient(grad_hidden[1:], parent_states)
        else:
            grad_weight = grad_hidden[1:].T @ parent_states

        # input_r and input_z have the gradients of hidden_r and hidden_z. input_n bypasses r.
        torch.mul(d_input_n, grad_states[1:], out=node_grads[:, 2])
        token_grads = F.embedding_bag(
            tree.nodes_by_token, node_grads.flatten(1), tree.token_offsets, mode="sum"
        )
        return token_grads[:, : 3 * hidden_size], grad_weight, grad_hidden.sum(0), None


def _compute_state_derivatives(gates: Tensor, n: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Return the elementwise derivatives of each node's state.

    The first tensor, (N, 4, H), is with respect to hidden_r, hidden_z, hidden_n and h. The second,
    (N, H), is with respect to input_n.
    """
    r, z, hidden_n = gates.chunk(3, 1)
    one_minus_z = 1 - z
    d_input_n = torch.ops.aten.tanh_backward(one_minus_z, n)  # (1 - z) (1 - n²)
    derivatives = n.new_empty(len(n), 4, n.shape[1])
    d_hidden_r, d_hidden_z, d_hidden_n, d_h = derivatives.unbind(1)
    torch.mul(d_input_n, r, out=d_hidden_n)
    torch.mul(d_hidden_n, hidden_n, out=d_hidden_r)
    d_hidden_r.addcmul_(d_hidden_r, r, value=-1)  # times 1 - r
    torch.sub(states, n, out=d_hidden_z).mul_(one_minus_z)  # (h - n) z (1 - z)
    d_h.copy_(z)
    return derivatives, d_input_n


def _backpropagate_levels(
    tree: PrefixTree, weight_hh: Tensor, node_grads: Tensor, grad_states: Tensor
) -> Tensor:
    """Return the gradient of hidden_* for each parent, (1 + N - leaves, 3 H), with the root first.

    In place, `grad_states` accumulates what each node receives from its children, and `node_grads`
    is multiplied by it, which turns derivatives of the states into gradients of the loss.
    """
    hidden_size = weight_hh.shape[1]
    linear = compute_linear if hidden_size >= ONEDNN_MIN_HIDDEN_SIZE else F.linear
    transposed_weight = weight_hh.T
    sizes = tree.level_sizes
    level_grads = node_grads.split_with_sizes(sizes)
    level_grad_states = grad_states[1:, None].split_with_sizes(sizes)
    parent_grad_states = grad_states.split_with_sizes([1, *sizes])
    child_indices = torch.arange(sizes[-1])

    grad_hidden_by_level = []
    for level in reversed(range(len(sizes))):
        grads = level_grads[level].mul_(level_grad_states[level]).flatten(1)
        branching = tree.branchings[level]
        if branching is not None:  # sum over the children of each parent
            children = child_indices[: sizes[level]]
            grads = F.embedding_bag(children, grads, branching.first_child_indices, mode="sum")
        grad_hidden, grad_h = grads.split_with_sizes([3 * hidden_size, hidden_size], 1)
        parent_grad_states[level].add_(grad_h).add_(linear(grad_hidden, transposed_weight))
        grad_hidden_by_level.append(grad_hidden)
    return torch.cat(grad_hidden_by_level[::-1])
