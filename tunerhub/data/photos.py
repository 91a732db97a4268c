"""An image's file to its pixels, as a viewer shows them: upright, in RGB, and on white."""

import base64
import io
import math
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tunerhub.errors import RowError, cause

MAX_PIXELS = 80_000_000
MAX_BYTES = 100_000_000
# Pillow knows more, and opens some of those by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_THUMBNAIL = (384, 384)
_WHITE_IN_16_BITS = 65535


def decode(data: bytes) -> Image.Image:
    """Raises a `RowError` whose message goes on from the image's name."""
    try:
        return as_seen(Image.open(io.BytesIO(data), formats=FORMATS))
    except RowError:
        raise
    except UnidentifiedImageError:
        raise RowError(f"is not an image in any of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RowError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise RowError(f"is damaged or cut short ({cause(error)})") from error


def size_of(data: bytes) -> tuple[int, int]:
    """It is decoded, since only that shows that it is whole."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
        return decode(data).size


def as_seen(photo: Image.Image) -> Image.Image:
    if photo.width * photo.height > MAX_PIXELS:
        raise RowError(f"has {photo.width:,} × {photo.height:,} pixels, more than the limit of {MAX_PIXELS:,}")
    if getattr(photo, "is_animated", False) and photo.format != "MPO":  # A camera's other frames are its previews.
        raise RowError("has several frames or pages. Save the one that is meant as an image of its own")
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith(("I", "F")):
        photo = _in_eight_bits(photo)
    if photo.has_transparency_data:  # Dropping the alpha channel would show whatever colours lie under it.
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def _in_eight_bits(photo: Image.Image) -> Image.Image:
    """Pillow's own conversion makes all above 255 white."""
    values = np.asarray(photo)
    if photo.mode == "F" or values.min() < 0 or values.max() > _WHITE_IN_16_BITS:
        raise RowError("has 32 bits a pixel, so nothing says which value is white. Save it with 8 or 16")
    if "transparency" in photo.info:
        values = np.where(values == photo.info["transparency"], _WHITE_IN_16_BITS, values)
    return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))


def within(photo: Image.Image, pixels: int) -> Image.Image:
    scale = math.sqrt(pixels / (photo.width * photo.height))
    if scale >= 1:
        return photo
    return photo.resize((max(1, int(photo.width * scale)), max(1, int(photo.height * scale))), Image.Resampling.BICUBIC)


def as_file(photo: Image.Image, kind: str = "PNG") -> bytes:
    file = io.BytesIO()
    photo.save(file, kind)
    return file.getvalue()


def thumbnail(data: bytes) -> str:
    """A small copy as a data URI, with none of the file's metadata."""
    photo = decode(data)
    photo.thumbnail(_THUMBNAIL)
    photo.info.clear()
    return f"data:image/jpeg;base64,{base64.b64encode(as_file(photo, 'JPEG')).decode()}"
