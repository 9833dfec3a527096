"""From a picture's file to the patches that the vision graph takes, resized as mistral-common does it."""

from __future__ import annotations

import hashlib
import io
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import RequestError
from ..manifest import Vision
from ..messages import Picture

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP")
_LOW_DETAIL_SIZE = 512  # OpenAI's
_CUBIC_SHARPNESS = -0.75  # OpenCV's

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


@dataclass(frozen=True)
class PictureFile:
    content: bytes
    field: str
    """Where the request has it."""
    low_detail: bool = False


def read_picture(file: PictureFile, vision: Vision) -> Picture:
    """Its place in the prompt is still to be set."""
    pixels = _decoded(file)
    height, width, _ = pixels.shape
    longest = min(vision.max_size, _LOW_DETAIL_SIZE) if file.low_detail else vision.max_size
    ratio = max(height / longest, width / longest, 1)
    cell = vision.patch_size * vision.merge_size
    lines, columns = (-(-max(round(size / ratio), 1) // cell) for size in (height, width))

    resized = _resampled(_resampled(pixels, lines * cell, axis=0), columns * cell, axis=1)
    mean, std = np.array([vision.mean, vision.std], np.float32)
    normalised = (resized / np.float32(255) - mean) / std
    grid = normalised.reshape(
        lines, vision.merge_size, vision.patch_size, columns, vision.merge_size, vision.patch_size, 3
    )
    # Patches that merge into one token lie side by side, and each is [channel, y, x] as its weights are.
    patches = grid.transpose(0, 3, 1, 4, 6, 2, 5).tobytes()
    return Picture(0, lines, columns, hashlib.sha256(patches).digest(), patches)


def picture_tokens(picture: Picture, vision: Vision) -> list[int]:
    line = [vision.image_token_id] * picture.columns + [vision.break_token_id]
    return [*(line * picture.lines)[:-1], vision.end_token_id]


def _decoded(file: PictureFile) -> NDArray[np.uint8]:
    try:
        image = Image.open(io.BytesIO(file.content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return np.asarray(_on_white(ImageOps.exif_transpose(image) or image))
    except Image.DecompressionBombError:
        problem = f"has more than {MAX_PIXELS} pixels. Send a smaller one"
    except UnidentifiedImageError:
        problem = "is not a PNG, JPEG or WebP picture. Send one of those"
    except Exception as error:  # each decoder fails in its own way
        problem = f"is a corrupt picture ({error}). Send it again"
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
