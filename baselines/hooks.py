"""Read a network's intermediate activations while its own `forward` runs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from common.errors import InputError

type QuestionEncoder = Callable[[Tensor], Tensor]


class ForwardOutputs(NamedTuple):
    logits: Tensor  # (B, A)
    joint: Tensor  # (B, joint_dim), the input of `classifier`
    question: Tensor  # (B, question_dim), the pooled output of `encode_question`


def pool_question(question: Tensor) -> Tensor:
    """Return (B, H) for an encoded question of shape (B, H) or (B, T, H)."""
    return question if question.ndim == 2 else question.mean(1)


def get_question_encoder(network: nn.Module) -> QuestionEncoder:
    encoder = getattr(network, "encode_question", None)
    if encoder is None:
        raise InputError(f"this method needs {type(network).__name__}.encode_question; define it")
    return encoder


def set_question_encoder(network: nn.Module, encoder: QuestionEncoder) -> None:
    """Override `encode_question` on this instance, since PyTorch has no hooks for methods."""
    vars(network)["encode_question"] = encoder


def _record_question(activations: dict[str, Tensor], encoder: QuestionEncoder, q: Tensor) -> Tensor:
    activations["question"] = encoder(q)
    return activations["question"]


def _record_joint(activations: dict[str, Tensor], _: nn.Module, inputs: tuple[Tensor]) -> None:
    activations["joint"] = inputs[0]


class ActivationRecorder(nn.Module):
    """Wrap `network`, and return its joint vector and encoded question with its logits.

    The hooks are installed once, and change neither the network's output nor its state dict. They
    are partials and not closures, so that a deep copy of the network uses its own weights.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.activations: dict[str, Tensor] = {}
        encoder = get_question_encoder(network)
        set_question_encoder(network, partial(_record_question, self.activations, encoder))
        classifier = network.get_submodule("classifier")
        classifier.register_forward_pre_hook(partial(_record_joint, self.activations))

    def forward(self, v: Tensor, q: Tensor) -> ForwardOutputs:
        self.activations.clear()
        logits = self.network(v, q)
        joint = self.activations.pop("joint", None)
        question = self.activations.pop("question", None)
        if joint is None or question is None:
            raise InputError(
                f"this method needs {type(self.network).__name__}.forward to call "
                "encode_question and classifier"
            )
        return ForwardOutputs(logits, joint, pool_question(question))
