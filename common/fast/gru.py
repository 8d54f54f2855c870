"""A GRU that recovers the tokens behind its input, and the embedding that records them.

With the tokens, the GRU can reuse an earlier pass's states, and on a CPU it can compute each
distinct prefix once (see prefix_gru.py).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.fast.activation_cache import TensorState, get_tensor_state
from common.fast.layer import FastLayer
from common.fast.prefix_gru import run_prefix_gru

AUTOCAST_GRU = False  # autocast may run cuDNN's GRU in float16, where small gradients underflow


class EmbeddingLookup(NamedTuple):
    """The lookup that produced a tensor of word vectors, and the state of all three just after."""

    embedding: nn.Embedding
    tokens: Tensor
    vectors_state: TensorState
    tokens_version: int
    weight_version: int


def _record_lookup(embedding: nn.Embedding, tokens: Tensor, vectors: Tensor) -> EmbeddingLookup:
    vectors_state = get_tensor_state(vectors)
    return EmbeddingLookup(
        embedding, tokens, vectors_state, tokens._version, embedding.weight._version
    )


class FastEmbedding(FastLayer, nn.Embedding):
    """Attaches an `EmbeddingLookup` to its output."""

    def forward(self, input: Tensor) -> Tensor:
        vectors = super().forward(input)
        if not (vectors.is_inference() or input.is_inference()):  # those have no version counter
            vars(vectors)["lookup"] = _record_lookup(self, input, vectors)
        return vectors


def _get_repeatable_lookup(vectors: Tensor) -> EmbeddingLookup | None:
    """Return the lookup of `vectors` if repeating it gives the same values and gradients."""
    lookup: EmbeddingLookup | None = getattr(vectors, "lookup", None)
    if lookup is None or lookup.tokens.ndim != 2:
        return None
    if vectors.retains_grad or vectors._backward_hooks:  # their own gradient is observed
        return None
    embedding = lookup.embedding
    if embedding.scale_grad_by_freq or embedding.sparse or embedding.max_norm:
        return None
    if vectors.requires_grad != (torch.is_grad_enabled() and embedding.weight.requires_grad):
        return None
    current = _record_lookup(embedding, lookup.tokens, vectors)
    return lookup if current == lookup else None


class FastGRU(FastLayer, nn.GRU):
    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        """As in `nn.GRU`, `input` is a tensor or a `PackedSequence`."""
        device_type = "cuda" if input.data.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device_type) or (AUTOCAST_GRU and device_type == "cuda"):
            return self._compute_outputs(input, hx)
        with torch.autocast(device_type, enabled=False):
            return self._compute_outputs(input, hx)

    def _compute_outputs(self, input: Any, hx: Tensor | None) -> Any:
        weights: Any = list(self._parameters.values())
        is_single_layer = self.num_layers == 1 and not self.bidirectional
        is_supported = is_single_layer and self.bias and self.batch_first and hx is None
        lookup = None
        if is_supported and not self._forward_pre_hooks:
            lookup = _get_repeatable_lookup(input)
        if lookup is None:
            return super().forward(input.to(weights[0].dtype), hx)
        if self.activation_cache is None:
            return self._encode_tokens(lookup)

        # The vectors' norm stands for the embedding's state, which would be slow to read in full.
        embedding_state = (
            lookup.embedding,
            lookup.weight_version,
            lookup.embedding.weight.requires_grad,
            lookup.vectors_state.squared_norm,
        )
        states, last_state = self.activation_cache.get_or_compute(
            self, [lookup.tokens, *weights], lambda: self._encode_tokens(lookup), embedding_state
        )
        return states.clone(), last_state.clone()  # callers may modify them

    def _encode_tokens(self, lookup: EmbeddingLookup) -> tuple[Tensor, Tensor]:
        """Return every state (B, T, H) and the last state (1, B, H)."""
        embedding = lookup.embedding
        if lookup.tokens.is_cpu:
            return run_prefix_gru(self, embedding, lookup.tokens)
        # cuDNN supports a backward pass only in training mode. One layer has no dropout.
        was_training = self.training
        self.train(was_training or torch.is_grad_enabled())
        try:
            vectors = F.embedding(lookup.tokens, embedding.weight, embedding.padding_idx)
            return super().forward(vectors)
        finally:
            self.train(was_training)
