"""Decodes an image, resizes it as mistral-common does, and cuts it into patches for the vision graph."""

from __future__ import annotations

import hashlib
import io
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..bundle.manifest import Vision
from ..errors import RequestError
from ..protocol import PromptImage

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_PIXELS = 64_000_000
# JPEG's own limit. Pillow spends memory and time on each row, however short.
MAX_SIDE = 65_535
_FORMATS = ("PNG", "JPEG", "WEBP")
_LOW_DETAIL_SIZE = 512  # the size of OpenAI's "detail": "low"
_CUBIC_SHARPNESS = -0.75  # as in OpenCV's bicubic filter

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


@dataclass(frozen=True)
class ImageFile:
    content: bytes | Image.Image
    field: str
    """Where the caller's request has it, for error messages."""
    low_detail: bool = False


def read_image(file: ImageFile, vision: Vision) -> PromptImage:
    """The caller sets the result's `start`, which is its position in the prompt."""
    pixels = _decoded(file)
    height, width, _ = pixels.shape
    longest = min(vision.max_size, _LOW_DETAIL_SIZE) if file.low_detail else vision.max_size
    ratio = max(height / longest, width / longest, 1)
    cell = vision.patch_size * vision.merge_size
    lines, columns = (-(-max(round(size / ratio), 1) // cell) for size in (height, width))

    resized = _resized(pixels, lines * cell, columns * cell)
    mean, std = np.array([vision.mean, vision.std], np.float32)
    normalised = (resized / np.float32(255) - mean) / std
    grid = normalised.reshape(
        lines, vision.merge_size, vision.patch_size, columns, vision.merge_size, vision.patch_size, 3
    )
    # Patches that merge into one token must be adjacent. Each is [channel, y, x], like the convolution's weights.
    patches = grid.transpose(0, 3, 1, 4, 6, 2, 5).tobytes()
    return PromptImage(0, lines, columns, hashlib.sha256(patches).digest(), patches)


def image_tokens(image: PromptImage, vision: Vision) -> list[int]:
    line = [vision.image_token_id] * image.columns + [vision.break_token_id]
    return [*(line * image.lines)[:-1], vision.end_token_id]


def _decoded(file: ImageFile) -> NDArray[np.uint8]:
    try:
        image = file.content
        if isinstance(image, bytes):
            image = Image.open(io.BytesIO(image), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        if not (image.width and image.height):
            raise ValueError("it has no pixels")
        return np.asarray(_on_white(ImageOps.exif_transpose(image) or image))
    except Image.DecompressionBombError:
        problem = (
            f"has more than {MAX_PIXELS} pixels, or more than {MAX_SIDE} along a side. Send a smaller one"
        )
    except UnidentifiedImageError:
        problem = "is not a PNG, JPEG or WebP image. Send one of those"
    except Exception as error:  # each decoder fails in its own way
        problem = f"is a corrupt image ({error}). Save it again from its original"
    raise RequestError(f"{file.field} {problem}.", file.field)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # 16-bit grey, which converting would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "RGB":
        return image
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _resized(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.float32]:
    """The order that keeps the intermediate small: a thin image grows along one axis as it shrinks along the other."""
    if height * pixels.shape[1] <= width * pixels.shape[0]:
        return _resampled(_resampled(pixels, height, axis=0), width, axis=1)
    return _resampled(_resampled(pixels, width, axis=1), height, axis=0)


def _resampled(pixels: NDArray[np.generic], size: int, axis: int) -> NDArray[np.float32]:
    """OpenCV's bicubic filter, which unlike Pillow's does not widen when it shrinks."""
    centres = (np.arange(size) + 0.5) * (pixels.shape[axis] / size) - 0.5
    shape = [size if each == axis else 1 for each in range(3)]
    total = np.zeros(1, np.float32)
    for tap in (-1, 0, 1, 2):
        sources = np.floor(centres) + tap
        weights = _cubic(np.abs(sources - centres)).astype(np.float32).reshape(shape)
        total = total + pixels.take(sources.astype(np.intp), axis, mode="clip") * weights
    return total


def _cubic(distances: NDArray[np.float64]) -> NDArray[np.float64]:
    near = ((_CUBIC_SHARPNESS + 2) * distances - (_CUBIC_SHARPNESS + 3)) * distances**2 + 1
    far = _CUBIC_SHARPNESS * (distances - 1) * (distances - 2) ** 2
    return np.where(distances <= 1, near, far)
