"""Online prior correction: this repo's addition.

If only the answers' frequencies changed since training, Bayes' rule corrects a prediction by the
ratio of each answer's test prior to its source prior. The source prior is the model's mean
prediction in training. The test prior is estimated for each question type from unlabeled questions,
by expectation-maximization (EM; Saerens et al., 2002). Without a shift, the ratios stay near 1.
No weight changes, unless --tds also takes TDS's step on each batch.

    python -m baselines.prior --ckpt runs/updn-cpv2
"""

from pathlib import Path

import torch
from torch import Tensor

import tds
from common import flags
from common.adapt import AdaptationJob, adapt
from common.errors import InputError, command
from common.evaluation.probabilities import compute_log_probabilities

PSEUDO_QUESTION_COUNT = 20  # added to each type, with the source prior as their answers
SMOOTHING_COUNT = 3  # added to each answer's counts, so that a rare answer's ratio stays near 1
DECAY_QUESTION_COUNT = 1000  # a type's counts decay by 1/e over this many of its questions
EM_ITERATIONS = 4


def compute_prior_ratios(counts: Tensor, source_prior: Tensor) -> Tensor:
    """The M-step: return test prior / source prior, (types, A), from expected answer counts."""
    question_counts = counts.sum(1, keepdim=True)
    test_counts = counts + PSEUDO_QUESTION_COUNT * source_prior
    source_counts = (question_counts + PSEUDO_QUESTION_COUNT) * source_prior
    return (test_counts + SMOOTHING_COUNT) / (source_counts + SMOOTHING_COUNT)


def update_counts(
    counts: Tensor,  # (types, A)
    source_prior: Tensor,  # (types, A)
    probabilities: Tensor,  # (B, A)
    type_indices: Tensor,  # (B,)
    iterations: int = EM_ITERATIONS,
) -> Tensor:
    """Return `counts` with one more batch. Earlier batches decay, and are not estimated again."""
    batch_counts = torch.zeros_like(counts[:, 0])  # (types,)
    batch_counts.index_add_(0, type_indices, torch.ones_like(probabilities[:, 0]))
    decayed_counts = counts * (1 - 1 / DECAY_QUESTION_COUNT) ** batch_counts[:, None]
    for _ in range(iterations):
        ratios = compute_prior_ratios(counts, source_prior)
        posterior = probabilities * ratios[type_indices]  # the E-step
        posterior = posterior / posterior.sum(1, keepdim=True)
        counts = decayed_counts.index_add(0, type_indices, posterior)
    return counts


def run_adaptation(job: AdaptationJob) -> None:
    args = job.args
    checkpoint = job.checkpoint
    if checkpoint.prior is None:
        raise InputError("this checkpoint has no prior; prepare its data and import it again")
    source_prior = checkpoint.prior.to(job.device)  # (types, A)
    counts = torch.zeros_like(source_prior)
    checkpoint.offsets = torch.zeros_like(source_prior)
    optimizer = tds.make_optimizer(job)
    tds_settings = (args.alpha, args.without, args.entropy_weight, args.debias_weight)
    if args.tds:
        checkpoint.lineage += "+tds"
    for v, q, _, indices in job.batches():
        if args.tds:
            logits, terms = tds.step(job.network, optimizer, v, q, *tds_settings)
        else:
            logits = tds.predict_logits(job.network, v, q)
            terms = {}
        type_indices = job.question_types[indices]
        probabilities = compute_log_probabilities(logits).exp()
        counts = update_counts(counts, source_prior, probabilities, type_indices)
        offsets = compute_prior_ratios(counts, source_prior).log()
        shift = (source_prior * offsets.abs()).sum(1)[type_indices].mean()
        job.log(logits, terms | {"shift": shift})
        checkpoint.offsets = offsets  # after `log`, which answers with the previous offsets


def run(argv: flags.Argv = None) -> Path:
    parser = tds.make_parser(__doc__)
    parser.add_argument("--tds", action="store_true", help="adapt the weights with TDS as well")
    parser.reject_flags(
        "lr alpha without entropy_weight debias_weight classifier_only",
        "without --tds",
        lambda args: not args.tds,
    )
    return adapt(__file__, parser, run_adaptation, tds.compute_default_learning_rate, argv)


if __name__ == "__main__":
    command(run)()
