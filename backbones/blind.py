"""UpDn without the image: the question-only baseline, which measures the language prior."""

from torch import Tensor, nn

from updn import make_classifier, make_embedding, make_fc_layer


class Blind(nn.Module):
    def __init__(
        self, vocab_size: int, num_answers: int, feature_dim: int, hidden: int, embed: int
    ) -> None:
        super().__init__()
        self.embedding = make_embedding(vocab_size, embed)
        self.gru = nn.GRU(embed, hidden, batch_first=True)
        self.question = make_fc_layer(hidden, hidden)
        self.classifier = make_classifier(hidden, hidden, num_answers)

    def encode_question(self, q: Tensor) -> Tensor:
        _, last_state = self.gru(self.embedding(q))
        return last_state.squeeze(0)  # (B, H)

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        return self.classifier(self.question(self.encode_question(q)))
