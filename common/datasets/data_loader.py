"""Batches on the device, with features from GPU memory if they fit there, else from disk."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.datasets.features import FeatureStore
from common.errors import InputError
from common.runtime.device import DeviceConfig
from common.utils.prefetch import prefetch_items
from data import Examples
from updn import disable_autocast

MIN_THREADED_BATCH_BYTES = 2**22  # a smaller batch is gathered faster than a thread wakes up
CUDA_THREAD_COUNT = 4
PRELOAD_CHUNK_SIZE = 512  # images

type Gather = Callable[[np.ndarray], Sequence[np.ndarray | Tensor]]  # from indices to arrays


class Batch(NamedTuple):
    v: Tensor  # (B, K, D) region features
    q: Tensor  # (B, T) tokens
    a: Tensor  # (B, A) soft labels; empty at test time
    indices: Tensor  # (B,) indices in the split


class PreloadedFeatures(NamedTuple):
    image_indices: np.ndarray  # (N,) sorted indices in the feature store
    features: Tensor  # (N, K, D) on the device


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all loaders, because the allocator caches memory by stream."""
    return torch.cuda.Stream(device)


class FeatureLoader:
    """Reads a feature store onto the device. With `boxes`, each region's box follows its features.
    `load_batches` multiplies the features by `scale`."""

    def __init__(
        self,
        features: FeatureStore,
        device_config: DeviceConfig,
        scale: float = 1,
        boxes: bool = False,
    ) -> None:
        self.features = features
        self.device_config = device_config
        self.device = device_config.device
        self.is_cuda = self.device.type == "cuda"
        self.scale = scale
        self.shape = (features.num_regions, features.feature_dim)
        self.bytes_per_image = math.prod(self.shape) * torch.half.itemsize
        self.boxes = features.get_normalized_boxes().astype(np.float16) if boxes else None
        if self.boxes is not None and np.isnan(self.boxes).any():
            raise InputError("this network needs boxes and image sizes; use features with them")
        self.preloaded: PreloadedFeatures | None = None

    def preload_if_memory_allows(self, image_ids: np.ndarray) -> None:
        """Preload these images on a GPU, if that leaves `reserved_bytes` free."""
        if not self.is_cuda:
            return
        image_indices = self.features.find_indices(list(set(image_ids)))
        gc.collect()  # an earlier run in this process may still hold its features
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        required_bytes = len(image_indices) * self.bytes_per_image
        if required_bytes + self.device_config.reserved_bytes < free_bytes:
            self.preload(np.sort(image_indices))

    def preload(self, image_indices: np.ndarray) -> None:
        """Copy the images at these sorted indices to the device. No others can be read then."""
        count = len(image_indices)
        features = torch.empty(count, *self.shape, dtype=torch.half, device=self.device)
        chunks = np.split(image_indices, range(PRELOAD_CHUNK_SIZE, count, PRELOAD_CHUNK_SIZE))
        sources = self.fetch_batches(lambda indices: [self._read_features(indices)], chunks)
        for destination, (source,) in zip(features.split(PRELOAD_CHUNK_SIZE), sources):
            destination.copy_(source)
        if self.is_cuda:
            torch.cuda.synchronize(self.device)  # the copy stream will read `features`
        self.preloaded = PreloadedFeatures(image_indices, features)

    def _read_features(self, image_indices: np.ndarray) -> Tensor:
        if self.preloaded:
            rows = np.searchsorted(self.preloaded.image_indices, image_indices)
            return self.preloaded.features[torch.from_numpy(rows)]
        shape = (len(image_indices), *self.shape)
        features = torch.empty(shape, dtype=torch.half, pin_memory=self.is_cuda)
        self.features.gather(image_indices, features.numpy())
        return features.to(self.device, non_blocking=True)

    def __getitem__(self, image_indices: np.ndarray) -> Tensor:
        """Return (B, K, D) features in float16, unscaled."""
        features = self._read_features(image_indices)
        if self.boxes is None:
            return features
        boxes = torch.from_numpy(self.boxes[image_indices]).to(self.device)
        with disable_autocast(boxes):  # autocast to bfloat16 cannot concatenate float16
            return torch.cat([features, boxes], 2)

    def fetch_batches(
        self, gather: Gather, batch_indices: Sequence[np.ndarray]
    ) -> Iterator[list[Tensor]]:
        """Yield `gather(indices)` for each batch, as prefetched tensors on the device."""
        if self.is_cuda:
            return self._fetch_cuda_batches(gather, batch_indices)

        def fetch_batch(indices: np.ndarray) -> list[Tensor]:
            return [torch.as_tensor(array) for array in gather(indices)]

        if len(batch_indices[0]) * self.bytes_per_image < MIN_THREADED_BATCH_BYTES:
            return map(fetch_batch, batch_indices)
        return prefetch_items(fetch_batch, batch_indices, 1, 1)

    def _fetch_cuda_batches(
        self, gather: Gather, batch_indices: Sequence[np.ndarray]
    ) -> Iterator[list[Tensor]]:
        copy_stream = _get_copy_stream(self.device)  # created before any thread starts

        def fetch_batch(indices: np.ndarray) -> list[Tensor]:
            with torch.cuda.device(self.device), torch.cuda.stream(copy_stream):
                tensors = [torch.as_tensor(array, device=self.device) for array in gather(indices)]
            copy_stream.synchronize()
            for tensor in tensors:
                tensor.record_stream(torch.cuda.default_stream(self.device))
            return tensors

        return prefetch_items(fetch_batch, batch_indices, CUDA_THREAD_COUNT, CUDA_THREAD_COUNT)


def load_batches(examples: Examples, batch_indices: Sequence[np.ndarray]) -> Iterator[Batch]:
    """Yield a batch for each array of indices. `examples.features` must be a `FeatureLoader`."""
    loader: FeatureLoader = examples.features

    def gather_batch(indices: np.ndarray) -> Sequence[np.ndarray | Tensor]:
        return *examples.batch(indices), indices

    for v, q, a, indices in loader.fetch_batches(gather_batch, batch_indices):
        v = v.to(loader.device_config.dtype)
        if loader.scale != 1:
            v[..., : loader.features.feature_dim] *= loader.scale  # not the boxes
        yield Batch(v, q, a, indices)
