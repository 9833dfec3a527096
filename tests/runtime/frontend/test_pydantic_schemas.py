"""Schemas as pydantic and other clients write them, as a reply's schema and as a tool's in every format."""

import datetime
import decimal
import functools
import json
import pathlib
from typing import Annotated, Literal

import pydantic
import pytest

from enginebox.runtime import RequestError
from enginebox.runtime.frontend.tool_formats.detection import FORMATS

from support.scripted_chat import ScriptedChat, with_markers_as_tokens
from support.tool_templates import TEMPLATES_BY_FORMAT

BY_NAME = {each.name: each for each in FORMATS}


class Ferry(pydantic.BaseModel):
    kind: Literal["ferry"] = "ferry"


class Tug(pydantic.BaseModel):
    kind: Literal["tug"] = "tug"
    tows: "Annotated[Ferry | Tug, pydantic.Field(discriminator='kind')] | None" = None


class Voyage(pydantic.BaseModel):
    id: pydantic.UUID4
    boat: Ferry | Tug = pydantic.Field(discriminator="kind")
    crew: set[Literal["mate", "cook"]] = pydantic.Field(max_length=2)
    day: datetime.date
    berths: dict[Literal["fore", "aft"], pydantic.conint(ge=0, le=9)]
    chart: pathlib.Path
    fare: decimal.Decimal = 0
    serial: int = pydantic.Field(0, ge=-(2**63), le=2**63 - 1)
    back: "Voyage | None" = pydantic.Field(None, description="The return.", deprecated=True)


VOYAGE = Voyage.model_json_schema()


def tool(parameters, strict=False):
    return {"type": "function", "function": {"name": "plan", "parameters": parameters, "strict": strict}}


@pytest.fixture(scope="module")
def chat(tiny_bundle, tmp_path_factory):
    bundle = with_markers_as_tokens(tiny_bundle, tmp_path_factory.mktemp("v"), True)
    return functools.cache(lambda name="Hermes": ScriptedChat(bundle, TEMPLATES_BY_FORMAT[name]))


@pytest.mark.parametrize("name", TEMPLATES_BY_FORMAT)
def test_pydantic_reads_whatever_call_the_grammar_allows(chat, name):
    class Asked(Voyage):
        fare: decimal.Decimal = pydantic.Field(0, json_schema_extra={"anyOf": [{"const": "1.5"}]})
        serial: Literal[0] = 0
        back: "Asked | None" = None

    request = {"tools": [tool(Asked.model_json_schema())], "choice": "required"}
    assert chat(name).ask(**request).unenforced == ["tools.plan.$defs.Asked.properties.crew.uniqueItems"]
    for reply in chat(name).random_replies(2, **request):
        assert reply.calls
        for _, arguments in reply.calls:
            Asked.model_validate(arguments)


def test_only_what_cannot_be_enforced_is_named(chat):
    named = [path.partition("properties.")[2] for path in chat().ask(schema=VOYAGE).unenforced]
    assert named[0] == "crew.uniqueItems" and {path.partition(".")[0] for path in named[1:]} == {"serial"}
    with pytest.raises(RequestError, match="uniqueItems cannot be enforced"):
        chat().ask(tools=[tool(VOYAGE, strict=True)])
    assert not chat().ask(tools=[tool(VOYAGE)]).unenforced  # nothing is promised of a free call


@pytest.mark.parametrize(
    ("schema", "good", "bad", "left_out"),
    [
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-.", []),
        ({"type": "string", "pattern": "^(?!a)", "maxLength": 1}, "a", "bb", ["pattern"]),
        ({"type": "string", "format": "base64"}, "aGk=", "a", []),
        ({"type": "string", "format": "colour"}, "red", 1, ["format"]),
        ({"type": "number", "minimum": 0, "maximum": 1e308}, 1, -1, ["maximum"]),
        ({"oneOf": [{"type": "integer"}, {"type": "null"}]}, None, "a", []),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "a", ["oneOf"]),
        ({"type": "array", "uniqueItems": False, "items": None, "maxItems": None}, [1, 1], 1, []),
        ({"const": None}, None, 1, []),
        ({"enum": [None, {"not": None}]}, {"not": None}, {}, []),
        ({"properties": {"not": {"type": "null"}, "const": None}}, {"not": None}, {"not": 1}, []),
    ],
)
def test_the_rest_of_a_schema_is_enforced(chat, schema, good, bad, left_out):
    assert chat().ask(schema=schema).unenforced == [f"schema.{keyword}" for keyword in left_out]
    assert chat().says(json.dumps(good), schema=schema)
    assert chat().says(json.dumps(bad), schema=schema) is None


def test_a_malformed_keyword_is_still_refused(chat):
    with pytest.raises(RequestError, match="cannot be enforced"):
        chat().ask(schema={"type": "string", "pattern": "("})


def test_a_null_keyword_does_not_reach_the_prompt_but_a_null_value_does(chat):
    plain = {"properties": {"a": {"default": None}}}
    padded = {"type": None, "properties": {"a": {"description": None, "default": None}, "b": None}}
    prompt = chat().prompt(tools=[tool(padded)])
    assert prompt == chat().prompt(tools=[tool(plain)]) and '"default": null' in prompt


def test_only_the_allowed_tools_are_shown_and_called(chat):
    other = {"type": "function", "function": {"name": "anchor"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    request = {"tools": [tool(None), other], "choice": choice}
    assert "plan" not in chat().prompt(**request)
    assert chat().says(BY_NAME["Hermes"].write_call("anchor", {}), **request).calls == [("anchor", {})]
    with pytest.raises(RequestError, match="anchor, which is not among"):
        chat().ask(tools=[tool(None)], choice=choice)
