"""TPT: test-time prompt tuning (Shu et al., NeurIPS 2022), as TDS's paper applies it to VQA.

Each image has ten views, nine of which drop 5 of its 36 regions. The loss is the entropy of the
mean prediction of the six most confident views. TDS's copy selects 60% of the batch size instead
of 60% of the views, which is every view from batch size 17 up; here six are selected.

    python -m baselines.tpt --ckpt runs/updn-cpv2
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from common import flags
from common.adapt import AdaptationJob, adapt
from common.errors import command
from tds import compute_entropy, predict_logits, sgd
from updn import update_parameters

VIEW_COUNT = 10  # N
SELECTED_VIEW_COUNT = 6  # those that pass confidence selection
DROP_FRACTION = 5 / 36  # of the regions


def drop_regions(v: Tensor) -> Tensor:
    """Return a view of `v` without some regions. The whole batch drops the same ones."""
    num_regions = v.shape[1]
    drop_count = max(1, round(DROP_FRACTION * num_regions))
    drop_count = min(drop_count, num_regions - 1)
    return v[:, torch.randperm(num_regions, device=v.device)[drop_count:]]


def compute_marginal_entropy(logits: Tensor, view_count: int = SELECTED_VIEW_COUNT) -> Tensor:
    """Return the entropy of the mean of the most confident views, for (B, N, A) logits."""
    view_indices = compute_entropy(logits.detach()).topk(view_count, largest=False).indices
    log_p = logits.take_along_dim(view_indices[..., None], 1).log_softmax(2)  # (B, view_count, A)
    log_mean_p = log_p.logsumexp(1) - math.log(view_count)  # (B, A)
    return compute_entropy(log_mean_p).mean()


def run_adaptation(job: AdaptationJob) -> None:
    network = job.network
    optimizer = sgd(network.parameters(), job.args.lr)
    for v, q, *_ in job.batches():
        online_logits = predict_logits(network, v, q)
        views = [v] + [drop_regions(v) for _ in range(VIEW_COUNT - 1)]
        network.train()
        loss = compute_marginal_entropy(torch.stack([network(view, q) for view in views], 1))
        update_parameters(loss, optimizer)
        job.log(online_logits, {"entropy": loss})


def run(argv: flags.Argv = None) -> Path:
    return adapt(__file__, flags.adapting(__doc__, lr=1e-3), run_adaptation, argv=argv)


if __name__ == "__main__":
    command(run)()
