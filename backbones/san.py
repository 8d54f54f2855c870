"""SAN: Stacked Attention Networks (Yang et al., CVPR 2016), on region features.

The question is projected to a query u with the dimension of the features. In each of two hops, u
attends over the regions, and their weighted sum is added to u. GenB's SAN code is unavailable, so
the sizes are CF-VQA's: an attention dimension of 512 at --hidden 1024. That code's factored
projections, which are linear, and its dropout inside the second hop are omitted.

    python genb.py --data cpv2 --backbone san

Shapes: B questions, K regions of dimension D, hidden size H.
"""

from torch import Tensor, nn

from updn import EncodedImage, make_classifier, make_embedding, make_fc_layer, pool_regions

NUM_HOPS = 2


class Hop(nn.Module):
    def __init__(self, feature_dim: int, attention_dim: int) -> None:
        super().__init__()
        self.key = nn.Linear(feature_dim, attention_dim, bias=False)
        self.query = nn.Linear(feature_dim, attention_dim)
        self.score = nn.Linear(attention_dim, 1, bias=False)

    def forward(self, v: Tensor, keys: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        joint = (keys + self.query(u)[:, None]).tanh()
        weights = self.score(joint)[..., 0].softmax(1)  # (B, K)
        return u + pool_regions(weights, v), weights


class SAN(nn.Module):
    def __init__(
        self, vocab_size: int, num_answers: int, feature_dim: int, hidden: int, embed: int
    ) -> None:
        super().__init__()
        self.embedding = make_embedding(vocab_size, embed)
        self.gru = nn.GRU(embed, hidden, batch_first=True)
        self.question = make_fc_layer(hidden, feature_dim)
        self.hops = nn.ModuleList(Hop(feature_dim, hidden // 2) for _ in range(NUM_HOPS))
        self.classifier = make_classifier(feature_dim, hidden, num_answers)

    def encode_image(self, v: Tensor) -> EncodedImage:
        """Return `v`, followed by the keys of each hop."""
        keys_per_hop = [hop.get_submodule("key")(v) for hop in self.hops]
        return v, *keys_per_hop

    def encode_question(self, q: Tensor) -> Tensor:
        _, last_state = self.gru(self.embedding(q))
        return last_state.squeeze(0)  # (B, H)

    def run_hops(self, image: EncodedImage, question: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last hop's query, (B, D), and its attention weights, (B, K)."""
        v, *keys_per_hop = image
        u = self.question(question)
        for hop, keys in zip(self.hops, keys_per_hop):
            u, weights = hop(v, keys, u)
        return u, weights

    def attention(self, image: EncodedImage, question: Tensor) -> Tensor:
        _, weights = self.run_hops(image, question)
        return weights

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        u, _ = self.run_hops(self.encode_image(v), self.encode_question(q))
        return self.classifier(u)
