"""Linear layers that transform each distinct image once, within a batch and across passes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm

from common.fast.activation_cache import ActivationCache
from common.fast.layer import FastLayer, is_cpu_without_autocast
from common.fast.linear_functions import WeightNormFunction, apply_linear
from common.fast.matmul import is_large_product

CACHING_MIN_MACS = 2**20  # on a CPU, a smaller product takes less time than a cache lookup
IMAGE_MATCHING_MIN_DIM = 256  # from this width, comparing images costs far less than the product


def find_matching_images(images: Tensor, candidates: Tensor) -> Tensor | None:
    """Return each image's index of the first equal candidate, or None if an image has none."""
    index_by_checksum: dict[float, int] = {}
    for index, checksum in enumerate(_compute_checksums(candidates)):
        index_by_checksum.setdefault(checksum, index)
    image_array = images.numpy()
    candidate_array = candidates.numpy()
    matches = []
    for index, checksum in enumerate(_compute_checksums(images)):
        match = index_by_checksum.get(checksum)
        if match is None:
            return None
        is_same_row = images is candidates and match == index
        if not (is_same_row or (image_array[index] == candidate_array[match]).all()):
            return None
        matches.append(match)
    return torch.tensor(matches)


def _compute_checksums(images: Tensor) -> list[float]:
    """Return the sum of each image's first region."""
    return images[:, 0].sum(1).tolist()


class FastLinear(FastLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_image_batch = input.ndim == 3 and not input.requires_grad and self.out_features > 1
        if not is_image_batch:
            return self.transform(input)
        if self.activation_cache is not None and self._is_cacheable(input):
            return self._transform_cached(input, self.activation_cache)
        return self._transform_distinct(input)

    def transform(self, x: Tensor) -> Tensor:
        """Apply the layer to every row of `x`, without reusing any output."""
        if is_cpu_without_autocast(x) and is_large_product(x, self.weight):
            return apply_linear(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)

    def _is_cacheable(self, images: Tensor) -> bool:
        if images.is_cpu and images.numel() * self.out_features < CACHING_MIN_MACS:
            return False
        # A pre-hook may recompute the weight, as the deprecated `nn.utils.weight_norm` does.
        return not (self._forward_pre_hooks or images.is_inference())

    def _should_match_images(self, images: Tensor) -> bool:
        is_wide = min(self.in_features, self.out_features) >= IMAGE_MATCHING_MIN_DIM
        return is_wide and is_cpu_without_autocast(images)

    def _transform_distinct(self, images: Tensor) -> Tensor:
        """In eval mode, transform an image once if the batch holds it several times."""
        if self.training or not self._should_match_images(images):
            return self.transform(images)
        matches = find_matching_images(images, images)
        if matches is not None:
            distinct_indices, inverse_indices = matches.unique(return_inverse=True)
            if len(distinct_indices) < len(images):
                return self.transform(images[distinct_indices]).index_select(0, inverse_indices)
        return self.transform(images)

    def _transform_cached(self, images: Tensor, cache: ActivationCache) -> Tensor:
        """Reuse the first pass's output if `images` is that pass's input, or a reordering of it."""
        first_images = cache.get_first_input(self, images)
        if images is first_images:
            return self._get_cached_output(first_images, cache).clone()  # callers may modify it
        if images.shape == first_images.shape and self._should_match_images(images):
            matches = find_matching_images(images, first_images)
            if matches is not None:
                return self._get_cached_output(first_images, cache).index_select(0, matches)
        return self.transform(images)

    def _get_cached_output(self, images: Tensor, cache: ActivationCache) -> Tensor:
        # Merging duplicate images would change the order in which their gradients are summed.
        transform = self.transform if cache.expects_backward else self._transform_distinct
        parameters = list(self.parameters())
        (output,) = cache.get_or_compute(self, parameters, lambda: (transform(images),))
        return output


def is_weight_norm_linear(layer: nn.Module) -> bool:
    """Whether `layer` is `weight_norm(nn.Linear(...), dim=None)` with no other parametrization."""
    if type(layer).__bases__ != (nn.Linear,) or not parametrize.is_parametrized(layer, "weight"):
        return False
    parametrizations = layer.get_submodule("parametrizations")
    functions = list(parametrizations.get_submodule("weight").children())
    if len(parametrizations._modules) != 1 or len(functions) != 1:
        return False
    return type(functions[0]) is _WeightNorm and functions[0].dim == -1  # -1 stands for None


class WeightNormLinear(FastLinear):
    def _get_gain_and_direction(self) -> tuple[Tensor, Tensor]:
        # The private dicts bypass Module.__getattr__, which is slow.
        parameters = self._modules["parametrizations"]._modules["weight"]._parameters  # type: ignore[union-attr]
        return parameters["original0"], parameters["original1"]  # type: ignore[return-value]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return WeightNormFunction.apply(*self._get_gain_and_direction())

    def transform(self, x: Tensor) -> Tensor:
        if is_cpu_without_autocast(x):
            gain, direction = self._get_gain_and_direction()
            return apply_linear(x, direction, self._parameters["bias"], gain)
        if self.activation_cache is None or self.bias is None:
            return F.linear(x, self.weight, self.bias)
        return F.linear(x, *self._get_cached_weight_and_bias(x, self.activation_cache))

    def _get_cached_weight_and_bias(self, x: Tensor, cache: ActivationCache) -> tuple[Tensor, ...]:
        """Normalize the weight, and cast it for autocast, once for all passes."""
        device_type = "cuda" if x.is_cuda else "cpu"
        dtype = self.bias.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        return cache.get_or_compute(
            (self, dtype),
            list(self.parameters()),
            lambda: (self.weight.to(dtype), self.bias.to(dtype)),
        )
