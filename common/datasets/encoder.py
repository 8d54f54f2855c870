"""Encoding a photo as a grid of region features with a pretrained network ("images" extra)."""

import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from common.datasets.input_files import InputFile
from common.datasets.photo_decoding import open_photo
from common.runtime.device import select_device
from common.storage.pretrained import load_model, translate_load_errors

GRID_SIDE = 4  # regions along each side of a photo
MAX_PREFIX_TOKENS = 8  # class and register tokens


def _load_vision_network(name: str) -> nn.Module:
    """Load the network without its head. Of an image-text model, return the vision tower."""
    network = load_model(name)
    network = getattr(network, "vision_model", network)
    if network.main_input_name != "pixel_values" or hasattr(network, "decoder"):
        raise ValueError(f"{type(network).__name__} is not an image encoder")
    return network.eval()


def _make_noise_image(side: int) -> np.ndarray:
    return np.random.RandomState(0).randint(256, size=(side, side, 3), dtype=np.uint8)


def _normalize_pixels(pixels: Tensor, settings: dict[str, Any]) -> Tensor:
    """Convert (..., 3) uint8 RGB `pixels` to the network's input, with the channels last."""
    if settings.get("bgr"):
        pixels = pixels.flip(-1)
    pixels = pixels / 255
    return (pixels - pixels.new_tensor(settings["mean"])) / pixels.new_tensor(settings["std"])


def _get_input_size(processor: transformers.BaseImageProcessor) -> int:
    """Return the side of the square that the network was trained on."""
    is_cropped = processor.crop_size and processor.do_center_crop is not False
    size = processor.crop_size if is_cropped else processor.size
    return size.get("height") or size["shortest_edge"]


def _infer_normalization(processor: transformers.BaseImageProcessor, size: int) -> dict[str, Any]:
    """Return the settings with which _normalize_pixels reproduces `processor`.

    A processor may also rescale, offset or reverse the channels. Settings describe all of that as
    JSON, so a checkpoint keeps its preprocessing, and the preprocessing can run on the GPU.
    """

    def run_processor(pixels: np.ndarray) -> Tensor:
        image = Image.fromarray(pixels)
        output = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")
        return output["pixel_values"][0].permute(1, 2, 0).float()

    noise = _make_noise_image(size)
    black = run_processor(np.full_like(noise, 0))[0, 0]
    white = run_processor(np.full_like(noise, 255))[0, 0]
    std = 1 / (white - black)
    measured = {"mean": ((0 - black) * std).tolist(), "std": std.tolist()}
    declared: dict[str, Any] = {"mean": 0, "std": 1}
    if processor.do_normalize:
        declared = {
            "mean": np.array(processor.image_mean).tolist(),
            "std": np.array(processor.image_std).tolist(),
        }
    expected = run_processor(noise)
    tolerance = 1e-5 * expected.abs().max().item()
    for settings in (declared, measured, measured | {"bgr": True}):
        actual = _normalize_pixels(torch.from_numpy(noise), settings)
        if torch.allclose(actual, expected, rtol=0, atol=tolerance):
            return settings
    raise ValueError("its image processor does more than scale each channel")


def _load_preprocessing(name: str) -> dict[str, Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(
        name, backend="pil", trust_remote_code=False
    )
    size = _get_input_size(processor)
    return {"size": size, "grid": GRID_SIDE, **_infer_normalization(processor, size)}


def _compute_weights_digest(network: nn.Module) -> str:
    """Hash the values only, as transformers renames layers. The unused pooler may be random."""
    digests = [
        hashlib.sha256(tensor.contiguous().numpy()).digest()
        for key, tensor in network.state_dict().items()
        if "pooler" not in key
    ]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _make_pooling_matrix(cell_count: int) -> Tensor:
    """Return (GRID_SIDE, cell_count) weights. A cell on a border is split between two regions."""
    subcells = torch.eye(cell_count).repeat_interleave(GRID_SIDE, dim=0)
    return subcells.view(GRID_SIDE, cell_count, cell_count).mean(dim=1)


def _make_grid_boxes() -> np.ndarray:
    corners = [(x, y, x + 1, y + 1) for y, x in np.ndindex(GRID_SIDE, GRID_SIDE)]
    return np.array(corners, np.float32) / GRID_SIDE


class Encoder:
    """A vision transformer or a convolutional network. `name` is a hub name or a directory.

    `settings` determines the features. Prepared datasets and checkpoints store it as JSON.
    """

    def __init__(self, name: str, device: str | None) -> None:
        if os.path.isdir(name):
            name = os.path.abspath(name)
        self.boxes = _make_grid_boxes()
        self.device = torch.device("cpu")
        hint = "pass the hub name or the directory of a vision model"
        with translate_load_errors(f"the encoder {name}", hint):
            self.network = _load_vision_network(name)
            self.settings: dict[str, Any] = {
                "name": name,
                **_load_preprocessing(name),
                "weights": _compute_weights_digest(self.network),
            }
            self._check_deterministic()
        self.device = select_device(device, None).device
        self.network.to(self.device)
        self.batch_size = 8 if self.device.type == "cpu" else 64

    def _check_deterministic(self) -> None:
        """A network that masks or shuffles its patches would give the regions wrong boxes."""
        batch = [_make_noise_image(self.settings["size"])]
        with torch.random.fork_rng(devices=[]):
            if not np.allclose(self.encode(batch), self.encode(batch), atol=1e-3):
                raise ValueError("its output is not deterministic")

    def read(self, photo: InputFile) -> np.ndarray:
        """Return the uncropped photo resized to (size, size, 3) uint8. This is thread-safe."""
        size = self.settings["size"]
        return np.asarray(open_photo(photo, size).resize((size, size), Image.Resampling.BICUBIC))

    def _compute_feature_map(self, pixel_values: Tensor) -> Tensor:
        """Return the last hidden state as (photos, feature_dim, rows, columns)."""
        hidden_state = self.network(pixel_values=pixel_values).last_hidden_state
        if hidden_state.ndim == 4:  # a convolutional network
            return hidden_state
        token_count = hidden_state.shape[1]
        patch_size = int(np.max(getattr(self.network.config, "patch_size", 1)))
        side = min(math.isqrt(token_count), self.settings["size"] // patch_size)
        prefix_count = token_count - side**2
        if prefix_count > MAX_PREFIX_TOKENS:
            raise ValueError(f"its {token_count} tokens are not a square grid of patches")
        return hidden_state[:, prefix_count:].mT.unflatten(2, (side, side))

    @torch.inference_mode()
    def encode(self, batch: Sequence[np.ndarray]) -> np.ndarray:
        """Return (photos, regions, feature_dim) features for a batch of results of `read`."""
        pixels = torch.from_numpy(np.stack(batch)).to(self.device)
        pixel_values = _normalize_pixels(pixels, self.settings).permute(0, 3, 1, 2)
        feature_map = self._compute_feature_map(pixel_values)
        row_pooling = _make_pooling_matrix(feature_map.shape[2]).to(feature_map)
        column_pooling = _make_pooling_matrix(feature_map.shape[3]).to(feature_map)
        grid = row_pooling @ feature_map @ column_pooling.T
        return grid.flatten(2).mT.contiguous().cpu().numpy()
