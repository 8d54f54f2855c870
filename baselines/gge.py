"""GGE: Greedy Gradient Ensemble (Han et al., ICCV 2021).

As in boosting, each model is trained on the residual of the models before it: first the question
type's answer prior (D), then a question-only branch (Q), then the network. dq-tog trains the last
two in one update, and dq-iter in one update each. In the authors' old PyTorch, momentum also moved
the network during the branch's update; here it does not.

    python -m baselines.gge --data cpv2
"""

from pathlib import Path

from torch import Tensor
from torch.optim import Optimizer

from baselines import bias_models
from baselines.bias_models import QuestionBranch
from baselines.hooks import ActivationRecorder, get_question_encoder, pool_question
from common import flags
from common.errors import command
from common.train import TrainingJob, train
from genb import compute_pseudo_labels
from updn import MAX_GRAD_NORM, Losses, compute_bce_loss, update_parameters

VARIANTS = ("d", "q", "dq-tog", "dq-iter")


def compute_residual_loss(logits: Tensor, ensemble: Tensor, a: Tensor) -> Tensor:
    """BCE against the pseudo-labels -∇L(H), where `ensemble` is H, the earlier models' output.

    GenB's Eq. 6 derives from this loss, but here H is a sum of probabilities and is not detached.
    """
    return compute_bce_loss(logits, compute_pseudo_labels(ensemble, a))


def step(
    network: ActivationRecorder,
    branch: QuestionBranch,
    optimizer: Optimizer,
    v: Tensor,
    q: Tensor,
    a: Tensor,
    prior: Tensor,  # B_d, (B, A): the mean label of each question's type
    variant: str = "dq-tog",
    clip: float = MAX_GRAD_NORM,
) -> Losses:
    network.train()
    losses = {}
    if variant == "dq-iter":  # the branch has its own update first
        encode_question = get_question_encoder(network.network)
        _, r_prime = branch(pool_question(encode_question(q)))
        losses["branch"] = compute_residual_loss(r_prime, prior, a)
        update_parameters(losses["branch"], optimizer, clip)

    logits, _, question = network(v, q)
    r, r_prime = branch(question)  # B_q
    if variant == "d":
        ensemble = prior
    elif variant == "q":
        ensemble = r.sigmoid()
    else:
        ensemble = prior + r.sigmoid()
    loss = losses["residual"] = compute_residual_loss(logits, ensemble, a)
    if variant == "q":
        losses["branch"] = compute_bce_loss(r_prime, a)
        loss = loss + losses["branch"]
    elif variant == "dq-tog":
        losses["branch"] = compute_residual_loss(r_prime, prior, a)
        loss = loss + losses["branch"]
    update_parameters(loss, optimizer, clip)
    return {name: value.detach() for name, value in losses.items()}


def run_training(job: TrainingJob) -> None:
    args = job.args
    network = ActivationRecorder(job.target)
    branch = bias_models.build_question_branch(job, network)
    optimizer = job.optimizer(job.target, branch)
    type_priors, type_indices = bias_models.compute_type_priors(job)
    train_step = job.wrap_step(step)
    for batches in job.epochs():
        for v, q, a, indices in batches:
            prior = type_priors[type_indices[indices]]
            job.log(train_step(network, branch, optimizer, v, q, a, prior, args.variant, args.clip))


def run(argv: flags.Argv = None) -> Path:
    parser = flags.training(__doc__)
    parser.add_argument("--variant", choices=VARIANTS, default="dq-tog", help="the bias models")
    return train(__file__, parser, run_training, argv)


if __name__ == "__main__":
    command(run)()
