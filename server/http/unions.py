"""Unions in request bodies. pydantic's own would put the name of each member that it tried in a field's path."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, get_args

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema


@dataclass(frozen=True)
class ByType:
    """Annotates a union of models that each have a Literal field `type`. Other types are refused by name."""

    default: str | None = None
    """For an object that has no type."""
    why_not: str = ""
    """Added to the refusal."""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(union) or (union,)
        models = {tag: model for model in members for tag in get_args(model.model_fields["type"].annotation)}

        def validate(body: Any, _: Any) -> Any:
            if not isinstance(body, dict):
                raise ValueError("must be an object")
            tag = body.get("type") or self.default
            if not isinstance(tag, str):
                raise ValueError(f"needs a type, which is one of: {', '.join(models)}")
            if tag not in models:
                raise ValueError(
                    f"the type {tag!a} is not supported{self.why_not}. Leave it out, or use: {', '.join(models)}"
                )
            return models[tag].model_validate({**body, "type": tag})

        return core_schema.no_info_wrap_validator_function(validate, handler(union))


@dataclass(frozen=True)
class OrText:
    """Annotates a list that may also be sent as a string, which then stands for the list's only entry."""

    entry: Callable[[str], dict[str, Any]]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        entries: Any = {**handler(source), "fail_fast": True}
        return core_schema.no_info_before_validator_function(
            lambda value: [self.entry(value)] if isinstance(value, str) else value,
            entries,
            json_schema_input_schema=core_schema.union_schema([core_schema.str_schema(), entries]),
        )
