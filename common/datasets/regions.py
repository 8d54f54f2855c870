"""The region features of one image, which every reader of features or photos yields."""

from math import prod
from typing import NamedTuple

import numpy as np

from common.errors import InputError

MAX_REGIONS = 1024
MAX_FEATURE_DIM = 16384
UNKNOWN_SIZE = (np.nan, np.nan)


class ImageRegions(NamedTuple):
    location: str  # the file and the position in it, for error messages
    image_id: str
    features: np.ndarray  # (num_regions, feature_dim)
    boxes: np.ndarray  # (num_regions, 4): x1, y1, x2, y2; NaN if unknown
    size: tuple[float, float]  # the image's width and height in the unit of `boxes`; NaN if unknown


def _is_channels_last(grid_shape: tuple[int, ...]) -> bool:
    """Return whether a 3-D shape is (side, side, channels) and not (channels, rows, columns)."""
    return grid_shape[0] == grid_shape[1] != grid_shape[2]


def check_feature_shape(location: str, shape: tuple[int, ...]) -> None:
    """Raise unless one image's vector, matrix or grid of this `shape` is within the limits."""
    if len(shape) == 3 and not _is_channels_last(shape):
        shape = (*shape[1:], shape[0])
    num_regions = prod(shape[:-1])
    feature_dim = shape[-1]
    if not (1 <= num_regions <= MAX_REGIONS and 1 <= feature_dim <= MAX_FEATURE_DIM):
        raise InputError(
            f"{location}: {num_regions:,} regions of dimension {feature_dim:,}, but the limits are "
            f"1 to {MAX_REGIONS:,} regions and 1 to {MAX_FEATURE_DIM:,} dimensions; "
            "the axes must be (images, regions, feature_dim)"
        )


def make_regions_without_boxes(location: str, image_id: str, features: np.ndarray) -> ImageRegions:
    """Wrap a vector, a matrix of regions or a grid. The cells of a grid become the boxes."""
    if features.ndim < 3:
        features = np.atleast_2d(features)
        unknown_boxes = np.full((len(features), 4), np.nan)
        return ImageRegions(location, image_id, features, unknown_boxes, UNKNOWN_SIZE)
    grid = features if _is_channels_last(features.shape) else features.transpose(1, 2, 0)
    row_count, column_count, feature_dim = grid.shape
    y, x = np.divmod(np.arange(row_count * column_count), column_count)
    boxes = np.stack([x, y, x + 1, y + 1], axis=1)
    size = (column_count, row_count)
    return ImageRegions(location, image_id, grid.reshape(-1, feature_dim), boxes, size)
