"""Logit adjustment (Menon et al., ICLR 2021): the baseline that any debiasing must exceed.

Each answer's log-probability is lowered by τ times the log of its frequency among the training
questions of that type. No weight changes and the image is not used again, so a method that scores
no higher has only shifted the prior. τ = 0 changes nothing, and τ = 1 divides by the prior.

    python -m baselines.adjust --ckpt runs/updn-cpv2 --tau 1
"""

from pathlib import Path

from torch import Tensor

from common import flags
from common.adapt import AdaptationJob, adapt
from common.checkpoint import Checkpoint
from common.errors import InputError, command
from common.evaluation.probabilities import TEMPERATURE
from tds import predict_logits

MIN_FREQUENCY = 0.02  # without a lower bound, the rarest answer would always be predicted


def compute_offsets(checkpoint: Checkpoint, tau: float) -> Tensor:
    """Return -τ log π, (question types, A), on the scale of the checkpoint's log-probabilities."""
    frequencies = checkpoint.answer_frequencies  # π
    if frequencies is None:
        frequencies = checkpoint.prior  # format 1 stored only the mean prediction
    if frequencies is None:
        raise InputError("this checkpoint has no prior; prepare its data and import it again")
    return -tau * frequencies.clamp(min=MIN_FREQUENCY).log() / TEMPERATURE


def run_adaptation(job: AdaptationJob) -> None:
    job.checkpoint.offsets = compute_offsets(job.checkpoint, job.args.tau)
    for v, q, *_ in job.batches():
        job.log(predict_logits(job.network, v, q), {})  # `log` adds the offsets


def run(argv: flags.Argv = None) -> Path:
    parser = flags.adapting(__doc__, lr=None)
    parser.add_argument(
        "--tau",
        type=flags.make_number_type(float, 0, 100),
        default=1.0,
        help="τ, the strength of the adjustment",
    )
    return adapt(__file__, parser, run_adaptation, argv=argv)


if __name__ == "__main__":
    command(run)()
