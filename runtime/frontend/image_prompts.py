"""Gives each picture its run of tokens in a prompt. It works on ids, so no tokenizer can disagree with it."""

from __future__ import annotations

from typing import Sequence

from ..errors import RequestError
from ..manifest import PICTURE_TOKEN, Vision
from ..messages import Picture
from .images import PictureFile, picture_tokens, read_picture


def with_pictures(
    ids: list[int], files: Sequence[PictureFile], vision: Vision, max_tokens: int
) -> tuple[list[int], list[Picture]]:
    """`ids` has one picture token for each file."""
    places = ids.count(vision.image_token_id)
    if places != len(files):
        raise RequestError(
            f"messages has {len(files)} pictures, but the prompt has {places} {PICTURE_TOKEN} tokens for them. "
            "Check the chat template, and that the text holds no such token.",
            "messages",
        )
    prompt: list[int] = []
    pictures: list[Picture] = []
    for token in ids:
        if token != vision.image_token_id:
            prompt.append(token)
            continue
        picture = read_picture(files[len(pictures)], vision)
        picture.start = len(prompt)
        pictures.append(picture)
        prompt += picture_tokens(picture, vision)
        if len(prompt) > max_tokens:  # now, since each further picture could take megabytes
            raise RequestError(
                f"This model's maximum context length is {max_tokens} tokens, but messages has {len(prompt)} by "
                f"the end of picture {len(pictures)}. Send fewer or smaller pictures.",
                "messages",
                "context_length_exceeded",
            )
    return prompt, pictures
