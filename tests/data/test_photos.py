"""Photos as people have them, against the pixels that a viewer shows."""

import struct
import zlib

import numpy as np
import pytest
from image_support import file_of, picture
from PIL import Image, ImageFile

from tunerhub.data import photos
from tunerhub.errors import RowError

UPRIGHT = np.asarray(picture(0))
GREY = UPRIGHT[..., 0]
# How a camera stores the pixels under each of EXIF's orientations.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}


def decoded(photo, kind="PNG", **options):
    return np.asarray(photos.decode(file_of(photo, kind, **options))).astype(int)


def as_rgb(grey):
    return np.repeat(grey[..., None], 3, axis=2)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_exif_turns_it_upright(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(decoded(Image.fromarray(STORED[orientation]), kind, exif=exif, lossless=True), UPRIGHT)


def test_a_phones_jpeg_with_a_preview_frame_is_turned_too():
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.fromarray(STORED[6])
    assert decoded(stored, "MPO", exif=exif, save_all=True, append_images=[stored]).shape == UPRIGHT.shape


def test_what_is_transparent_is_white():
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    with_alpha = Image.fromarray(np.dstack([UPRIGHT, alpha]))
    assert np.array_equal(decoded(with_alpha), np.where(alpha[..., None], UPRIGHT, 255))
    assert np.array_equal(decoded(Image.fromarray(np.dstack([GREY, alpha]))), as_rgb(np.where(alpha, GREY, 255)))
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 9, 8, 7])
    palette.putpixel((1, 0), 1)
    for kind in ("PNG", "GIF"):
        assert decoded(palette, kind, transparency=0).tolist() == [[[255, 255, 255], [9, 8, 7]]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_grey_is_the_same_in_8_and_16_bits(kind):
    for values in (GREY, GREY.astype(np.uint16) * 257):
        assert np.array_equal(decoded(Image.fromarray(values), kind), as_rgb(GREY))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    assert np.abs(decoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind) - (255, 0, 0)).max() <= 2


def png_of_size(width, height):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_an_image_past_the_limit_is_not_decoded(side, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("it was decoded"))
    with pytest.raises(RowError, match="more than the limit of 80,000,000"):
        photos.size_of(png_of_size(side, side))


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "is not an image"),
        (b"<html>404</html>", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (file_of(picture(0))[:-400], "damaged or cut short"),
        (file_of(picture(0), "JPEG")[:-200], "damaged or cut short"),
        (file_of(picture(0), "TIFF", save_all=True, append_images=[picture(1)]), "several frames or pages"),
        (file_of(Image.new("F", (4, 4), 0.5), "TIFF"), "32 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_single_picture_is_refused(data, cause):
    with pytest.raises(RowError, match=cause):
        photos.decode(data)
