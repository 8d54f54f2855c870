"""UpDn: Bottom-Up and Top-Down Attention (Anderson et al., CVPR 2018), without debiasing.

A GRU encodes the question. Its last hidden state attends over the regions that a detector found in
the image, and the attended features, multiplied with the question, are classified into answers.
Trained like this, the network relies on the most frequent answer to each question type: the bias
that GenB and TDS work against.

    python updn.py --data cpv2

Shapes: B questions, T tokens, K regions with D features each, hidden size H, A answers.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.optim import Adamax, Optimizer

MAX_GRAD_NORM = 0.25  # in GenB's and TDS's code
EncodedImage = tuple[Tensor, ...]  # what a network computes from the image alone
Losses = dict[str, Tensor]  # scalars to log, by name
Batches = Iterable[Sequence[Tensor]]  # each begins with features v, tokens q and soft labels a
Step = Callable[..., Losses]


def make_weight_norm_linear(in_features: int, out_features: int) -> nn.Linear:
    """Return a linear layer whose weight is one scalar gain times a matrix of unit norm."""
    return weight_norm(nn.Linear(in_features, out_features), dim=None)  # type: ignore[arg-type]


def make_fc_layer(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(make_weight_norm_linear(in_features, out_features), nn.ReLU(inplace=True))


def make_classifier(in_features: int, hidden: int, num_answers: int) -> nn.Sequential:
    return nn.Sequential(
        make_fc_layer(in_features, 2 * hidden),
        nn.Dropout(0.5),
        make_weight_norm_linear(2 * hidden, num_answers),
    )


def make_embedding(vocab_size: int, embedding_dim: int) -> nn.Embedding:
    """Return word vectors at GloVe's scale, followed by a padding row that stays zero."""
    embedding = nn.Embedding(vocab_size + 1, embedding_dim, padding_idx=vocab_size)
    nn.init.normal_(embedding.weight[:vocab_size], std=0.4)
    return embedding


def pool_regions(attention: Tensor, v: Tensor) -> Tensor:
    """Sum the regions `v` (B, K, D), weighted by `attention` (B, K), into (B, D)."""
    if v.is_cpu:
        return (attention[:, None] @ v).squeeze(1)
    return (attention[..., None] * v).sum(1)  # on CUDA, that matmul's gradient needs a C compiler


class UpDn(nn.Module):
    def __init__(
        self, vocab_size: int, num_answers: int, feature_dim: int, hidden: int, embed: int
    ) -> None:
        super().__init__()
        self.embedding = make_embedding(vocab_size, embed)
        self.gru = nn.GRU(embed, hidden, batch_first=True)
        # Attention over the regions
        self.key = make_fc_layer(feature_dim, hidden)
        self.query = make_fc_layer(hidden, hidden)
        self.dropout = nn.Dropout(0.2)
        self.score = make_weight_norm_linear(hidden, 1)
        # Projections of both modalities into the joint space
        self.image = make_fc_layer(feature_dim, hidden)
        self.question = make_fc_layer(hidden, hidden)
        self.classifier = make_classifier(hidden, hidden, num_answers)

    def encode_image(self, v: Tensor) -> EncodedImage:
        return v, self.key(v)  # values (B, K, D) and keys (B, K, H)

    def encode_question(self, q: Tensor) -> Tensor:
        _, last_state = self.gru(self.embedding(q))
        return last_state.squeeze(0)  # (B, H)

    def attention(self, image: EncodedImage, h: Tensor) -> Tensor:
        _, keys = image
        joint = self.dropout(keys * self.query(h)[:, None])  # (B, K, H)
        return self.score(joint).squeeze(2).softmax(1)  # (B, K)

    def fuse_modalities(self, image: EncodedImage, h: Tensor) -> Tensor:
        v, _ = image
        attended = pool_regions(self.attention(image, h), v)  # (B, D)
        return self.image(attended) * self.question(h)  # (B, H)

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        image = self.encode_image(v)
        h = self.encode_question(q)
        return self.classifier(self.fuse_modalities(image, h))  # (B, A)


def compute_bce_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """L_BCE: binary cross-entropy, summed over answers and averaged over the batch."""
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(logits)


def disable_autocast(x: Tensor) -> torch.autocast:
    """Return a context that turns mixed precision off on the device of `x`."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def adamax(parameters: Iterable[Tensor], learning_rate: float) -> Optimizer:
    return Adamax(parameters, learning_rate)


def update_parameters(loss: Tensor, optimizer: Optimizer, clip: float = MAX_GRAD_NORM) -> None:
    """Backpropagate `loss`, clip the gradient norm to `clip` unless that is 0, and step.

    Only the parameters of `optimizer` receive gradients.
    """
    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    optimizer.zero_grad()
    with disable_autocast(loss):
        loss.backward(inputs=parameters)
        if clip:
            nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()


def step(
    network: nn.Module,
    optimizer: Optimizer,
    v: Tensor,
    q: Tensor,
    a: Tensor,
    clip: float = MAX_GRAD_NORM,
) -> Losses:
    network.train()
    loss = compute_bce_loss(network(v, q), a)
    update_parameters(loss, optimizer, clip)
    return {"bce": loss.detach()}


def train(
    network: nn.Module,
    optimizer: Optimizer,
    epochs: Iterable[Batches],
    clip: float = MAX_GRAD_NORM,
    log: Callable[[Losses], None] = lambda losses: None,
    wrap_step: Callable[[Step], Step] = lambda step: step,  # for example, in a CUDA graph
) -> None:
    train_step = wrap_step(step)
    for batches in epochs:
        for v, q, a, *_ in batches:
            log(train_step(network, optimizer, v, q, a, clip))


# The command line. Only what follows needs the rest of the repo.

if TYPE_CHECKING:
    from common.train import TrainingJob

PAPER_SETTINGS = {"epochs": 25, "bs": 512, "lr": 1e-3, "hidden": 1024, "embed": 300}


def run_training(job: TrainingJob) -> None:
    """Train `job.target`. The job supplies the epochs, and evaluates and saves after each."""
    optimizer = job.optimizer(job.target)
    train(job.target, optimizer, job.epochs(), job.args.clip, job.log, job.wrap_step)


def run(argv: Sequence[str] | None = None) -> Path:
    import common.flags
    import common.train

    parser = common.flags.training(__doc__, adds_layers=False)
    parser.set_defaults(**PAPER_SETTINGS, clip=MAX_GRAD_NORM)
    return common.train.train(__file__, parser, run_training, argv)


def main() -> None:
    from common.errors import command

    command(run)()


if __name__ == "__main__":
    main()
