"""Prepares requests that hold images apart from all others, since fetching and decoding can take seconds."""

from __future__ import annotations

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Collection, TypeVar

from ..runtime.frontend.request import Conversation, ImagePart
from .http.preparation import current_preparation

_Result = TypeVar("_Result")

# Each such request may hold 32 MiB of files until it has been decoded.
_FETCHING_REQUESTS = 32
# The frontend decodes for one request at a time, while the next is tokenised.
_DECODING_THREADS = 2


class ImageRequests:
    def __init__(self, max_images: int, allowed_hosts: Collection[str]) -> None:
        self._allowed_hosts = allowed_hosts
        self._max_images = max_images
        self._fetch_slots = asyncio.Semaphore(_FETCHING_REQUESTS)
        self._fetch_threads = ThreadPoolExecutor(_FETCHING_REQUESTS, "fetches")
        self._decoding_threads = ThreadPoolExecutor(_DECODING_THREADS, "images")

    async def prepare(self, conversation: Conversation, encode: Callable[[Conversation], _Result]) -> _Result:
        """Calls `encode` on a thread, once no image is left to fetch."""
        preparation = current_preparation.get()
        preparation.end_turn()  # our few threads bound the memory, so large texts need not wait for images
        return await preparation.unless_client_leaves(self._prepare(conversation, encode))

    async def _prepare(
        self, conversation: Conversation, encode: Callable[[Conversation], _Result]
    ) -> _Result:
        loop = asyncio.get_running_loop()
        images = conversation.images
        # What the frontend is sure to refuse, it refuses unfetched.
        may_fetch = self._allowed_hosts and len(images) <= self._max_images
        if not (may_fetch and any(image.is_remote for image in images)):
            return await loop.run_in_executor(self._decoding_threads, encode, conversation)

        from ..runtime.frontend.image_sources import Fetcher  # serving text never loads Pillow

        async with self._fetch_slots:
            fetcher = Fetcher(self._allowed_hosts)
            try:
                fetched = await loop.run_in_executor(
                    self._fetch_threads, _with_each_image, conversation, fetcher.fetched
                )
            finally:
                fetcher.cancel()
            return await loop.run_in_executor(self._decoding_threads, encode, fetched)


def _with_each_image(conversation: Conversation, change: Callable[[ImagePart], ImagePart]) -> Conversation:
    messages = []
    for message in conversation.messages:
        content = [change(part) if isinstance(part, ImagePart) else part for part in message.content]
        messages.append(dataclasses.replace(message, content=content) if message.images else message)
    return dataclasses.replace(conversation, messages=messages)
