"""The grammar of a chat reply, where the request constrains it."""

from __future__ import annotations

from typing import Any, Sequence

from ..runtime.errors import RequestError
from ..runtime.frontend.reply_parser import END_THINK, THINK, Expectation
from ..runtime.frontend.tool_formats import ToolFormat
from ..runtime.grammars import Grammar, literal
from ..runtime.tokenizer import Tokenizer
from .openai.chat_schemas import ChatRequest, Function

_ANY_TEXT = "/(?s:.+)/?"
_GAP = r"/[ \n]{1,2}/?"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def chat_grammar(
    request: ChatRequest, expected: Expectation, tokenizer: Tokenizer, model_thinks: bool
) -> tuple[str, str] | None:
    """The grammar, and the field to blame if it is wrong."""
    writer = _Writer(tokenizer)
    answer = writer.answer(request, expected)
    if answer is None:
        return None
    if expected.is_thinking:
        answer = f"{writer.text_up_to(END_THINK)} {_GAP} ({answer})"
    elif model_thinks and expected.may_think:
        answer = f"({writer.marker(THINK)} {writer.text_up_to(END_THINK)} {_GAP})? ({answer})"
    return writer.grammar.finish(answer), writer.grammar.request_field


class _Writer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.grammar = Grammar("tools")
        self._tokenizer = tokenizer

    def answer(self, request: ChatRequest, expected: Expectation) -> str | None:
        tool_format = expected.tool_format
        functions = request.callable_functions()
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        if tool_format and request.tool_choice != "auto":
            if request.structured_outputs:
                raise RequestError(
                    "structured_outputs cannot be used when tool_choice demands a call. Leave one out.",
                    "structured_outputs",
                )
            return self._calls(tool_format, functions, several, all_strict=True)

        demanded = request.demanded_output(self.grammar)
        # response_format speaks of the content, while structured_outputs speaks of the whole reply.
        if tool_format is None or request.structured_outputs:
            return demanded
        if demanded:
            self.grammar.request_field = "response_format or tools"
            return f"{demanded} | {self._calls(tool_format, functions, several, all_strict=False)}"
        if not any(function.strict for function in functions):
            return None
        if tool_format.bare:
            text = r"/\s*[^{\s](?s:.*)/"
            return f"{text} | {self._calls(tool_format, functions, several, all_strict=False)}"
        opening = self.text_up_to(tool_format.opener)
        return (
            f"{_ANY_TEXT} | {self._calls(tool_format, functions, several, all_strict=False, opening=opening)}"
        )

    def marker(self, text: str) -> str:
        token_id = self._tokenizer.control_token_id(text)
        return literal(text) if token_id is None else f"<[{token_id}]>"

    def text_up_to(self, marker: str) -> str:
        if self._tokenizer.control_token_id(marker) is None:
            return self.grammar.text_up_to(marker)
        return f"{_ANY_TEXT} {self.marker(marker)}"

    def _calls(
        self,
        tool_format: ToolFormat,
        functions: Sequence[Function],
        several: bool,
        all_strict: bool,
        opening: str | None = None,
    ) -> str:
        choices = [self._call(tool_format, function, all_strict or function.strict) for function in functions]
        call = self.grammar.rule(" | ".join(choices))
        opener = self.marker(tool_format.opener)
        opening = opening or opener
        if tool_format.bare:
            return call  # Llama's templates refuse a turn with several calls
        if tool_format.listed:
            more = f'(", " {call})*' if several else ""
            return f'{opening} " "? "[" {call} {more} "]"'
        if tool_format.closer:
            call = f'"\\n" {call} "\\n" {self.marker(tool_format.closer)}'
            opener = f'"\\n" {opener}'
        return f"{opening} {call} ({opener} {call})*" if several else f"{opening} {call}"

    def _call(self, tool_format: ToolFormat, function: Function, strict: bool) -> str:
        schema = (function.parameters or _NO_ARGUMENTS) if strict else {}
        arguments = self.grammar.json({**_closed(schema), "type": "object"})
        if tool_format.named:
            return f"{literal(function.name)} {self.marker('[ARGS]')} {arguments}"
        head = f'{{"name": "{function.name}", "{tool_format.arguments_key}": '
        return f'{literal(head)} {arguments} "}}"'


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows arguments that it does not list, but a function would not take them."""
    listed = schema.get("properties")
    is_plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
    required = schema.get("required", [])
    if (
        is_plain
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(name in [*listed] for name in required)
    ):
        return {**schema, "additionalProperties": False}
    return schema
