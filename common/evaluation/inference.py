"""Batched forward passes of a frozen model, with dropout off."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.checkpoint import Checkpoint
from common.datasets.data_loader import Batch, FeatureLoader, load_batches
from common.fast import clear_cache, share_frozen_passes
from data import Examples

BATCH_SIZE = 512
TRANSFORMER_BATCH_SIZE = 128
PROBE_BATCH_SIZE = 16


def sort_by_image(examples: Examples[FeatureLoader]) -> np.ndarray:
    """Return an order in which an image's questions are adjacent, so that it is encoded once."""
    return np.argsort(examples.image_indices, kind="stable")


def shuffle_images(examples: Examples[FeatureLoader]) -> Examples[FeatureLoader]:
    """Give each question the image of a random question. The permutation is always the same."""
    image_indices = np.random.RandomState(0).permutation(examples.image_indices)
    return replace(examples, image_indices=image_indices)


def _load_in_order(
    checkpoint: Checkpoint, examples: Examples[FeatureLoader], order: np.ndarray
) -> Iterator[Batch]:
    batch_size = TRANSFORMER_BATCH_SIZE if checkpoint.backbone.is_pretrained else BATCH_SIZE
    batch_indices = np.split(order, range(batch_size, len(order), batch_size))
    batches = load_batches(examples, batch_indices)
    yield from tqdm(batches, "answering", len(batch_indices), leave=False, delay=1, disable=None)


@torch.no_grad()
def _compute_logits(checkpoint: Checkpoint, loader: FeatureLoader, v: Tensor, q: Tensor) -> Tensor:
    with loader.device_config.autocast():
        return checkpoint.network(v, q)


def predict_batches(
    checkpoint: Checkpoint, examples: Examples[FeatureLoader], order: np.ndarray | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's indices into `examples`, and its logits. The default order is by image."""
    if order is None:
        order = sort_by_image(examples)
    checkpoint.network.eval()
    for v, q, _, indices in _load_in_order(checkpoint, examples, order):
        yield indices, _compute_logits(checkpoint, examples.features, v, q)


def _can_share_images(
    checkpoint: Checkpoint, examples: Examples[FeatureLoader], shuffled: Examples[FeatureLoader]
) -> bool:
    """Whether, on a few questions, the logits depend on the images and `v` is left unmodified."""
    indices = [sort_by_image(examples)[:PROBE_BATCH_SIZE]]
    logits = []
    for variant in (examples, shuffled):
        (batch,) = load_batches(variant, indices)
        v = batch.v.clone()
        logits.append(_compute_logits(checkpoint, examples.features, v, batch.q))
        if not torch.equal(v, batch.v):
            return False
    return not torch.equal(*logits)


def predict_true_and_shuffled(
    checkpoint: Checkpoint, examples: Examples[FeatureLoader]
) -> Iterator[tuple[bool, Tensor, Tensor]]:
    """Yield (is_shuffled, indices, logits) for the true images and for `shuffle_images`'s.

    Shuffling only changes which question has an image. So when both versions are sorted by image,
    their batches have the same `v`, which is loaded and encoded once.
    """
    checkpoint.network.eval()
    shuffled = shuffle_images(examples)
    order = sort_by_image(examples)
    if not _can_share_images(checkpoint, examples, shuffled):
        # With the same questions in each batch, even rounding cannot give a blind model a gain.
        for is_shuffled, variant in ((False, examples), (True, shuffled)):
            for indices, logits in predict_batches(checkpoint, variant, order):
                yield is_shuffled, indices, logits
        return

    loader = examples.features
    # Question i's image is the shuffled image of question `recipients[i]`.
    recipients = np.empty_like(order)
    recipients[order] = sort_by_image(shuffled)
    recipient_indices = torch.as_tensor(recipients, device=loader.device)
    tokens = torch.as_tensor(examples.tokens, device=loader.device)
    with share_frozen_passes(checkpoint.network):
        for v, q, _, indices in _load_in_order(checkpoint, examples, order):
            yield False, indices, _compute_logits(checkpoint, loader, v, q)
            indices = recipient_indices[indices]
            yield True, indices, _compute_logits(checkpoint, loader, v, tokens[indices])
            clear_cache(checkpoint.network)
