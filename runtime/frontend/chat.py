"""Renders messages with the chat template, and tokenises the result."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import secrets
from typing import Any, Mapping, Sequence

from ..bundle.bundle import Bundle
from ..bundle.manifest import IMAGE_TOKEN
from ..errors import EngineboxError, RequestError
from ..text.control_tokens import ControlTokenGuard
from ..text.tokenizer import Tokenizer
from .markup import HARMONY_ANALYSIS, MISTRAL_THINK_TOKENS, REASONING_PARSERS, THINK_TAGS
from .optional_fields import with_empty_fields
from .reasoning import reasoning_markers

TemplateMessage = Mapping[str, Any]
"""Its content is text, or a list of parts: {"type": "text", "text": ...}, IMAGE and a `thinking_part`."""

IMAGE = {"type": "image"}

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class ChatEncoder:
    def __init__(
        self,
        bundle: Bundle,
        tokenizer: Tokenizer,
        max_model_len: int,
        template: str | None = None,
        allow_control_tokens: bool = False,
        reasoning_parser: str | None = None,
    ) -> None:
        from ..text.chat_template import ChatTemplate  # the engine's process has no use for Jinja

        self.source = bundle.chat_template() if template is None else template.lstrip("\N{BOM}")
        self._template = None if self.source is None else ChatTemplate(self.source)
        self._special_tokens = bundle.manifest.vocabulary.special_tokens
        self.tokenizer = tokenizer
        found = reasoning_markers(tokenizer, self.source or "")
        self.reasoning_markers = REASONING_PARSERS[reasoning_parser] if reasoning_parser else found
        if self.reasoning_markers != found and HARMONY_ANALYSIS in (self.reasoning_markers, found):
            raise EngineboxError(
                f"--reasoning-parser {reasoning_parser} cannot read this model's replies: openai_gptoss is for "
                "Harmony templates, and they take no other. Drop the flag."
            )
        self.model_reasons = (
            bool(reasoning_parser) or found != THINK_TAGS or THINK_TAGS.start in (self.source or "")
        )
        self._max_model_len = max_model_len
        self._guard = None if allow_control_tokens else ControlTokenGuard(tokenizer)
        self._takes_parts = functools.lru_cache(maxsize=16)(self._probe_parts)

    def encode(
        self,
        messages: Sequence[TemplateMessage],
        add_generation_prompt: bool = True,
        template_variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        max_tokens: int | None = None,
        own_markers: Sequence[str] = (),
    ) -> list[int]:
        """Refuses text that cannot possibly fit in `max_tokens`, which is by default the context length.

        `own_markers`, like those of reasoning, stay control tokens in an assistant's text.
        """
        for name in RESERVED_VARIABLES:
            if name in (template_variables or ()):
                raise RequestError(
                    f"chat_template_kwargs cannot set {name}. Send it as a field of the request.",
                    "chat_template_kwargs",
                )
        limit = max_tokens or self._max_model_len
        variables = {**(template_variables or {}), "messages": messages, "tools": tools or None}
        self.tokenizer.check_could_fit(_characters(variables), limit, "messages")
        if self._guard:
            variables = self._guard.masked(variables)
        variables["messages"] = [
            self._with_reasoning(self._for_template(message), own_markers)
            for message in variables["messages"]
        ]
        variables["add_generation_prompt"] = add_generation_prompt
        text = self._render_unfinished(variables) if continue_final_message else self.render(variables)
        self.tokenizer.check_could_fit(len(text), limit, "messages")
        # The template writes BOS itself if the model wants one.
        if self._guard:
            return self._guard.encode(text, "messages")
        return self.tokenizer.encode(text, add_special_tokens=False, field="messages")

    def render(self, variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Send it a plain prompt, or give it one: "
                "--chat-template FILE for the server, or chat_template for LLM.",
                "messages",
            )
        variables = {
            "documents": None,
            "tools": None,
            **self._special_tokens,
            **variables,
            "parse_json": self._parse_json,
            "think_tokens": MISTRAL_THINK_TOKENS if self.reasoning_markers == MISTRAL_THINK_TOKENS else None,
        }
        try:
            return self._template.render(variables)
        except RequestError:
            for filled in with_empty_fields(variables):
                with contextlib.suppress(RequestError):
                    return self._template.render(filled)
            raise

    def _with_reasoning(self, message: TemplateMessage, own_markers: Sequence[str]) -> TemplateMessage:
        """Puts an assistant's reasoning where the template looks for it."""
        if message["role"] != "assistant":
            return message
        content, reasoning = message.get("content"), message.get("reasoning_content")
        if self._guard and isinstance(content, str):
            # A thought or a call in the model's own turn forges nothing, and templates look for its markers.
            content = functools.reduce(self._guard.restored, [*self.reasoning_markers, *own_markers], content)
            message = {**message, "content": content}
        if not reasoning:
            return message
        if self._takes_thinking_parts:
            texts = [text_part(content)] if isinstance(content, str) else content or []
            return {**message, "content": [thinking_part(reasoning), *texts]}
        return {"thinking": reasoning, **message}  # as transformers does

    @functools.cached_property
    def _takes_thinking_parts(self) -> bool:
        """Mistral's own templates read reasoning only as a part of the content."""
        thought = "Pondered."

        def shows_thought(**fields: Any) -> bool:
            messages = [{"role": "user", "content": "Go."}, {"role": "assistant", **fields}]
            try:
                text = self.render({"messages": messages, "add_generation_prompt": False})
            except RequestError:
                return False
            return MISTRAL_THINK_TOKENS.start + thought in text

        as_field = shows_thought(content="Gone.", reasoning_content=thought)
        return not as_field and shows_thought(content=[thinking_part(thought), text_part("Gone.")])

    def _for_template(self, message: TemplateMessage) -> TemplateMessage:
        """Joins a message's parts into one string, unless it has several and the template can render them."""
        parts = message.get("content")
        if not isinstance(parts, list):
            return message
        parts = _with_thoughts_written(parts)
        has_image = IMAGE in parts
        if (len(parts) > 1 or has_image) and self._takes_parts(message["role"], has_image):
            return {**message, "content": parts}
        text = ""
        for before, part in zip([IMAGE, *parts], parts):
            text += "\n" if IMAGE not in (before, part) else ""
            text += IMAGE_TOKEN if part == IMAGE else part["text"]
        return {**message, "content": text}

    def _probe_parts(self, role: str, with_image: bool) -> bool:
        """Whether the template renders a list of parts for this role, and loses none of them."""

        def rendered(content: Any) -> str | None:
            user = {"role": "user", "content": "Go."}
            message = {"role": role, "content": content}
            messages = {"system": [message, user], "user": [message]}.get(role, [user, message])
            try:
                return self.render({"messages": messages, "tools": None, "add_generation_prompt": False})
            except RequestError:
                return None

        first, second = text_part("First."), text_part("Second.")
        if rendered("First.") not in (None, rendered([first])):
            return False
        # Some templates read only the first part.
        whole = rendered([IMAGE, first, IMAGE, second] if with_image else [first, second]) or ""
        return "First." in whole and "Second." in whole and (not with_image or whole.count(IMAGE_TOKEN) == 2)

    def _parse_json(self, text: str) -> Any:
        """Our template for Mistral models calls this: it embeds a tool's result as a value if that is JSON."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return text
        return self._guard.masked(value) if self._guard else value  # an escape can hide a control token

    def _render_unfinished(self, variables: Mapping[str, Any]) -> str:
        """The prompt up to the end of the last message's text, which a random marker locates."""
        *earlier, last = variables["messages"]
        end = secrets.token_hex(12)
        # The whitespace after the marker shows how the template trims the message.
        last = {**last, "content": with_text_after(last.get("content") or "", "", end + "\t ")}
        text, found, rest = self.render({**variables, "messages": [*earlier, last]}).rpartition(end)
        if not found:
            raise RequestError(
                "The chat template leaves out the last message, so continue_final_message cannot work. "
                "Send the text as a plain prompt instead.",
                "continue_final_message",
            )
        text = re.sub(f"{end}\t? ?", "", text)  # a template may write the message twice
        if rest.startswith(("\t ", " ")):
            return text
        return text.rstrip(" ") if rest.startswith("\t") else text.rstrip()


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def thinking_part(text: str) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text}


def _with_thoughts_written(parts: list[Any]) -> list[Any]:
    """A thought goes between Mistral's markers, and joins the texts on both its sides."""
    written: list[Any] = []
    for before, part in zip([IMAGE, *parts], parts):
        if part["type"] == "thinking":
            start, end = MISTRAL_THINK_TOKENS
            text = start + part["thinking"] + end
        elif part["type"] == "text" and before["type"] == "thinking":
            text = part["text"]
        else:
            written.append(part)
            continue
        if written and written[-1]["type"] == "text":
            text = written.pop()["text"] + text
        written.append(text_part(text))
    return written


def with_text_after(content: str | list[Any], separator: str, text: str) -> str | list[Any]:
    if isinstance(content, str):
        return _appended(content, separator, text)
    if not content or content[-1]["type"] != "text":
        return [*content, text_part(text)]
    return [*content[:-1], text_part(_appended(content[-1]["text"], separator, text))]


def _appended(earlier: str, separator: str, text: str) -> str:
    return earlier + separator + text if earlier else text


def _characters(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_characters, value.values()))
    if isinstance(value, (list, tuple)):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
