"""The baseline: each method's step and the data loading, written as in the authors' code."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from data import Examples
from genb import BiasModel


def load_reference_batch(
    features: h5py.Dataset, examples: Examples, indices: Iterable[int], device: torch.device
) -> list[Tensor]:
    """Return [v, q, a], with one HDF5 read for each question."""
    samples = []
    for index in indices:
        v = torch.from_numpy(features[examples.image_indices[index]])
        a = torch.zeros(examples.num_answers)
        if examples.labels:
            classes, scores = examples.labels
            a.scatter_(0, torch.from_numpy(classes[index]), torch.from_numpy(scores[index]))
        samples.append((v, torch.from_numpy(examples.tokens[index]), a))
    return [tensor.to(device) for tensor in default_collate(samples)]


def compute_reference_bce(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, labels) * labels.shape[1]


def _update_parameters(network: nn.Module, optimizer: Optimizer, loss: Tensor) -> None:
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 0.25)
    optimizer.step()


def run_reference_updn_step(
    network: nn.Module, optimizer: Optimizer, v: Tensor, q: Tensor, a: Tensor
) -> None:
    optimizer.zero_grad()
    logits = network.train()(v.detach().requires_grad_(), q)
    _update_parameters(network, optimizer, compute_reference_bce(logits, a))


def run_reference_genb_step(
    networks: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    v: Tensor,
    q: Tensor,
    a: Tensor,
    z: Tensor | None = None,
) -> None:
    """The released step: three backward passes whose gradients accumulate."""
    target, bias_model, discriminator = (network.train() for network in networks)
    bias_model = cast(BiasModel, bias_model)
    target_optimizer, bias_optimizer, discriminator_optimizer = optimizers
    for optimizer in optimizers:
        optimizer.zero_grad()
    v = v.detach().requires_grad_()
    if z is None:
        z = torch.from_numpy(np.random.normal(0, 1, (*v.shape[:2], 128))).to(v)

    def compute_gan_loss(logits: Tensor, label: float) -> Tensor:
        probability = discriminator(logits).sigmoid()
        return F.binary_cross_entropy(probability, torch.full_like(probability, label))

    y = target(v, q)
    y_b = bias_model.network(bias_model.generator(z.view(-1, 128)).view(v.shape), q)
    teacher = y.detach()
    distillation_loss = torch.where(teacher > 0, teacher * (teacher.log() - y_b), 0).sum() / len(v)
    bias_loss = compute_reference_bce(y_b, a) + compute_gan_loss(y_b, 1) + compute_gan_loss(y, 1)
    (bias_loss + 5 * distillation_loss).backward(retain_graph=True)

    # The authors step the bias model here. Current PyTorch would then raise in the second backward
    # pass, so its gradients are saved until that is done.
    bias_gradients = [parameter.grad for parameter in bias_model.parameters()]
    bias_model.zero_grad()
    (compute_gan_loss(y_b, 0) + compute_gan_loss(y, 1)).backward(retain_graph=True)
    for parameter, gradient in zip(bias_model.parameters(), bias_gradients):
        parameter.grad = gradient
    nn.utils.clip_grad_norm_(bias_model.parameters(), 0.25)
    bias_optimizer.step()
    discriminator_optimizer.step()

    y_b_real = bias_model.eval().network(v, q).detach()
    pseudo_labels = (2 * a * torch.sigmoid(-2 * a * y_b_real)).clamp(0, 1)
    _update_parameters(target, target_optimizer, compute_reference_bce(y, pseudo_labels))


def run_reference_tds_step(
    network: nn.Module,
    optimizer: Optimizer,
    v: Tensor,
    q: Tensor,
    alpha: float = 0.2,
    negative_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Three full forward passes. Return the logits before the update, and the reliability mask."""
    with torch.no_grad():
        answer_logits = network.eval()(v, q)
    if len(v) > 1:
        negative_v = v[torch.randperm(len(v)) if negative_indices is None else negative_indices]
    else:
        negative_v = F.normalize(torch.randn_like(v), dim=1)
    logits = network.train()(v, q)
    p = logits.softmax(1)
    p_negative = network(negative_v, q).softmax(1)
    entropy = -(p * logits.log_softmax(1)).sum(1)
    is_reliable = entropy <= alpha * math.log(p.shape[1])
    is_biased = p.argmax(1) == p_negative.argmax(1)
    top_probabilities = p.max(1).values + p_negative.max(1).values
    terms = [entropy[is_reliable & ~is_biased], top_probabilities[is_reliable & is_biased]]
    losses = [term.mean() for term in terms if len(term)]
    if losses:
        optimizer.zero_grad()
        _update_parameters(network, optimizer, torch.stack(losses).sum())
    return answer_logits, is_reliable
