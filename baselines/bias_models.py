"""The bias models of RUBi, LMH and GGE: a question-only branch, and each question type's prior."""

import numpy as np
import torch
from torch import Tensor, nn

from baselines.hooks import ActivationRecorder, ForwardOutputs
from common.fast import to_float32
from common.train import TrainingJob

LABEL_CHUNK_SIZE = 4096  # questions whose dense labels are in memory at once


class QuestionBranch(nn.Module):
    """Predict the answer from the question alone, with no gradient into the question encoder."""

    def __init__(self, question_dim: int, hidden_dim: int, num_answers: int) -> None:
        super().__init__()
        self.guess = nn.Sequential(  # the attribute's name is a key in resume.pt
            nn.Linear(question_dim, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, num_answers),
        )
        self.head = nn.Linear(num_answers, num_answers)

    def forward(self, question: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, A) logits r, for the main loss, and r', for the branch's own loss."""
        r = self.guess(question.detach())
        return to_float32(r), to_float32(self.head(r))


def compute_type_priors(job: TrainingJob) -> tuple[Tensor, Tensor]:
    """Return each question type's mean label (types, A), and each training question's type (N,)."""
    training_set = job.training_set
    type_names, inverse = np.unique(training_set.split.question_types, return_inverse=True)
    type_indices = torch.from_numpy(inverse).to(job.device)
    label_sums = torch.zeros(len(type_names), job.num_answers, device=job.device)
    for indices in torch.arange(len(type_indices)).split(LABEL_CHUNK_SIZE):
        labels = torch.from_numpy(training_set.examples.make_dense_labels(indices.numpy()))
        label_sums.index_add_(0, type_indices[indices], labels.to(job.device))
    return label_sums / type_indices.bincount()[:, None], type_indices


@torch.no_grad()
def run_sample_forward(job: TrainingJob, network: ActivationRecorder) -> ForwardOutputs:
    """Run one training question through `network`, to read the dimensions of its activations."""
    batch = job.sample_batch(1)
    return network.eval()(batch.v.float(), batch.q)


def build_question_branch(job: TrainingJob, network: ActivationRecorder) -> QuestionBranch:
    question_dim = run_sample_forward(job, network).question.shape[1]
    return QuestionBranch(question_dim, job.args.hidden, job.num_answers)
