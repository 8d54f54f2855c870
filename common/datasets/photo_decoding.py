"""Decoding a photo to 8-bit RGB as an image viewer displays it. This needs the "images" extra."""

import struct
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from common.datasets.input_files import InputFile
from common.errors import InputError

MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**16 - 1)
MIN_FLOAT_RANGE_FRACTION = 0.25
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _scale_to_uint8(gray: np.ndarray, is_float: bool) -> np.ndarray:
    """Scale by the smallest white level that fits: scanners often use 10 or 12 of 16 bits."""
    gray = np.nan_to_num(gray, posinf=0, neginf=0)
    gray = gray - min(gray.min(), 0)
    peak = gray.max()
    white_level = next((level for level in WHITE_LEVELS if peak <= level), peak)
    if is_float and 0 < peak < MIN_FLOAT_RANGE_FRACTION * white_level:
        white_level = peak  # floats have no bit depth: a peak of 1.01 does not imply 8 bits
    return (gray * (255 / white_level)).round().astype(np.uint8)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """ImageOps.exif_transpose would also rewrite the EXIF data, which fails on malformed tags."""
    image.load()  # for a TIFF, this applies the orientation and removes its tag
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, struct.error:  # Pillow's errors for unreadable EXIF data
        return image
    if orientation in TRANSPOSE_BY_ORIENTATION:
        return image.transpose(TRANSPOSE_BY_ORIENTATION[orientation])
    return image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    tiff_tags = getattr(image, "tag_v2", {})
    is_white_zero = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    image = _apply_orientation(image)
    if image.mode.startswith(("I", "F")):  # above 8 bits, Pillow neither scales nor inverts
        gray = _scale_to_uint8(np.asarray(image, np.float32), is_float=image.mode == "F")
        image = Image.fromarray(255 - gray if is_white_zero else gray)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def open_photo(photo: InputFile, min_side: int | None = None) -> Image.Image:
    """Return `photo` upright and on white. A JPEG may be downscaled as far as `min_side`."""
    # Pillow warns about malformed tags, and about sizes that are below MAX_PIXELS.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    with photo.open() as file:
        try:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if min_side:
                image.draft(None, (min_side, min_side))
            return _convert_to_rgb(image)
        except Image.DecompressionBombError:
            message = f"exceeds the limit of {MAX_PIXELS:,} pixels; downscale it"
        except UnidentifiedImageError:
            message = f"is corrupt, or is none of {', '.join(FORMATS)}; replace or convert it"
        except Exception as error:  # each decoder has its own exception types
            message = f"is truncated or corrupt ({error}); replace it"
    raise InputError(f"{photo} {message}")
