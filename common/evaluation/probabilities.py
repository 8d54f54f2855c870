"""From a network's logits to a probability distribution over the answers."""

import torch.nn.functional as F
from torch import Tensor

from common.checkpoint import Checkpoint

# Models are overconfident on new questions. A checkpoint's `prior` and `offsets` are computed with
# this value, so changing it invalidates them.
TEMPERATURE = 1.5


def compute_log_probabilities(logits: Tensor, offsets: Tensor | float = 0) -> Tensor:
    """Normalize the answers' sigmoids, which are what binary cross-entropy trains."""
    return (F.logsigmoid(logits) / TEMPERATURE + offsets).log_softmax(1)


def apply_offsets(checkpoint: Checkpoint, logits: Tensor, question_types: Tensor) -> Tensor:
    """Return the log-probabilities with the checkpoint's offsets, or `logits` if it has none."""
    if checkpoint.offsets is None:
        return logits
    checkpoint.offsets = checkpoint.offsets.to(logits.device)  # copied once, not for each batch
    return compute_log_probabilities(logits, checkpoint.offsets[question_types])
