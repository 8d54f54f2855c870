"""Fingerprints of the data that a run reads."""

import zlib

from backbones import Backbone
from common.datasets.dataset import PreparedDataset


def compute_input_fingerprints(dataset: PreparedDataset, backbone: Backbone) -> dict[str, str]:
    """Return a fingerprint for each part of `dataset` that `backbone` reads."""
    fingerprints = {"data": dataset.fingerprint}
    if backbone.needs_boxes:
        boxes = dataset.features.get_normalized_boxes()
        fingerprints["boxes"] = f"{zlib.crc32(boxes.tobytes()):x}"
    return fingerprints
