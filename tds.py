"""TDS: Test-Time Model Adaptation for VQA with Debiased Self-Supervisions (Wen et al., 2024).

A trained model answers a stream of test questions and learns from them without labels. Each
question is also paired with a negative (wrong) image. If a confident answer changes, it came from
the image, and its entropy is minimized. If it stays, it came from bias, and its probability is
minimized. Unconfident answers are ignored. Every batch is answered before the model learns from it.

    python tds.py --ckpt runs/updn-cpv2/model.pt --bs 512

Notation: features v and question tokens q. The shapes are those of updn.py.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from updn import MAX_GRAD_NORM, Batches, Losses, update_parameters

ALPHA = 0.2  # α of the entropy threshold E_t
ENTROPY_WEIGHT = 1.0  # γ1 of Eq. 8
DEBIAS_WEIGHT = 1.0  # γ2 of Eq. 8
ABLATIONS = ("entropy-filter", "bias-filter", "positive", "negative")  # the components of Table I


def compute_entropy(logits: Tensor) -> Tensor:
    """E (Eq. 2), in nats."""
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def sample_negative_images(v: Tensor) -> Tensor:
    """ṽ (Eq. 3): a random permutation of the batch's images, or noise for a batch of one."""
    if len(v) > 1:
        return v[torch.randperm(len(v), device=v.device)]
    noise = torch.randn(v.shape, dtype=v.dtype, device=v.device)  # (1, K, D)
    return F.normalize(noise, dim=1)  # unit norm across regions


def is_biased(logits: Tensor, negative_logits: Tensor) -> Tensor:
    """The complement of T_bias (Eq. 4): the negative image gets the same answer."""
    return logits.argmax(1) == negative_logits.argmax(1)


def is_reliable(logits: Tensor, alpha: float) -> Tensor:
    """T_ent (Eq. 5): the entropy is at most E_t = α ln A, for A answers."""
    return compute_entropy(logits.detach()) <= alpha * math.log(logits.shape[1])


def compute_masked_mean(mask: Tensor, values: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is true nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def compute_entropy_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """L_ent (Eq. 6). The paper divides by all questions; its numbers came from this mean."""
    return compute_masked_mean(mask, compute_entropy(logits))


def compute_debias_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """One term of L_d_bias (Eq. 7): p[k], where k is the top answer of both p_pos and p_neg."""
    return compute_masked_mean(mask, logits.softmax(1).max(1).values)


@torch.no_grad()
def predict_logits(network: nn.Module, v: Tensor, q: Tensor) -> Tensor:
    """Return the (B, A) logits that count as the batch's answers. Dropout is off."""
    network.eval()
    return network(v, q)


def clone_buffers(network: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return each buffer, such as batch norm's running mean, with a copy of its current value."""
    return [(buffer, buffer.clone()) for buffer in network.buffers()]


def restore_buffers(saved_buffers: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, value in saved_buffers:
        buffer.copy_(value)


def step(
    network: nn.Module,
    optimizer: Optimizer,
    v: Tensor,
    q: Tensor,
    alpha: float = ALPHA,
    without: Collection[str] = (),
    entropy_weight: float = ENTROPY_WEIGHT,
    debias_weight: float = DEBIAS_WEIGHT,
    negative_indices: Tensor | None = None,  # in place of a random permutation of the images
) -> tuple[Tensor, Losses]:
    """Algorithm 1 for one batch. Return the logits from before the update, and the terms to log."""
    predictions = predict_logits(network, v, q)
    saved_buffers = clone_buffers(network)

    # Select the reliable questions. The network learns with dropout on.
    network.train()
    logits = network(v, q)  # p_pos (Eq. 3)
    reliable = is_reliable(logits, math.inf if "entropy-filter" in without else alpha)
    if not reliable.any():  # no update, so momentum does not move the parameters either
        restore_buffers(saved_buffers)
        return predictions, {"reliable": logits.new_zeros(()), "biased": logits.new_zeros(())}

    # Divide them into biased and unbiased ones.
    negative_v = sample_negative_images(v) if negative_indices is None else v[negative_indices]
    negative_logits = network(negative_v, q)  # p_neg (Eq. 3)
    biased = reliable & is_biased(logits, negative_logits)
    unbiased = reliable if "bias-filter" in without else reliable & ~biased

    # Update the network on L_total = γ1 L_ent + γ2 L_d_bias (Eq. 8).
    losses = {
        "entropy": entropy_weight * compute_entropy_loss(logits, unbiased),
        "positive": debias_weight * compute_debias_loss(logits, biased),
        "negative": debias_weight * compute_debias_loss(negative_logits, biased),
    }
    active_losses = [loss for name, loss in losses.items() if name not in without]
    update_parameters(torch.stack(active_losses).sum(), optimizer, MAX_GRAD_NORM)

    metrics = {"reliable": reliable.float().mean(), "biased": biased.float().mean()}
    return predictions, {name: loss.detach() for name, loss in losses.items()} | metrics


def sgd(parameters: Iterable[Tensor], learning_rate: float) -> SGD:
    return SGD(parameters, learning_rate, momentum=0.9, fused=True)


def adapt(
    network: nn.Module,
    optimizer: Optimizer,
    batches: Batches,
    alpha: float = ALPHA,
    without: Collection[str] = (),
    entropy_weight: float = ENTROPY_WEIGHT,
    debias_weight: float = DEBIAS_WEIGHT,
) -> Iterator[tuple[Tensor, Losses]]:
    """Yield what `step` returns for each batch, with `network` in eval mode. No label is read."""
    for v, q, *_ in batches:
        outputs = step(network, optimizer, v, q, alpha, without, entropy_weight, debias_weight)
        network.eval()
        yield outputs


# The command line. Only what follows needs the rest of the repo.

if TYPE_CHECKING:
    from common.adapt import AdaptationJob
    from common.flags import Parser

# The paper publishes two learning rates, both for the test split of VQA-CP v2.
PAPER_QUESTION_COUNT = 219_928
BATCH_SIZE = 512
LEARNING_RATE = 0.01  # at that batch size: 430 steps
SINGLE_SAMPLE_LEARNING_RATE = 1e-4  # at batch size 1: 219,928 steps


def compute_default_learning_rate(step_count: float) -> float:
    """Interpolate log-linearly in `step_count` between the published rates, up to the larger."""
    equivalent_batch_size = PAPER_QUESTION_COUNT / step_count
    exponent = min(math.log(equivalent_batch_size, BATCH_SIZE), 1)
    return SINGLE_SAMPLE_LEARNING_RATE * (LEARNING_RATE / SINGLE_SAMPLE_LEARNING_RATE) ** exponent


def make_optimizer(job: AdaptationJob) -> Optimizer:
    return sgd(job.network.parameters(), job.args.lr)


def run_adaptation(job: AdaptationJob) -> None:
    """Adapt `job.network`. The job supplies batches without labels, and scores the answers."""
    args = job.args
    settings = (args.alpha, args.without, args.entropy_weight, args.debias_weight)
    for logits, terms in adapt(job.network, make_optimizer(job), job.batches(), *settings):
        job.log(logits, terms)


def make_parser(description: str | None = __doc__) -> Parser:
    from common import flags

    default_rate = f"{LEARNING_RATE} for up to 430 steps, and less for more"
    parser = flags.adapting(description, lr=default_rate, bs=BATCH_SIZE)
    add = parser.add_argument
    number = flags.make_number_type(float, 0)
    fraction = flags.make_number_type(float, 0, 1)
    add("--alpha", type=fraction, default=ALPHA, help="α of Eq. 5 (Table II)")
    add("--without", nargs="+", choices=ABLATIONS, default=[], help="components to omit (Table I)")
    add("--entropy-weight", type=number, default=ENTROPY_WEIGHT, help="γ1 of Eq. 8")
    add("--debias-weight", type=number, default=DEBIAS_WEIGHT, help="γ2 of Eq. 8")
    parser.reject_flags(
        "alpha", "without the entropy filter", lambda args: "entropy-filter" in args.without
    )
    parser.reject_flags(
        "debias_weight",
        "without both terms of Eq. 7",
        lambda args: {"positive", "negative"} <= set(args.without),
    )
    return parser


def run(argv: Sequence[str] | None = None) -> Path:
    import common.adapt

    parser = make_parser()
    return common.adapt.adapt(__file__, parser, run_adaptation, compute_default_learning_rate, argv)


def main() -> None:
    from common.errors import command

    command(run)()


if __name__ == "__main__":
    main()
