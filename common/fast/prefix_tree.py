"""The distinct prefixes of a batch of token sequences, as a tree (a trie) stored in arrays.

A node is a prefix: its parent plus one token. The root is the empty prefix. Level t holds the
prefixes of t + 1 tokens. Nodes are numbered level by level, without the root, and the children of
one parent are adjacent. For "a b", "a c" and "a b", the levels are [a] and [a b, a c].
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Branching(NamedTuple):
    """Links a level to the previous one. Indices count from the start of a level."""

    parent_indices: Tensor  # for each node of this level
    first_child_indices: Tensor  # for each node of the previous level


class PrefixTree(NamedTuple):
    level_sizes: list[int]
    branchings: list[Branching | None]  # None for a level where each parent has one child
    node_indices: Tensor  # (B, T): the node of each sequence's first t + 1 tokens
    distinct_tokens: Tensor  # sorted
    token_indices: Tensor  # each node's last token, as an index into `distinct_tokens`
    nodes_by_token: Tensor  # the nodes, sorted by their last token
    token_offsets: Tensor  # where each distinct token starts in `nodes_by_token`


def build_prefix_tree(sequences: np.ndarray) -> PrefixTree:
    """Build the tree of `sequences`, a (B, T) array of tokens."""
    order = np.lexsort(sequences.T[::-1])
    tokens = sequences[order].T  # (T, B); sequences with a common prefix are adjacent

    # A sequence starts a node from the first position at which it differs from its predecessor.
    starts_node = np.ones(tokens.shape, bool)
    np.logical_or.accumulate(tokens[:, 1:] != tokens[:, :-1], out=starts_node[:, 1:])
    level_sizes = starts_node.sum(1).tolist()
    sorted_node_indices = starts_node.cumsum().reshape(tokens.shape) - 1

    node_tokens = tokens[starts_node]
    distinct_tokens = np.flatnonzero(np.bincount(node_tokens))
    nodes_by_token = node_tokens.argsort(kind="stable")
    return PrefixTree(
        level_sizes=level_sizes,
        branchings=_find_branchings(starts_node, level_sizes),
        node_indices=torch.from_numpy(sorted_node_indices.T[order.argsort()]),
        distinct_tokens=torch.from_numpy(distinct_tokens),
        token_indices=torch.from_numpy(distinct_tokens.searchsorted(node_tokens)),
        nodes_by_token=torch.from_numpy(nodes_by_token),
        token_offsets=torch.from_numpy(node_tokens[nodes_by_token].searchsorted(distinct_tokens)),
    )


def _find_branchings(starts_node: np.ndarray, level_sizes: list[int]) -> list[Branching | None]:
    index_in_level = starts_node.cumsum(1) - 1  # (T, B)
    branchings: list[Branching | None] = []
    parent_count = 1  # the root
    for level, size in enumerate(level_sizes):
        if size == parent_count:
            branchings.append(None)
            continue
        parents = index_in_level[level - 1][starts_node[level]] if level else np.zeros(size, int)
        first_children = parents.searchsorted(np.arange(parent_count))
        branchings.append(Branching(torch.from_numpy(parents), torch.from_numpy(first_children)))
        parent_count = size
    return branchings
