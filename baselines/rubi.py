"""RUBi: Reducing Unimodal Biases (Cadene et al., NeurIPS 2019), on UpDn.

A question-only branch masks the logits during training. Where the question predicts the answer,
the masked logits are already correct, so the main network gets a small gradient.

The loss is the authors' softmax cross-entropy. They sample one annotator's answer as the label;
here the label is the normalized soft labels. --loss bce is the version in GGE's code, which scores
lower: a masked logit is near 0, which BCE treats as a probability of one half.

    python -m baselines.rubi --data cpv2
"""

from collections.abc import Callable
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from baselines.bias_models import QuestionBranch, build_question_branch
from baselines.hooks import ActivationRecorder
from common import flags
from common.errors import command
from common.train import TrainingJob, train
from updn import MAX_GRAD_NORM, Losses, compute_bce_loss, update_parameters

type Criterion = Callable[[Tensor, Tensor], Tensor]  # from logits and labels to a loss


def compute_softmax_loss(logits: Tensor, a: Tensor) -> Tensor:
    """Cross-entropy against the normalized labels. A row of zeros in `a` contributes 0."""
    return F.cross_entropy(logits, F.normalize(a, p=1))


CRITERIA = {"softmax": compute_softmax_loss, "bce": compute_bce_loss}


def compute_masked_loss(
    logits: Tensor, bias_logits: Tensor, a: Tensor, criterion: Criterion = compute_bce_loss
) -> Tensor:
    """L_QM. The mask is not detached, so this loss trains the branch too."""
    return criterion(logits * bias_logits.sigmoid(), a)


def step(
    network: ActivationRecorder,
    branch: QuestionBranch,
    optimizer: Optimizer,
    v: Tensor,
    q: Tensor,
    a: Tensor,
    criterion: Criterion = compute_softmax_loss,
    clip: float = MAX_GRAD_NORM,
) -> Losses:
    logits, _, question = network.train()(v, q)
    r, r_prime = branch(question)
    masked_loss = compute_masked_loss(logits, r, a, criterion)  # L_QM
    branch_loss = criterion(r_prime, a)  # L_QO
    update_parameters(masked_loss + branch_loss, optimizer, clip)  # L_RUBi
    return {"masked": masked_loss.detach(), "branch": branch_loss.detach()}


def run_training(job: TrainingJob) -> None:
    network = ActivationRecorder(job.target)
    branch = build_question_branch(job, network)
    optimizer = job.optimizer(job.target, branch)
    criterion = CRITERIA[job.args.loss]
    train_step = job.wrap_step(step)
    for batches in job.epochs():
        for v, q, a, _ in batches:
            job.log(train_step(network, branch, optimizer, v, q, a, criterion, job.args.clip))


def run(argv: flags.Argv = None) -> Path:
    parser = flags.training(__doc__, lr=2e-3, epochs=30)
    parser.add_argument("--loss", choices=CRITERIA, default="softmax", help="loss of both terms")
    return train(__file__, parser, run_training, argv)


if __name__ == "__main__":
    command(run)()
