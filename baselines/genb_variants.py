"""GenB with another debiasing loss (its Table 5) or another bias model (its Table 6).

The code behind these tables was not released, so this is an interpretation of the paper. A bias
model without a generator learns from the labels alone (L_GT). The losses take the bias model's
detached logits y_b, through a sigmoid where they expect a probability.

    python -m baselines.genb_variants --data cpv2 --loss lmh
    python -m baselines.genb_variants --data cpv2 --bias-model question
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import genb
from baselines import gge, lmh, rubi
from baselines.hooks import (
    ActivationRecorder,
    get_question_encoder,
    pool_question,
    set_question_encoder,
)
from common import flags
from common.errors import command
from common.train import TrainingJob, train
from updn import make_classifier, make_fc_layer


class PlainBiasModel(nn.Module):
    """Table 6's UpDn. It has one forward pass, for its own training and for the target's."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward_generated(self, v: Tensor, q: Tensor, z: Tensor | None = None) -> Tensor:
        return self(v, q)

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        return self.network(v, q)


@torch.no_grad()
def encode_sample_question(job: TrainingJob, network: nn.Module) -> Tensor:
    """Encode one training question, to read the shape of the encoder's output."""
    encode_question = get_question_encoder(network)
    return encode_question(job.sample_batch(1).q)


class QuestionBiasModel(PlainBiasModel):
    """Table 6's Question-Answer model."""

    def __init__(self, job: TrainingJob) -> None:
        super().__init__(job.build_network())
        question_dim = encode_sample_question(job, self.network.eval()).shape[-1]
        self.head = make_classifier(question_dim, job.args.hidden, job.num_answers)

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        encode_question = get_question_encoder(self.network)
        return self.head(pool_question(encode_question(q)))


class ImageBiasModel(PlainBiasModel):
    """Table 6's Visual-Answer model, on the mean of the regions."""

    def __init__(self, job: TrainingJob) -> None:
        hidden_dim = job.args.hidden
        encoder = make_fc_layer(job.feature_dim, hidden_dim)
        classifier = make_classifier(hidden_dim, hidden_dim, job.num_answers)
        super().__init__(nn.Sequential(encoder, classifier))

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        return self.network(v.mean(1))


class GeneratedQuestionBiasModel(PlainBiasModel):
    """Table 6's GenB Visual, F_b(G(z), v): the real image, and G(z) as the encoded question.

    Its question encoder is never trained, so the target's labels are computed from noise too.
    """

    def __init__(self, job: TrainingJob) -> None:
        super().__init__(job.build_network())
        self.question_shape = encode_sample_question(job, self.network).shape[1:]  # (H,) or (T, H)
        self.generator = genb.make_generator(job.args.hidden, self.question_shape[-1])
        set_question_encoder(self.network, self.generate_question)

    def generate_question(self, q: Tensor) -> Tensor:
        """G(z). `q` supplies only the batch size and the device."""
        vector_count = len(q) * self.question_shape[:-1].numel()
        z = torch.randn(vector_count, genb.NOISE_DIM, device=q.device)
        return self.generator(z).view(-1, *self.question_shape)


class TargetWithMixin(nn.Module):
    """The target together with LMH's gate, whose input is the latest pass's joint vector."""

    def __init__(self, job: TrainingJob) -> None:
        super().__init__()
        self.network = job.target
        recorder = ActivationRecorder(job.target)
        self.forward_with_activations = recorder.forward  # a submodule would repeat the weights
        self.mixin = lmh.build_mixin(job, recorder)

    def forward(self, v: Tensor, q: Tensor) -> Tensor:
        logits, self.joint, _ = self.forward_with_activations(v, q)
        return logits

    def compute_loss(self, y: Tensor, y_b: Tensor, a: Tensor) -> Tensor:
        losses = self.mixin(y, self.joint, y_b.sigmoid(), a)
        return losses["mixed"] + losses["entropy"]


def compute_gge_loss(y: Tensor, y_b: Tensor, a: Tensor) -> Tensor:
    return gge.compute_residual_loss(y, y_b.sigmoid(), a)


BIAS_MODELS: dict[str, Callable[[TrainingJob], nn.Module]] = {
    "updn": lambda job: PlainBiasModel(job.build_network()),
    "question": QuestionBiasModel,
    "image": ImageBiasModel,
    "generated-question": GeneratedQuestionBiasModel,
    "generated-image": genb.make_bias_model,
}
LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "genb": genb.compute_debiased_loss,
    "gge": compute_gge_loss,
    "rubi": rubi.compute_masked_loss,
}


def lacks_generator(args: Namespace) -> bool:
    return not args.bias_model.startswith("generated")


def run_training(job: TrainingJob) -> None:
    args = job.args
    bias_model = BIAS_MODELS[args.bias_model](job)
    recipe = genb.make_recipe(args)
    if lacks_generator(args):
        recipe = replace(recipe, gan=False, distill=False)
    target: nn.Module
    if args.loss == "lmh":  # the only loss that has parameters
        target = TargetWithMixin(job)
        recipe = replace(recipe, target_loss=target.compute_loss)
    else:
        target = job.target
        recipe = replace(recipe, target_loss=LOSSES[args.loss])
    genb.train_with_bias_model(job, target, bias_model, recipe)
    if isinstance(bias_model, genb.BiasModel):
        job.save_module("bias_model.pt", bias_model, is_sparse=bias_model.is_sparse)


def run(argv: flags.Argv = None) -> Path:
    parser = genb.make_parser(__doc__)
    parser.add_argument(
        "--bias-model", choices=BIAS_MODELS, default="generated-image", help="F_b (Table 6)"
    )
    parser.add_argument(
        "--loss", choices=[*LOSSES, "lmh"], default="genb", help="the target's loss (Table 5)"
    )
    parser.reject_flags(
        "recipe no_gan no_distill disc_lr distill_weight", "without a generator", lacks_generator
    )
    parser.reject_flags(
        "debias_input",
        "except with --bias-model generated-image",
        lambda args: args.bias_model != "generated-image",
    )
    return train(__file__, parser, run_training, argv)


if __name__ == "__main__":
    command(run)()
