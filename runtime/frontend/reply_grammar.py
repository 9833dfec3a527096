"""Builds the grammar that constrains a reply, from the request's schemas, tools and tool choice."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from ..errors import RequestError
from ..grammar.builder import REPLY_SCHEMA, Grammar
from ..grammar.json_schema import referred
from .reply_parser import Expectation
from .request import ChatRequest, CompletionRequest, JsonSchema, Tool, ToolChoice
from .tool_formats.base import ToolFormat
from .tool_formats.grammar_writer import GrammarWriter, tool_place

_BLANK_LINE = r"/[ \n]{1,2}/?"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def strict_places(request: ChatRequest | CompletionRequest, tools: Sequence[Tool], all_of: bool) -> set[str]:
    """The schemas that must be enforced in full: those that the request marks, or `all_of` them."""
    marks = {REPLY_SCHEMA: request.strict_schema, **{tool_place(tool.name): tool.strict for tool in tools}}
    return {place for place, is_strict in marks.items() if is_strict or all_of}


def with_enforceable_parameters(
    writer: GrammarWriter, tools: Sequence[Tool], choice: ToolChoice
) -> list[Tool]:
    """The tools as both the grammar and the parser must see them, or the two would disagree about a value."""

    def enforceable(tool: Tool) -> Tool:
        if not (tool.parameters and (choice.mode == "required" or tool.strict)):
            return tool
        return dataclasses.replace(
            tool, parameters=writer.enforceable(tool.parameters, tool_place(tool.name))
        )

    return list(map(enforceable, tools))


def output_expression(grammar: Grammar, request: ChatRequest | CompletionRequest) -> str | None:
    """The Lark expression for the request's structured output, or None if it asks for none."""
    structured_outputs = request.params.structured_outputs
    if request.response_schema is None:
        return None if structured_outputs is None else grammar.structured(structured_outputs)
    if structured_outputs is not None:
        raise RequestError("Send response_schema or structured_outputs, not both.", "structured_outputs")
    grammar.request_field = "response_schema"
    return grammar.json(grammar.enforceable(request.response_schema, REPLY_SCHEMA))


def answer_expression(
    writer: GrammarWriter,
    request: ChatRequest,
    tools: Sequence[Tool],
    tool_format: ToolFormat,
    starts_answer: bool,
) -> str | None:
    """The expression for a chat reply after its reasoning, or None if that is free.

    `tools` are the callable ones. `starts_answer` is false if the prompt or the request's own grammar does that.
    """
    choice = request.tool_choice
    is_forced = choice.mode == "required"
    several = choice.parallel and choice.name is None
    has_structured_outputs = request.params.structured_outputs is not None

    def any_call() -> str:
        calls = [
            tool_format.call_grammar(writer, tool.name, _parameters(tool, is_forced or tool.strict))
            for tool in tools
        ]
        return writer.rule(" | ".join(calls))

    def only_calls() -> str:
        return tool_format.calls_grammar(writer, any_call(), several, writer.marker(tool_format.opener))

    if is_forced:
        if has_structured_outputs:
            raise RequestError(
                "structured_outputs cannot be used when tool_choice demands a call. Leave one out.",
                "structured_outputs",
            )
        return only_calls()

    output = output_expression(writer, request)
    if output and starts_answer:
        output = tool_format.answer_grammar(writer, output)
    if not tools or has_structured_outputs:
        return output
    if output:
        writer.request_field = "response_schema or tools"
        return f"{output} | {only_calls()}"
    if any(tool.strict for tool in tools):
        return tool_format.text_or_calls_grammar(writer, any_call(), several)
    return None


def after_free_reasoning(writer: GrammarWriter, answer: str, expected: Expectation) -> str:
    """Lets the model reason without constraint before `answer`."""
    start, end = expected.reasoning
    reasoning = f"{writer.text_through_marker(end)} {_BLANK_LINE}"
    if expected.is_thinking:
        return f"{reasoning} ({answer})"
    # GLM-4.5 starts a new line before it thinks.
    return f'("\\n"? {writer.marker(start)} {reasoning})? ({answer})'


def _parameters(tool: Tool, enforced: bool) -> JsonSchema:
    schema = _closed(_without_root_reference(tool.parameters or _NO_PARAMETERS)) if enforced else {}
    return {**schema, "type": "object"}


def _without_root_reference(schema: JsonSchema) -> JsonSchema:
    """The schema of a recursive pydantic model is only a reference to one of its own definitions."""
    target = referred(schema, schema["$ref"]) if schema.keys() == {"$ref", "$defs"} else None
    return {**target, "$defs": schema["$defs"]} if isinstance(target, dict) else schema


def _closed(schema: JsonSchema) -> JsonSchema:
    """Forbids unlisted arguments. JSON Schema allows them by default, but a function would not take them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return {**schema, "additionalProperties": False}
    return schema
