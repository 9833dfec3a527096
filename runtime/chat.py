"""Turns a conversation into prompt ids."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from .bundle import Bundle
from .errors import RequestError
from .tokenizer import Tokenizer


class ChatEncoder:
    def __init__(
        self, bundle: Bundle, tokenizer: Tokenizer, max_model_len: int, template: str | None = None
    ) -> None:
        from .chat_template import ChatTemplate  # the engine's process has no use for Jinja

        source = bundle.chat_template() if template is None else template
        self._template = None if source is None else ChatTemplate(source)
        self._special_tokens = bundle.manifest.vocabulary.special_tokens
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Send it a plain prompt, or start with --chat-template FILE.",
                "messages",
            )
        variables = {
            "tools": None,
            "documents": None,
            **self._special_tokens,
            **(template_variables or {}),
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        text = self._template.render(variables)
        self._tokenizer.check_could_fit(len(text), self._max_model_len, "messages")
        # The template writes BOS itself if the model wants one.
        return self._tokenizer.encode(text, add_special_tokens=False, field="messages")
