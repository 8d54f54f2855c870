"""TSV files with one image per line: Anderson et al.'s six columns, or LXMERT's ten.

Both start with the image's id and size, and end with the region count and two base64 arrays: the
boxes and the features.
"""

import base64
import io
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from common.datasets.input_files import InputFile
from common.datasets.questions import normalize_image_id
from common.datasets.regions import ImageRegions
from common.errors import CorruptFileError, InputError

MAX_LINE_BYTES = 2**27
MAX_ID_BYTES = 200
BUFFER_BYTES = 2**23
FIRST_LINE_PATTERN = re.compile(rb"\s*([^\t\n]+\t){3}(\d+\t)?[A-Za-z0-9+/=]{8}")


def is_feature_tsv(input_file: InputFile) -> bool:
    try:
        with input_file.open() as file:
            return bool(FIRST_LINE_PATTERN.match(file.read(4096)))
    except InputError, OSError:
        if input_file.name.endswith(".tsv"):
            return True  # read_tsv reports the error
        raise


def _parse_fields(location: str, image_id: str, fields: list[bytes]) -> ImageRegions:
    if len(fields) == 6:
        width, height = fields[1:3]
    elif len(fields) == 10:
        height, width = fields[1:3]
    else:
        raise ValueError(f"{len(fields)} columns, expected 6 or 10")
    num_regions = int(fields[-3])
    box_bytes = base64.b64decode(fields[-2], validate=True)
    feature_bytes = base64.b64decode(fields[-1], validate=True)
    box_dtype = "<f8" if len(box_bytes) == num_regions * 4 * 8 else "<f4"
    boxes = np.frombuffer(box_bytes, box_dtype).reshape(num_regions, 4)
    features = np.frombuffer(feature_bytes, "<f4").reshape(num_regions, -1)
    return ImageRegions(location, image_id, features, boxes, (float(width), float(height)))


def read_tsv(input_file: InputFile) -> Iterator[ImageRegions]:
    expected_dim = 0
    with input_file.open() as file:
        reader = io.BufferedReader(file, BUFFER_BYTES)  # type: ignore[type-var]
        lines = iter(partial(reader.readline, MAX_LINE_BYTES + 1), b"")
        for line_number, line in enumerate(lines, start=1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(
                    f"{input_file}, line {line_number:,} exceeds the limit of "
                    f"{MAX_LINE_BYTES:,} bytes; save fewer regions or dimensions per image"
                )
            if line.isspace():
                continue
            # rpartition scans the long last field much faster than split does.
            head, _, last_field = line.rstrip().rpartition(b"\t")
            fields = [*head.split(b"\t"), last_field]
            id_field = (fields[0] or last_field)[:MAX_ID_BYTES]
            image_id = normalize_image_id(id_field.decode("utf-8-sig", "replace"))
            location = f"{input_file}, line {line_number:,}, image {image_id}"
            try:
                image = _parse_fields(location, image_id, fields)
                feature_dim = image.features.shape[1]
                expected_dim = expected_dim or feature_dim
                if feature_dim != expected_dim:
                    raise ValueError(f"feature dimension {feature_dim}, expected {expected_dim}")
            except ValueError as error:
                message = f"{location}: the row is truncated or corrupt ({error}); replace the file"
                raise CorruptFileError(input_file.path, message) from None
            yield image
