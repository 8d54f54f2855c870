"""Tent: test-time entropy minimization (Wang et al., ICLR 2021), as TDS's paper runs it.

Each step lowers the entropy of the model's predictions. The original trains only the parameters of
batch normalization; UpDn has none, so all parameters are trained.

    python -m baselines.tent --ckpt runs/updn-cpv2
"""

from pathlib import Path

from common import flags
from common.adapt import AdaptationJob, adapt
from common.errors import command
from tds import compute_entropy, predict_logits, sgd
from updn import update_parameters


def run_adaptation(job: AdaptationJob) -> None:
    network = job.network
    optimizer = sgd(network.parameters(), job.args.lr)
    for v, q, *_ in job.batches():
        online_logits = predict_logits(network, v, q)
        loss = compute_entropy(network.train()(v, q)).mean()  # H(ŷ)
        update_parameters(loss, optimizer)
        job.log(online_logits, {"entropy": loss})


def run(argv: flags.Argv = None) -> Path:
    return adapt(__file__, flags.adapting(__doc__, lr=1e-3), run_adaptation, argv=argv)


if __name__ == "__main__":
    command(run)()
