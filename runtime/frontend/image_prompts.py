"""Expands each image's placeholder token to its full run. This works on ids, so no text is tokenised twice."""

from __future__ import annotations

from typing import Sequence

from ..bundle.manifest import IMAGE_TOKEN, Vision
from ..errors import RequestError
from ..protocol import PromptImage
from .images import ImageFile, image_tokens, read_image


def expand_image_tokens(
    ids: list[int], files: Sequence[ImageFile], vision: Vision, max_tokens: int
) -> tuple[list[int], list[PromptImage]]:
    """The prompt and its images. `ids` must have one placeholder for each file."""
    placeholders = ids.count(vision.image_token_id)
    if placeholders != len(files):
        raise RequestError(
            f"messages has {len(files)} images, but the prompt has {placeholders} {IMAGE_TOKEN} tokens for them. "
            "Check the chat template, and that the text holds no such token.",
            "messages",
        )
    prompt: list[int] = []
    images: list[PromptImage] = []
    for token in ids:
        if token != vision.image_token_id:
            prompt.append(token)
            continue
        image = read_image(files[len(images)], vision)
        image.start = len(prompt)
        images.append(image)
        prompt += image_tokens(image, vision)
        if len(prompt) > max_tokens:  # checked early, since each further image could take megabytes
            raise RequestError(
                f"This model's maximum context length is {max_tokens} tokens, but messages has {len(prompt)} by "
                f"the end of image {len(images)}. Send fewer or smaller images.",
                "messages",
                "context_length_exceeded",
            )
    return prompt, images
