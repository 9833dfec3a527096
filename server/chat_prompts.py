"""Turns a request's conversation into a prompt, its pictures included."""

from __future__ import annotations

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Collection, NamedTuple

from starlette.concurrency import run_in_threadpool

from ..runtime.errors import RequestError
from ..runtime.frontend.chat import ChatEncoder
from ..runtime.frontend.tool_formats import ToolSupport
from ..runtime.manifest import Vision
from ..runtime.messages import Picture
from .conversation import for_template
from .openai.chat_schemas import Conversation, ImageUrl, Tool

_PARALLEL_FETCHES = 16


class ChatPrompt(NamedTuple):
    ids: list[int]
    pictures: list[Picture]


class ChatPrompts:
    def __init__(self, chat: ChatEncoder, vision: Vision | None, picture_hosts: Collection[str]) -> None:
        self._chat = chat
        self._vision = vision
        self._picture_hosts = picture_hosts
        # Threads of their own, so that slow hosts and big pictures hold up no text.
        self._fetchers = ThreadPoolExecutor(_PARALLEL_FETCHES, "fetch")
        self._decoder = ThreadPoolExecutor(
            1, "pictures"
        )  # one, as a picture can take a gigabyte for a moment

    @functools.cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport.of(self._chat)

    async def prompt(self, request: Conversation, tools: list[Tool], max_tokens: int) -> ChatPrompt:
        urls = request.picture_urls()
        if urls and self._vision is None:
            field = urls[0][0]
            raise RequestError(f"{field} is a picture, but this model takes only text. Leave it out.", field)
        ids = await run_in_threadpool(self._encode, request, tools, max_tokens)
        return await self._with_pictures(ids, urls, max_tokens) if urls else ChatPrompt(ids, [])

    def _encode(self, request: Conversation, tools: list[Tool], max_tokens: int) -> list[int]:
        continues = request.continue_final_message
        if continues and request.add_generation_prompt:
            raise RequestError(
                "add_generation_prompt and continue_final_message cannot both be true.",
                "continue_final_message",
            )
        messages, listed = for_template(request.messages, tools, self.tool_support)
        starts_turn = request.add_generation_prompt is not False and not continues
        return self._chat.encode(
            messages, starts_turn, request.chat_template_kwargs, listed, continues, max_tokens
        )

    async def _with_pictures(
        self, ids: list[int], urls: list[tuple[str, ImageUrl]], max_tokens: int
    ) -> ChatPrompt:
        # Only now, so that a server of text never loads Pillow.
        from ..runtime.frontend.image_prompts import with_pictures
        from .picture_sources import picture_files

        assert self._vision is not None
        run = asyncio.get_running_loop().run_in_executor
        files = await run(self._fetchers, picture_files, urls, self._picture_hosts)
        return ChatPrompt(*await run(self._decoder, with_pictures, ids, files, self._vision, max_tokens))
