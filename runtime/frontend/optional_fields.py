"""Fills in what a request may leave out, for chat templates that take it for granted."""

from __future__ import annotations

from typing import Any, Callable, Dict, Iterator, Mapping

Variables = Dict[str, Any]
Filler = Callable[[Variables], Variables]


def with_empty_fields(variables: Variables) -> Iterator[Variables]:
    """Versions of a template's variables to try, each field alone first, since one that is added may be printed."""
    useful = [fill for fill in _FILLERS if fill(variables) != variables]
    for fill in useful:
        yield fill(variables)
    for count, fill in enumerate(useful, 1):
        variables = fill(variables)
        if count > 1:
            yield variables


def _in_messages(key: str, empty: Any, role: str | None = None) -> Filler:
    def filled(message: Mapping[str, Any]) -> Mapping[str, Any]:
        return _with_default(message, key, empty) if role in (None, message["role"]) else message

    return lambda variables: {**variables, "messages": [filled(each) for each in variables["messages"]]}


def _in_functions(change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Filler:
    def fill(variables: Variables) -> Variables:
        tools = [{**tool, "function": change(tool.get("function", {}))} for tool in variables["tools"] or ()]
        return {**variables, "tools": tools or variables["tools"]}

    return fill


def _in_parameters(change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Filler:
    return _in_functions(lambda function: {**function, "parameters": change(function.get("parameters", {}))})


def _in_properties(key: str) -> Filler:
    def filled(schema: Mapping[str, Any]) -> Mapping[str, Any]:
        properties = schema.get("properties")
        if not isinstance(properties, Mapping):
            return schema
        changed = {
            name: _with_default(filled(each), key, "") if isinstance(each, Mapping) else each
            for name, each in properties.items()
        }
        return {**schema, "properties": changed}

    return _in_parameters(filled)


def _with_default(fields: Mapping[str, Any], key: str, empty: Any) -> Mapping[str, Any]:
    return fields if key in fields else {**fields, key: empty}


# Last come those that can themselves trip a template which only asks whether the key is there.
_FILLERS: tuple[Filler, ...] = (
    _in_messages("content", ""),
    _in_functions(lambda function: _with_default(function, "description", "")),
    _in_functions(lambda function: _with_default(function, "parameters", {})),
    _in_parameters(lambda schema: _with_default(schema, "properties", {})),
    _in_properties("description"),
    _in_parameters(lambda schema: _with_default(schema, "required", [])),
    _in_properties("type"),
    _in_messages("name", "", "tool"),
    _in_messages("tool_call_id", "", "tool"),
    lambda variables: {**variables, "tools": variables["tools"] or []},
    _in_messages("reasoning_content", "", "assistant"),
    _in_messages("name", ""),
    _in_messages("tool_calls", [], "assistant"),
)
