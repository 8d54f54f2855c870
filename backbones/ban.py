"""BAN: Bilinear Attention Networks (Kim et al., NeurIPS 2018).

The attention is a distribution over all pairs of a region and a token. Each of three glimpses pools
those pairs into one vector and adds it to every token's state. GenB's BAN code is unavailable, so
this follows GGE's: it has no counting module, no boxes and no padding mask.

    python genb.py --data cpv2 --backbone ban

Shapes: B questions, T tokens, K regions, hidden size H, G glimpses.
"""

import torch
from torch import Tensor, nn

from updn import make_classifier, make_embedding, make_fc_layer

NUM_GLIMPSES = 3


def make_dropout_fc_layer(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Dropout(0.2), make_fc_layer(in_features, out_features))


class Glimpse(nn.Module):
    def __init__(self, feature_dim: int, hidden: int) -> None:
        super().__init__()
        self.image = make_dropout_fc_layer(feature_dim, hidden)
        self.question = make_dropout_fc_layer(hidden, hidden)
        self.out = make_dropout_fc_layer(hidden, hidden)

    def forward(self, v: Tensor, states: Tensor, attention: Tensor) -> Tensor:
        attended_states = attention @ self.question(states)  # (B, K, H)
        pooled = (attended_states * self.image(v)).sum(1)  # (B, H)
        return states + self.out(pooled)[:, None]


class BAN(nn.Module):
    def __init__(
        self, vocab_size: int, num_answers: int, feature_dim: int, hidden: int, embed: int
    ) -> None:
        super().__init__()
        self.embedding = make_embedding(vocab_size, embed)
        self.gru = nn.GRU(embed, hidden, batch_first=True)
        self.key = nn.Sequential(make_dropout_fc_layer(feature_dim, 3 * hidden), nn.Dropout(0.5))
        self.query = make_dropout_fc_layer(hidden, 3 * hidden)
        # The paper's p, with weight normalization.
        self.direction = nn.Parameter(torch.randn(NUM_GLIMPSES, 1, 3 * hidden))
        self.gain = nn.Parameter(self.direction.detach().norm())
        self.glimpses = nn.ModuleList(Glimpse(feature_dim, hidden) for _ in range(NUM_GLIMPSES))
        self.classifier = make_classifier(hidden, hidden, num_answers)

    def encode_image(self, v: Tensor) -> Tensor:
        return v

    def encode_question(self, q: Tensor) -> Tensor:
        states, _ = self.gru(self.embedding(q))
        return states  # (B, T, H)

    def compute_bilinear_attention(self, v: Tensor, states: Tensor) -> Tensor:
        """Return (B, G, K, T) weights. There is no bias, which would cancel in the softmax."""
        p = self.direction * (self.gain / self.direction.norm())
        keys = (self.key(v)[:, None] * p).flatten(1, 2)  # (B, G K, 3 H)
        logits = (keys @ self.query(states).mT).unflatten(1, (NUM_GLIMPSES, -1))
        return logits.flatten(2).softmax(2).view(logits.shape)

    def attention(self, v: Tensor, states: Tensor) -> Tensor:
        """Return each region's total weight, (B, K), for plots."""
        return self.compute_bilinear_attention(v, states).sum(3).mean(1)

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        states = self.encode_question(q)
        attention_maps = self.compute_bilinear_attention(v, states).unbind(1)
        for glimpse, attention in zip(self.glimpses, attention_maps):
            states = glimpse(v, states, attention)
        return self.classifier(states.sum(1))
