"""Matching image ids to photos, and decoding photos."""

import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import REPO

from common.datasets.input_files import InputFile
from common.datasets.photos import match_photos, match_split_photos
from common.errors import InputError

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")

from common.datasets.photo_decoding import open_photo  # noqa: E402

GRAY = np.random.RandomState(0).randint(256, size=(20, 30), dtype=np.uint8)
RGB = np.dstack([GRAY] * 3)
GRADIENT = np.add.outer(np.arange(96), np.arange(160)).astype("u1")
PHOTOS = [
    InputFile(Path("imgs.zip"), "imgs/xmlab1/source.jpg"),
    InputFile(Path("imgs.zip"), "imgs/xmlab11/source.jpg"),
    InputFile(Path("coco/COCO_train2014_000000000009.jpg")),
    InputFile(Path("coco/000000000025.jpg")),
    InputFile(Path("mine/07.png")),
    InputFile(Path("mine/7.png")),
    InputFile(Path("mine/cafe\u0301 v1.2.JPG")),
]


def save_photo(image, name="photo.png", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(name, **options)
    return InputFile(Path(name))


def save_rotated_jpeg(pixels):
    """Save `pixels` rotated, with the EXIF orientation that restores them."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_photo(np.rot90(pixels), "rotated.jpg", exif=exif, quality=100)


@pytest.mark.parametrize(
    ("photo_index", "image_ids"),
    [
        (0, ["xmlab1/source.jpg", "imgs\\xmlab1\\source.jpg", "./xmlab1/source"]),
        (2, ["9", "COCO_train2014_000000000009", "coco/COCO_train2014_000000000009.jpg"]),
        (3, ["25", "000000000025.jpg", "COCO_val2014_000000000025.jpg"]),
        (4, ["07"]),
        (5, ["7", "7.png", "mine/7"]),
        (6, ["caf\u00e9 v1.2", "caf\u00e9 v1.2.JPG"]),
    ],
)
def test_id_matches_path_tail_stem_or_coco_number(photo_index, image_ids):
    unmatched_ids = ["lab1/source.jpg", "xmlab1", "09", "7.jpg", ""]
    matches = match_photos(image_ids + unmatched_ids, PHOTOS * 2, "train")
    assert matches == dict.fromkeys(image_ids, PHOTOS[photo_index])


def test_ambiguous_id_is_rejected():
    with pytest.raises(InputError, match=r"several photos.*xmlab1/source.jpg and .*xmlab11"):
        match_photos(["9", "source.jpg"], PHOTOS, "train")


def test_edited_coco_photo_does_not_match_its_object_number():
    photo = InputFile(Path("COCO_val2014_000000000777_000000000009.jpg"))
    assert match_photos(["9", "777", photo.path.stem], [photo], "train") == {photo.path.stem: photo}


def match_paths(train_ids, test_ids, paths):
    splits = [
        SimpleNamespace(name="train", image_ids=train_ids),
        SimpleNamespace(name="test", image_ids=test_ids),
    ]
    matches = match_split_photos(splits, [InputFile(Path(path)) for path in paths])
    return {image_id: photo.path.as_posix() for image_id, photo in matches.items()}


@pytest.mark.parametrize("prefix", ["/remote/pics/", "C:\\Users\\me\\", "/remote/renamed/"])
def test_ids_may_be_paths_on_another_machine(prefix):
    names = ["a/0.png", "b/0.png", "a/1.png"]
    image_ids = [prefix + name for name in names]
    paths = [f"pics/{name}" for name in names]
    assert match_paths(image_ids[:2], image_ids[2:], paths) == dict(zip(image_ids, paths))


def test_each_split_may_have_its_own_remote_directory():
    matches = match_paths(["/x/train/0.png"], ["/y/test/1.png"], ["pics/0.png", "pics/1.png"])
    assert matches == {"/x/train/0.png": "pics/0.png", "/y/test/1.png": "pics/1.png"}


@pytest.mark.parametrize(
    ("train_ids", "test_ids"),
    [
        (["/x/a/0.png"], ["/x/b/0.png"]),  # the test's directory is missing
        (["/x/a/0.png", "/x/b/1.png"], ["/x/a/0.png"]),  # a/1.png is another photo than b/1.png
    ],
)
def test_missing_remote_photo_is_not_replaced_by_one_of_the_same_name(train_ids, test_ids):
    assert match_paths(train_ids, test_ids, ["a/0.png", "a/1.png"]) == {"/x/a/0.png": "a/0.png"}


def test_matching_imports_no_optional_dependency():
    code = "import sys, common.datasets.photos; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=REPO, text=True).split()
    assert "numpy" in modules
    assert {"torch", "PIL", "transformers"}.isdisjoint(modules)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.png", GRAY),
        ("16.png", GRAY.astype("u2") * 257),
        ("16.tif", GRAY.astype(">u2") * 257),
        ("12.png", (GRAY * (4095 / 255)).round().astype("u2")),
        ("float.tif", GRAY.astype("f4") / 255),
        ("palette.gif", Image.fromarray(GRAY).convert("P")),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK")),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA")),
        ("transparent.png", np.dstack([0 * GRAY, 255 - GRAY])),
    ],
)
def test_every_image_mode_decodes_to_the_same_pixels(name, image):
    assert np.array_equal(open_photo(save_photo(image, name)), RGB)


def test_signed_grayscale_is_shifted_to_its_minimum():
    photo = save_photo(np.array([[-1000, 23, 3095]], "i4"), "scan.tif")
    assert np.asarray(open_photo(photo))[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize("peak", [0.001, 1.01, 3.0, 255.0, 1e6])
def test_float_photo_keeps_its_contrast_at_any_peak(peak):
    photo = save_photo(np.array([[0, 0.2 * peak, peak]], "f4"), "float.tif")
    assert np.asarray(open_photo(photo))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("u2", 257), ("f4", 1)])
def test_white_is_zero_tiff_is_inverted(dtype, scale):
    photo = save_photo((255 - GRAY).astype(dtype) * scale, "scan.tif")
    black_is_zero = struct.pack("<HHII", 262, 3, 1, 1)  # tag, type, count and value
    white_is_zero = struct.pack("<HHII", 262, 3, 1, 0)
    photo.path.write_bytes(photo.path.read_bytes().replace(black_is_zero, white_is_zero))
    assert np.array_equal(open_photo(photo), RGB)


def test_transparent_palette_color_becomes_white():
    photo = save_photo(Image.fromarray(GRAY).convert("P"), transparency=int(GRAY[0, 0]))
    assert np.array_equal(open_photo(photo), np.where(GRAY[0, 0] == RGB, 255, RGB))


def test_exif_orientation_is_applied():
    assert np.allclose(open_photo(save_rotated_jpeg(GRADIENT)).convert("L"), GRADIENT, atol=2)


@pytest.mark.parametrize("name", ["photo.png", "photo.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = save_photo(RGB, name, exif=exif)
    with Image.open(name) as image:
        assert np.array_equal(open_photo(photo), ImageOps.exif_transpose(image))


def test_malformed_exif_tag_does_not_prevent_rotation():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    photo = save_photo(np.rot90(GRADIENT), "photo.jpg", exif=exif, quality=100)
    assert np.allclose(open_photo(photo).convert("L"), GRADIENT, atol=2)


@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0\x08"])
def test_unreadable_exif_is_ignored(exif):
    assert np.array_equal(open_photo(save_photo(RGB, exif=exif)), RGB)


@pytest.mark.parametrize(("length", "expected_message"), [(0, "is corrupt"), (400, "is truncated")])
def test_truncated_photo_is_reported_by_name(length, expected_message):
    photo = save_photo(RGB)
    photo.path.write_bytes(photo.path.read_bytes()[:length])
    with pytest.raises(InputError, match=f"^photo.png {expected_message}"):
        open_photo(photo)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_oversized_photo_is_rejected_from_its_header(side):
    photo = save_photo(RGB, "large.bmp")
    content = bytearray(photo.path.read_bytes())
    content[18:26] = side.to_bytes(4, "little") * 2  # the width and the height
    photo.path.write_bytes(content)
    with pytest.raises(InputError, match=r"large\.bmp exceeds the limit"):
        open_photo(photo)
