"""ETA: efficient test-time adaptation (Niu et al., ICML 2022), as TDS's paper runs it.

ETA is Tent on the questions whose prediction has low entropy and differs from the moving average of
earlier predictions. Lower entropy gets a larger weight. When no question is selected, TDS's copy
takes an empty mean and an optimizer step; here such a batch changes nothing.

    python -m baselines.eta --ckpt runs/updn-cpv2
"""

import math
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from common import flags
from common.adapt import AdaptationJob, adapt
from common.errors import command
from tds import (
    clone_buffers,
    compute_entropy,
    compute_masked_mean,
    is_reliable,
    predict_logits,
    restore_buffers,
    sgd,
)
from updn import update_parameters

ALPHA = 0.4  # the entropy threshold E_0 is ALPHA ln A
MAX_COSINE_SIMILARITY = 0.5  # ε
MOVING_AVERAGE_WEIGHT = 0.1  # of the latest batch


def select_questions(logits: Tensor, moving_average: Tensor | None) -> Tensor:
    """Return the (B,) mask of the questions that are reliable (S^ent) and not redundant (S^div)."""
    reliable = is_reliable(logits, ALPHA)
    if moving_average is None:
        return reliable
    similarity = F.cosine_similarity(logits.softmax(1), moving_average[None])
    return reliable & (similarity.abs() < MAX_COSINE_SIMILARITY)


def compute_weighted_entropy(logits: Tensor, selected: Tensor) -> Tensor:
    """Return the mean over the selected questions of exp(E_0 - E) E, where E is the entropy."""
    entropy = compute_entropy(logits)
    threshold = ALPHA * math.log(logits.shape[1])  # E_0
    weights = (threshold - entropy.detach()).exp()
    return compute_masked_mean(selected, entropy * weights)


def update_moving_average(moving_average: Tensor | None, logits: Tensor, mask: Tensor) -> Tensor:
    """Return m, (A,), after a batch in which `mask` selects at least one question."""
    batch_mean = logits.detach().softmax(1)[mask].mean(0)
    if moving_average is None:
        return batch_mean
    return moving_average.lerp(batch_mean, MOVING_AVERAGE_WEIGHT)


def run_adaptation(job: AdaptationJob) -> None:
    network = job.network
    optimizer = sgd(network.parameters(), job.args.lr)
    moving_average = None
    for v, q, *_ in job.batches():
        online_logits = predict_logits(network, v, q)
        saved_buffers = clone_buffers(network)
        logits = network.train()(v, q)
        selected = select_questions(logits, moving_average)
        loss = compute_weighted_entropy(logits, selected)
        if selected.any():
            moving_average = update_moving_average(moving_average, logits, selected)
            update_parameters(loss, optimizer)
        else:
            restore_buffers(saved_buffers)  # such as batch norm's running statistics
        job.log(online_logits, {"entropy": loss})


def run(argv: flags.Argv = None) -> Path:
    return adapt(__file__, flags.adapting(__doc__, lr=1e-3), run_adaptation, argv=argv)


if __name__ == "__main__":
    command(run)()
