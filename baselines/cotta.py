"""CoTTA: continual test-time adaptation (Wang et al., CVPR 2022), as TDS's paper runs it.

A student is trained to match a teacher, which gives the answers and is an exponential moving
average (EMA) of the student. After each step, a random 1% of the student's weights are restored to
their source values. There is no augmentation. TDS's copy restores only the embedding and some
biases, and never averages the gains of weight normalization; here both apply to every parameter.

    python -m baselines.cotta --ckpt runs/updn-cpv2
"""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import SGD

from common import flags
from common.adapt import AdaptationJob, adapt
from common.errors import command
from common.fast import sample_keep_mask
from tds import predict_logits
from updn import update_parameters

EMA_WEIGHT = 0.001  # of the student; the paper's smoothing factor is 1 - EMA_WEIGHT
RESTORE_PROBABILITY = 0.01  # p


def compute_symmetric_cross_entropy(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    student_log_p = student_logits.log_softmax(1)
    teacher_log_p = teacher_logits.log_softmax(1)
    products = teacher_log_p.exp() * student_log_p + student_log_p.exp() * teacher_log_p
    return -0.5 * products.sum(1).mean()


@torch.no_grad()
def update_teacher(teacher: nn.Module, student: nn.Module) -> None:
    for average, parameter in zip(teacher.parameters(), student.parameters()):
        average.lerp_(parameter, EMA_WEIGHT)


@torch.no_grad()
def restore_parameters(student: nn.Module, source_parameters: list[Tensor]) -> None:
    """Stochastic restoration: reset each weight to W_0 with probability RESTORE_PROBABILITY."""
    for parameter, source in zip(student.parameters(), source_parameters):
        keep_mask = sample_keep_mask(parameter, RESTORE_PROBABILITY).bool()  # 1 - M
        torch.where(keep_mask, parameter, source, out=parameter)


def run_adaptation(job: AdaptationJob) -> None:
    teacher = job.network
    student = copy.deepcopy(teacher).train()
    student.to(job.device)  # makes the copied GRU's weights contiguous for cuDNN
    source_parameters = [parameter.detach().clone() for parameter in teacher.parameters()]  # W_0
    optimizer = SGD(student.parameters(), job.args.lr, momentum=0.9, nesterov=True, fused=True)
    for v, q, *_ in job.batches():
        teacher_logits = predict_logits(teacher, v, q)
        loss = compute_symmetric_cross_entropy(student(v, q), teacher_logits)
        update_parameters(loss, optimizer, clip=0)
        update_teacher(teacher, student)
        restore_parameters(student, source_parameters)
        job.log(teacher_logits, {"cross_entropy": loss})


def run(argv: flags.Argv = None) -> Path:
    return adapt(__file__, flags.adapting(__doc__, lr=0.01), run_adaptation, argv=argv)


if __name__ == "__main__":
    command(run)()
