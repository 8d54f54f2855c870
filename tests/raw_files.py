"""Helpers that write the tiny dataset's input files in several formats, and prepare them."""

import base64
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from conftest import (
    IMAGE_COUNT,
    make_tiny_boxes,
    make_tiny_features,
    read_json,
    run_command,
    write_json,
)

from common.datasets.dataset import load_dataset

ROOT = Path("data")


def prepare_and_load(input_directory, name="tiny", *flags):
    run_command("data", name, "--from", input_directory, *flags)
    return load_dataset(name, ROOT)


def encode_base64(array, dtype):
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def make_tsv_row(image_id, features, boxes, lxmert):
    """Return the line of a 640 by 480 image, in the original six columns or in LXMERT's ten."""
    num_regions = len(features)
    fields = [image_id, 640, 480]
    if lxmert:
        name = image_id if isinstance(image_id, str) else f"COCO_train2014_{image_id:012}"
        class_ids = encode_base64(np.zeros(num_regions), "<i8")
        confidences = encode_base64(np.zeros(num_regions), "<f4")
        fields = [name, 480, 640, class_ids, confidences, class_ids, confidences]
    fields += [num_regions, encode_base64(boxes, "<f4"), encode_base64(features, "<f4")]
    return "\t".join(map(str, fields)).encode() + b"\r\n"


def make_tsv_rows(lxmert=False, features=None):
    """Return one line per image, in descending order of id."""
    if features is None:
        features = make_tiny_features()
    boxes = make_tiny_boxes()
    return [make_tsv_row(i, features[i], boxes[i], lxmert) for i in reversed(range(IMAGE_COUNT))]


def write_tsv(directory, lines):
    """Replace features.h5 with a TSV file."""
    (directory / "features.h5").unlink(missing_ok=True)
    (directory / "f.tsv").write_bytes(b"".join(lines))


def write_zipped_tsv(directory, lines):
    with zipfile.ZipFile(directory / "f.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("directory/f.tsv", b"".join(lines))
        archive.writestr("__MACOSX/directory/._f.tsv", b"\0")


def make_json_editor(name, transform):
    """Return a function that applies `transform` to the JSON file `name` in a directory."""
    return lambda directory: write_json(directory / name, transform(read_json(directory / name)))


def list_converted_features():
    return sorted((ROOT / "_features").glob("*/features.npy"))


def parse_suggested_flag(error_message, flag):
    """Return `flag` and its values from a hint of the form "add FLAG VALUES to ..."."""
    values = error_message.split(f"add {flag} ")[1].split(" to ")[0]
    return [flag, *values.split()]


def make_photo_bytes(number):
    return bytes([number + 1] * 6)


def install_fake_encoder(monkeypatch):
    """Make the features a photo's bytes times len(name). Return the list of encoded photos."""
    encoded_photos = []

    class FakeEncoder:
        batch_size = 4
        boxes = np.array([[0, 0, 1, 1]])

        def __init__(self, name, device):
            self.settings = {"name": name}

        def read(self, photo):
            with photo.open() as file:
                return np.frombuffer(file.read(), np.uint8).reshape(1, 6)

        def encode(self, batch):
            encoded_photos.extend(batch)
            return np.stack(batch) * float(len(self.settings["name"]))

    module = SimpleNamespace(Encoder=FakeEncoder)
    monkeypatch.setitem(sys.modules, "common.datasets.encoder", module)
    return encoded_photos
