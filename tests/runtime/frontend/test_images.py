"""Images become the pixels and tokens that mistral-common makes of them."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.tokens.tokenizers import image as official
from PIL import Image

from enginebox.runtime import RequestError
from enginebox.runtime.bundle.manifest import Vision
from enginebox.runtime.frontend.images import ImageFile, image_tokens, read_image

from support.images import file_of, noise

VISION = Vision(14, 2, 600, official.DATASET_MEAN, official.DATASET_STD, 8, 10, 12, 13)


def read(content, **options):
    return read_image(ImageFile(content, "image", **options), VISION)


def assert_read_as(content, image):
    encoder = official.ImageEncoder(official.ImageConfig(14, 600, 2), official.SpecialImageIDs(10, 12, 13))
    expected = encoder(ImageChunk(image=image))
    actual = read(content)
    assert image_tokens(actual, VISION) == expected.tokens
    patches = np.frombuffer(actual.patches, np.float32).reshape(actual.lines, actual.columns, 2, 2, 3, 14, 14)
    pixels = patches.transpose(4, 0, 2, 5, 1, 3, 6).reshape(expected.image.shape)
    np.testing.assert_allclose(pixels, expected.image, rtol=0, atol=2e-3)


@pytest.mark.parametrize("size", [(1, 1), (28, 56), (29, 27), (600, 601), (1601, 333), (3000, 1), (2, 1203)])
def test_any_size(size):
    assert_read_as(file_of(noise(*size)), noise(*size))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGBA", "LA", "L", "1", "P")),
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("WEBP", mode) for mode in ("RGB", "RGBA")),
    ],
)
def test_formats_and_modes(kind, mode):
    content = file_of(noise(50, 31, mode=mode), kind)
    assert_read_as(content, Image.open(io.BytesIO(content)))


def test_sixteen_bit_grey_keeps_its_shades():
    grey = noise(30, 30, mode="L")
    assert_read_as(file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_an_image_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = file_of(noise(70, 20), kind, exif=exif)
    assert_read_as(content, Image.open(io.BytesIO(content)).transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("size", [(65_535, 1), (1, 65_535)])
def test_a_thin_image_takes_little_memory(size):
    content = file_of(noise(*size))
    tracemalloc.start()
    try:
        read(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


def test_low_detail_is_smaller():
    assert read(file_of(noise(900, 9)), low_detail=True).columns == 19


def test_the_digest_follows_the_pixels_and_not_the_file():
    same = [file_of(noise(30, 30), compress_level=0), file_of(noise(30, 30), "WEBP", lossless=True)]
    assert read(same[0]).digest == read(same[1]).digest != read(file_of(noise(30, 30, seed=1))).digest


def claiming_size(side):
    content = file_of(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "not a PNG"),
        (file_of(noise(9, 9), "BMP"), "not a PNG"),
        (file_of(noise(90, 90))[:999], "corrupt"),
        (file_of(noise(90, 90), "JPEG")[:999], "corrupt"),
        (claiming_size(10_000), "more than 64000000 pixels"),
        (claiming_size(100_000), "more than 64000000 pixels"),
        (file_of(Image.new("1", (4_000_000, 1))), "65535 along a side"),
        (file_of(Image.new("1", (1, 65_536))), "65535 along a side"),
    ],
    ids=range(8),
)
def test_what_is_no_usable_image_is_refused(content, said):
    with pytest.raises(RequestError, match=said):
        read(content)
