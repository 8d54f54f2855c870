"""LMH: Learned-Mixin +H (Clark et al., EMNLP 2019).

During training the question type's answer prior is added to the logits, so the network need not
learn it. A learned gate scales the prior, and an entropy penalty keeps the gate away from 0.

    python -m baselines.lmh --data cpv2
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from baselines import bias_models
from baselines.hooks import ActivationRecorder
from common import flags
from common.errors import command
from common.fast import to_float32
from common.train import TrainingJob, train
from updn import MAX_GRAD_NORM, Losses, compute_bce_loss, update_parameters

ENTROPY_WEIGHT = 0.36  # w


class LearnedMixin(nn.Module):
    def __init__(self, joint_dim: int) -> None:
        super().__init__()
        self.gate = nn.Linear(joint_dim, 1)
        self.smoothing = nn.Parameter(torch.tensor(-1.0))

    def forward(self, logits: Tensor, joint: Tensor, prior: Tensor, a: Tensor) -> Losses:
        """Return both loss terms. Each answer is a binary problem, whose prior b is in `prior`."""
        smoothing = self.smoothing.sigmoid()
        gate = F.softplus(to_float32(self.gate(joint)))  # g(x), (B, 1)
        prior_logits = (prior + smoothing).log() - (1 - prior + smoothing).log()  # log b, (B, A)
        bias_logits = gate * prior_logits
        entropy = F.softplus(bias_logits) - bias_logits * bias_logits.sigmoid()  # H, (B, A)
        return {
            "mixed": compute_bce_loss(logits + bias_logits, a),
            "entropy": ENTROPY_WEIGHT * entropy.mean(),  # R = w H
        }


def build_mixin(job: TrainingJob, network: ActivationRecorder) -> LearnedMixin:
    return LearnedMixin(bias_models.run_sample_forward(job, network).joint.shape[1])


def step(
    network: ActivationRecorder,
    mixin: LearnedMixin,
    optimizer: Optimizer,
    v: Tensor,
    q: Tensor,
    a: Tensor,
    prior: Tensor,  # (B, A), the mean label of each question's type
    clip: float = MAX_GRAD_NORM,
) -> Losses:
    logits, joint, _ = network.train()(v, q)
    losses = mixin(logits, joint, prior, a)
    update_parameters(losses["mixed"] + losses["entropy"], optimizer, clip)
    return {name: loss.detach() for name, loss in losses.items()}


def run_training(job: TrainingJob) -> None:
    network = ActivationRecorder(job.target)
    mixin = build_mixin(job, network)
    optimizer = job.optimizer(job.target, mixin)
    type_priors, type_indices = bias_models.compute_type_priors(job)
    train_step = job.wrap_step(step)
    for batches in job.epochs():
        for v, q, a, indices in batches:
            prior = type_priors[type_indices[indices]]
            job.log(train_step(network, mixin, optimizer, v, q, a, prior, job.args.clip))


def run(argv: flags.Argv = None) -> Path:
    parser = flags.training(__doc__, adds_layers=False, lr=2e-3, epochs=15)
    return train(__file__, parser, run_training, argv)


if __name__ == "__main__":
    command(run)()
