"""LAME: Laplacian-adjusted maximum-likelihood estimation (Boudiaf et al., CVPR 2022).

No weight changes. Within each batch, a question's prediction is moved toward the predictions of its
five nearest neighbors, by the distance between joint vectors.

    python -m baselines.lame --ckpt runs/updn-cpv2
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from baselines.hooks import ActivationRecorder
from common import flags
from common.adapt import AdaptationJob, adapt
from common.errors import command
from common.fast import to_float32
from updn import disable_autocast

NEIGHBOR_COUNT = 5  # k
MAX_ITERATIONS = 100
RELATIVE_TOLERANCE = 1e-8  # on the change of the energy


def find_neighbors(joint: Tensor, neighbor_count: int = NEIGHBOR_COUNT) -> Tensor:
    """Return the (B, k) indices j at which the affinity w_ij is 1: each row's nearest others."""
    normalized = F.normalize(joint)
    similarity = (normalized @ normalized.T).fill_diagonal_(-math.inf)
    return similarity.topk(min(neighbor_count, len(joint) - 1)).indices


def smooth_predictions(
    logits: Tensor, neighbors: Tensor, max_iterations: int = MAX_ITERATIONS
) -> tuple[Tensor, Tensor]:
    """Iterate z_i ∝ p_i exp(Σ_j w_ij z_j). Return log z, (B, A), and the final energy."""
    log_p = (logits.softmax(1) + 1e-10).log()
    z = log_p.softmax(1)
    energy = log_p.new_tensor(math.inf)
    for iteration in range(max_iterations):
        scores = log_p
        if neighbors.numel():  # a batch of one has no neighbors
            scores = log_p + F.embedding_bag(neighbors, z, mode="sum")
        z = scores.softmax(1)
        previous_energy = energy
        energy = -scores.logsumexp(1).sum()  # equals Σ z (ln z - scores)
        tolerance = RELATIVE_TOLERANCE * previous_energy.abs()
        if iteration > 1 and (energy - previous_energy).abs() <= tolerance:
            break
    return scores.log_softmax(1), energy


@torch.no_grad()
def run_adaptation(job: AdaptationJob) -> None:
    network = ActivationRecorder(job.network).eval()
    for v, q, *_ in job.batches():
        logits, joint, _ = network(v, q)
        with disable_autocast(logits):
            log_z, energy = smooth_predictions(logits, find_neighbors(to_float32(joint)))
        job.log(log_z, {"energy": energy / len(logits)})


def run(argv: flags.Argv = None) -> Path:
    return adapt(__file__, flags.adapting(__doc__, lr=None), run_adaptation, argv=argv)


if __name__ == "__main__":
    command(run)()
