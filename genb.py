"""GenB: Generative Bias for Robust Visual Question Answering (Cho et al., CVPR 2023).

A bias model answers from the question and a generated image, so it can learn only bias. A
discriminator and distillation pull its outputs towards those of the target model, so that it learns
the target's bias too. The target is then trained on labels that are lowered where the bias model is
confident, and raised where it is not. Only the target is used at test time.

    python genb.py                 # a synthetic demo
    python genb.py --data cpv2

The authors' code departs from their paper, and it is the code that gave the published numbers.
--recipe released follows the code and --recipe paper the equations: search for `released` below.

Notation: features v, question tokens q, soft labels a (the paper's y_gt), noise z, and the logits
y of the target and y_b of the bias model. The shapes are those of updn.py.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from updn import (
    MAX_GRAD_NORM,
    Batches,
    Losses,
    Step,
    compute_bce_loss,
    disable_autocast,
    update_parameters,
)

NOISE_DIM = 128  # for each region
DISTILL_WEIGHT = 5.0  # the default of λ1 in Eq. 4
BCE_WEIGHT = 1.0  # the default of λ2 in Eq. 4
MIN_DENSITY = 0.2  # a detector's features have about 0.6; see `has_sparse_features`


def make_kaiming_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def make_generator(hidden: int, feature_dim: int) -> nn.Sequential:
    """G (Sec. 3.3), which maps one region's noise to its features."""
    layers = nn.Sequential()
    for in_features, out_features in pairwise([NOISE_DIM, hidden // 4, hidden // 2, hidden]):
        layers.append(make_kaiming_linear(in_features, out_features))
        layers.append(nn.BatchNorm1d(out_features, eps=0.8))  # not a typo: the authors' value
        layers.append(nn.LeakyReLU(0.2, inplace=True))
    layers.append(make_kaiming_linear(hidden, feature_dim))
    layers.append(nn.ReLU(inplace=True))
    return layers


def discriminator(num_answers: int, hidden: int) -> nn.Sequential:
    """D (Sec. 3.4) without its final sigmoid. It predicts whether logits come from the target."""
    layers = nn.Sequential()
    for in_features, out_features in pairwise([num_answers, hidden, hidden // 2, hidden // 4]):
        layers.append(make_kaiming_linear(in_features, out_features))
        layers.append(nn.ReLU(inplace=True))
    layers.append(make_kaiming_linear(hidden // 4, 1))
    return layers


def has_sparse_features(v: Tensor) -> bool:
    """Return whether `v` is mostly zeros, or has about as many negative values as positive ones."""
    return bool(v[:, 0].sign().mean() < MIN_DENSITY)


class BiasModel(nn.Module):
    """F_b,G (Sec. 3.3): a second network like the target, together with the generator G."""

    def __init__(
        self, network: nn.Module, hidden: int, feature_dim: int, is_sparse: bool | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.generator = make_generator(hidden, feature_dim)
        self.is_sparse = is_sparse  # if None, the first batch decides
        self.mean_generated_features: Tensor | float = 0  # (D,), of the latest batch

    def forward_generated(self, v: Tensor, q: Tensor, z: Tensor | None = None) -> Tensor:
        """F_b(G(z), q). `v` supplies only the shape, dtype and device."""
        if z is None:
            z = torch.randn(*v.shape[:2], NOISE_DIM, dtype=v.dtype, device=v.device)  # (B, K, 128)
        generated = self.generator(z.flatten(0, 1))  # (B K, D)
        self.mean_generated_features = generated.detach().mean(0)
        return self.network(generated.view(v.shape), q)

    def shift_sparse_features(self, v: Tensor) -> Tensor:
        """Add the mean generated region to sparse or signed features. This is not in the paper.

        The bias model is trained on G's outputs, which are mostly positive. So are a detector's
        features, which stay unchanged. On others it would lower no label without this shift.
        """
        if self.is_sparse is None:
            self.is_sparse = has_sparse_features(v)
        return v + self.mean_generated_features if self.is_sparse else v

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        """F_b(v, q), on the real image."""
        return self.network(self.shift_sparse_features(v), q)


def compute_adversarial_loss(discriminator_logits: Tensor, released: bool, real: bool) -> Tensor:
    """One term of L_GAN (Eq. 2), negated: the mean of -ln D if `real`, else of -ln(1 - D)."""
    labels = torch.full_like(discriminator_logits, real)
    if not released:
        return F.binary_cross_entropy_with_logits(discriminator_logits, labels)
    # The released code goes through the probability, which has no gradient once it is 0 or 1.
    with disable_autocast(discriminator_logits):
        p = discriminator_logits.sigmoid().nan_to_num()  # a NaN would raise here; the log names it
        return F.binary_cross_entropy(p, labels)


def compute_discriminator_loss(d_y: Tensor, d_y_b: Tensor, released: bool) -> Tensor:
    """-L_GAN (Eq. 2), from the discriminator's logits on y and on y_b."""
    loss = compute_adversarial_loss(d_y, released, real=True)
    loss = loss + compute_adversarial_loss(d_y_b, released, real=False)
    if released:  # gradients that its code leaves uncleared from the bias model's backward pass
        loss = loss + compute_adversarial_loss(d_y, released, real=True)
        loss = loss + compute_adversarial_loss(d_y_b, released, real=True)
    return loss


def compute_distillation_loss(y_b: Tensor, y: Tensor, released: bool) -> Tensor:
    """L_distill (Eq. 3): KL(y ‖ y_b)."""
    if released:  # raw logits stand where probabilities belong, so there is no lower bound
        p = y.detach().relu()
        log_p_b = y_b
    else:
        p = y.detach().softmax(1)
        log_p_b = y_b.log_softmax(1)
    return (torch.xlogy(p, p) - p * log_p_b).sum(1).mean()


def compute_pseudo_labels(y_b: Tensor, a: Tensor) -> Tensor:
    """y_DL (Eq. 6), which is near 0 for a correct answer that the bias model is confident of."""
    return (2 * a * torch.sigmoid(-2 * a * y_b)).clamp(0, 1)


def compute_debiased_loss(y: Tensor, y_b: Tensor, a: Tensor) -> Tensor:
    """L_target (Eq. 5)."""
    return compute_bce_loss(y, compute_pseudo_labels(y_b, a))


@torch.no_grad()
def compute_bias_metrics(y_b: Tensor, y_b_updated: Tensor, a: Tensor) -> Losses:
    """Return the fraction of the label mass that Eq. 6 removes, and the largest bias logit."""
    removed = (a - compute_pseudo_labels(y_b_updated, a)).relu()
    return {"removed": removed.sum() / a.sum().clamp(min=1e-9), "bias_logit": y_b.max()}


@torch.no_grad()
def compute_saturated_fraction(discriminator_logits: Tensor, released: bool) -> Tensor:
    """Return the fraction of D's outputs through which L_GAN passes no gradient."""
    p = discriminator_logits.sigmoid()
    is_saturated = p * (1 - p) < 1e-12  # where binary_cross_entropy clamps its gradient
    return (is_saturated & released).float().mean()


@dataclass(frozen=True)
class Recipe:
    released: bool = True
    gan: bool = True  # DSC in Table 4
    distill: bool = True  # Distill in Table 4
    clip: float = MAX_GRAD_NORM
    distill_weight: float = DISTILL_WEIGHT  # λ1
    bce_weight: float = BCE_WEIGHT  # λ2
    debias_input: str = "real"  # or "noise": the bias model's input for Eq. 6 (Sec. 3.5)
    target_loss: Callable[[Tensor, Tensor, Tensor], Tensor] = compute_debiased_loss


def step(
    networks: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    v: Tensor,
    q: Tensor,
    a: Tensor,
    recipe: Recipe = Recipe(),
    z: Tensor | None = None,
) -> Losses:
    """Update the target, the bias model and the discriminator, which are passed in that order."""
    target, bias_model, disc = cast(tuple[nn.Module, BiasModel, nn.Module], networks)
    target_optimizer, bias_optimizer, disc_optimizer = optimizers
    released = recipe.released
    target.train()
    bias_model.train()
    y = target(v, q)  # (B, A)
    y_b = bias_model.forward_generated(v, q, z)  # (B, A)

    # Update the bias model first, on L_GenB = L_GAN + λ1 L_distill + λ2 L_GT (Eq. 4).
    losses = {"bias_bce": recipe.bce_weight * compute_bce_loss(y_b, a)}  # L_GT (Eq. 1)
    if recipe.gan:  # in the usual non-saturating form, -ln D(y_b)
        losses["bias_gan"] = compute_adversarial_loss(disc(y_b), released, real=True)
    if recipe.distill:
        losses["bias_distill"] = recipe.distill_weight * compute_distillation_loss(y_b, y, released)
    bias_loss = torch.stack(list(losses.values())).sum()
    update_parameters(bias_loss, bias_optimizer, recipe.clip)

    # Update the target against the updated bias model, on L_target (Eq. 5).
    bias_model.eval()
    with torch.no_grad():
        if recipe.debias_input == "real":
            y_b_updated = bias_model(v, q)
        else:
            y_b_updated = bias_model.forward_generated(v, q, z)
    target_loss = recipe.target_loss(y, y_b_updated, a)
    losses["target"] = target_loss
    if recipe.gan and released:  # the released code leaves this gradient uncleared, twice
        losses["target_gan"] = 2 * compute_adversarial_loss(disc(y), released, real=True)
        target_loss = target_loss + losses["target_gan"]
    update_parameters(target_loss, target_optimizer, recipe.clip)

    # Update the discriminator last, so that the other two saw it unchanged (Eq. 2).
    metrics = compute_bias_metrics(y_b, y_b_updated, a)
    if recipe.gan:
        d_y = disc(y.detach())  # (B, 1)
        d_y_b = disc(y_b.detach())  # (B, 1)
        losses["discriminator"] = compute_discriminator_loss(d_y, d_y_b, released)
        update_parameters(losses["discriminator"], disc_optimizer, clip=0)
        d_both = torch.cat([d_y, d_y_b])
        metrics["discriminator_saturated"] = compute_saturated_fraction(d_both, released)
    return {name: loss.detach() for name, loss in losses.items()} | metrics


def train(
    networks: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    epochs: Iterable[Batches],
    recipe: Recipe = Recipe(),
    log: Callable[[Losses], None] = lambda losses: None,
    wrap_step: Callable[[Step], Step] = lambda step: step,  # for example, in a CUDA graph
) -> None:
    train_step = wrap_step(step)
    for batches in epochs:
        for v, q, a, *_ in batches:
            log(train_step(networks, optimizers, v, q, a, recipe))


# The command line. Only what follows needs the rest of the repo.

if TYPE_CHECKING:
    from common.flags import Parser
    from common.train import TrainingJob

PAPER_SETTINGS = {"epochs": 25, "bs": 512, "lr": 1e-3, "hidden": 1024, "embed": 300}
SMALL_DATA_STEPS = 5000
DIVERGENCE_LOGIT_THRESHOLD = 200  # a stable bias model stays far below this


def adjust_small_data_defaults(defaults: dict[str, float], steps_per_epoch: float) -> None:
    """Train longer and faster than UpDn, since the target learns only after the bias model."""
    defaults["lr"] *= 2
    defaults["epochs"] = min(max(round(SMALL_DATA_STEPS / steps_per_epoch), 25), 50)


def make_recipe(args: Namespace) -> Recipe:
    return Recipe(
        released=args.recipe == "released",
        gan=not args.no_gan,
        distill=not args.no_distill,
        clip=args.clip,
        distill_weight=args.distill_weight,
        bce_weight=args.bce_weight,
        debias_input=args.debias_input,
    )


def describe_saturation(log_lines: Sequence[dict[str, float]]) -> str:
    """Say from which epoch most of the discriminator's outputs stayed saturated, if they did."""
    first_epoch = None
    for line in reversed(log_lines):
        if line["discriminator_saturated"] <= 0.5:
            break
        first_epoch = line["epoch"]
    if first_epoch is None:
        return (
            "the discriminator did not saturate; on minicp, such runs gain far less on yes/no "
            "questions than those in which it does (see docs/methods.md)"
        )
    return (
        f"the discriminator saturated from epoch {first_epoch}, and the GAN terms then had no "
        "gradient; this is usual for the released recipe (see docs/methods.md)"
    )


def train_with_bias_model(
    job: TrainingJob, target: nn.Module, bias_model: nn.Module, recipe: Recipe
) -> None:
    """Train `target`. The job supplies the epochs, and evaluates and saves after each."""
    disc = discriminator(job.num_answers, job.args.hidden)
    optimizers = [
        job.optimizer(target),
        job.optimizer(bias_model),
        job.optimizer(disc, learning_rate=job.args.disc_lr),
    ]
    train([target, bias_model, disc], optimizers, job.epochs(), recipe, job.log, job.wrap_step)
    if "discriminator_saturated" in job.log_lines[0]:
        job.remarks.append(describe_saturation(job.log_lines))
    bias_logit = job.log_lines[-1].get("bias_logit", 0)
    if bias_logit > DIVERGENCE_LOGIT_THRESHOLD:
        job.remarks.append(
            f"the bias model diverged: bias_logit={bias_logit:.0f} exceeds "
            f"{DIVERGENCE_LOGIT_THRESHOLD}; lower --lr or --distill-weight"
        )


def make_bias_model(job: TrainingJob) -> BiasModel:
    is_sparse = has_sparse_features(job.sample_batch(512).v)
    return BiasModel(job.build_network(), job.args.hidden, job.feature_dim, is_sparse)


def run_training(job: TrainingJob) -> None:
    bias_model = make_bias_model(job)
    train_with_bias_model(job, job.target, bias_model, make_recipe(job.args))
    job.save_module("bias_model.pt", bias_model, is_sparse=bias_model.is_sparse)


def make_parser(description: str | None = __doc__) -> Parser:
    from common import flags

    parser = flags.training(description)
    parser.set_defaults(**PAPER_SETTINGS, clip=MAX_GRAD_NORM)
    parser.adjust_small_data_defaults = adjust_small_data_defaults
    add = parser.add_argument
    number = flags.make_number_type(float, 0)
    add("--recipe", choices=("released", "paper"), default="released", help="whose losses to use")
    add("--no-gan", action="store_true", help="train without the discriminator (Table 4)")
    add("--no-distill", action="store_true", help="train without distillation (Table 4)")
    add("--distill-weight", type=number, default=DISTILL_WEIGHT, help="λ1 of Eq. 4")
    add("--bce-weight", type=number, default=BCE_WEIGHT, help="λ2 of Eq. 4 (Sec. 4.5)")
    add("--debias-input", choices=("real", "noise"), default="real", help="of F_b in Eq. 6")
    add("--disc-lr", type=number, help="the discriminator's learning rate (default: --lr)")
    parser.reject_flags("disc_lr", "with --no-gan", lambda args: args.no_gan)
    parser.reject_flags("distill_weight", "with --no-distill", lambda args: args.no_distill)
    parser.reject_flags(
        "recipe", "with --no-gan --no-distill", lambda args: args.no_gan and args.no_distill
    )
    return parser


def run(argv: Sequence[str] | None = None) -> Path:
    import common.train

    return common.train.train(__file__, make_parser(), run_training, argv)


def main() -> None:
    from common.errors import command

    command(run)()


if __name__ == "__main__":
    main()
