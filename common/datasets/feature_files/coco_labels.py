"""Region features from COCO's object labels, which have one text file per image.

The regions are an image's largest objects. Their channels encode the class, the box and the number
of objects of that class, but not the appearance.
"""

from collections.abc import Iterator

import numpy as np

from common.datasets.input_files import InputFile
from common.datasets.regions import ImageRegions
from common.errors import CorruptFileError

NUM_REGIONS = 10
NUM_CLASSES = 80
MAX_COUNT = 4  # the one-hot count of objects is clipped to this
BOX_OFFSET = NUM_CLASSES
COUNT_OFFSET = BOX_OFFSET + 4
FEATURE_DIM = COUNT_OFFSET + MAX_COUNT
# These scales give the features a root mean square of about 2.
CLASS_SCALE = 16
BOX_SCALE = 4
COUNT_SCALE = 8


def _read_objects(input_file: InputFile) -> np.ndarray:
    """Return (objects, 5): the class, then the normalized center x, center y, width and height."""
    with input_file.open() as file:
        values = file.read().split()
    try:
        objects = np.array(values, float).reshape(-1, 5)
        if not set(objects[:, 0].tolist()).issubset(range(NUM_CLASSES)):
            raise ValueError("unknown class")
    except ValueError:
        message = f"{input_file} contains no boxes of COCO's classes; replace it with a new copy"
        raise CorruptFileError(input_file.path, message) from None
    return objects


def _encode_objects(objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return features and boxes. Objects repeat to fill the regions; no objects give zeros."""
    features = np.zeros((NUM_REGIONS, FEATURE_DIM), np.float32)
    if len(objects) == 0:
        return features, np.tile([0.0, 0.0, 1.0, 1.0], (NUM_REGIONS, 1))
    region_indices = np.arange(NUM_REGIONS)
    areas = objects[:, 3] * objects[:, 4]
    largest_first = np.argsort(-areas, kind="stable")
    selected = objects[largest_first[region_indices % len(objects)]]
    classes = selected[:, 0].astype(int)
    class_counts = (classes[:, None] == objects[:, 0]).sum(axis=1)
    features[region_indices, classes] = CLASS_SCALE
    features[:, BOX_OFFSET:COUNT_OFFSET] = BOX_SCALE * selected[:, 1:]
    features[region_indices, COUNT_OFFSET + np.minimum(class_counts, MAX_COUNT) - 1] = COUNT_SCALE
    centers = selected[:, 1:3]
    half_sizes = selected[:, 3:] / 2
    return features, np.hstack([centers - half_sizes, centers + half_sizes]).clip(0, 1)


def read_label_files(files_by_id: dict[str, InputFile | None]) -> Iterator[ImageRegions]:
    for image_id, input_file in files_by_id.items():
        objects = _read_objects(input_file) if input_file else np.empty((0, 5))
        features, boxes = _encode_objects(objects)
        yield ImageRegions(str(input_file or image_id), image_id, features, boxes, (1, 1))
