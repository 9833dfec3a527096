"""Builds grammars for structured output, in llguidance's dialect of Lark."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Mapping

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from .enforceable import Enforceable
from .gbnf import syntax
from .gbnf.lark import to_lark
from .matcher import import_llguidance

MAX_GRAMMAR_CHARS = 256 * 1024
MAX_OPTIONAL_PROPERTIES = 2000
"""In one object. Any of them may come next, so the cost of a mask grows faster than their number."""
REPLY_SCHEMA = "schema"
"""What the path of a keyword in the reply's own schema starts with, whichever field holds that."""

# At most one space between tokens: given the choice, a model may write whitespace until max_tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance picks the tokens for fixed text itself, and fails on text that spells a control token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


def literal(text: str) -> str:
    return json.dumps(text)


@dataclass
class Grammar:
    """Builds one grammar. Each method adds a part and returns a Lark expression that refers to it."""

    request_field: str
    """The request field that an error names if the grammar is invalid."""
    tokenizer: Tokenizer
    strict_places: Collection[str] = ()
    """The schemas that are refused unless all of them can be enforced."""
    unenforced: list[str] = field(default_factory=list)
    """The path of each keyword that was left out of another schema."""
    _rules: list[str] = field(default_factory=list)
    _parts: list[dict[str, Any]] = field(default_factory=list)
    _schemas: list[Mapping[str, Any]] = field(default_factory=list)
    _translation_growth: int = 0
    """What translating GBNF added, which does not count against the limit."""
    _schema_chars: int = 0

    def enforceable(self, schema: Mapping[str, Any], place: str) -> Mapping[str, Any]:
        """A caller's schema in the form that `json` takes. `place` names it."""
        text = self._as_json(schema)
        self._schema_chars += len(text)
        self._check_size(self._schema_chars)
        try:
            rewritten = Enforceable(json.loads(text), self.request_field)
        except RecursionError:
            raise self._refusal("is nested too deeply") from None
        for path in rewritten.left_out:
            self.leave_unenforced(place, path)
        return rewritten.schema

    def leave_unenforced(self, place: str, path: str) -> None:
        if place in self.strict_places:
            raise self._refusal(
                f"is strict, but {place}.{path} cannot be enforced. Leave that keyword out, or turn strictness off"
            )
        self.unenforced.append(f"{place}.{path}")

    def json(self, schema: Mapping[str, Any]) -> str:
        self._schemas.append(schema)
        return self._part(json_schema={**schema, "x-guidance": _JSON_OPTIONS})

    def rule(self, expression: str) -> str:
        return self.recursive_rule(lambda _: expression)

    def recursive_rule(self, expression: Callable[[str], str]) -> str:
        """`expression` is given the rule's own name. It must add no rules itself."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {expression(name)}")
        return name

    def lexeme(self, expression: str) -> str:
        """A regular expression, which is matched as a whole and may use `&` and `~`."""
        name = f"LEXEME_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def text_up_to(self, marker: str) -> str:
        """Any text that ends with the first `marker`."""
        name = f"up_to_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: /(?s:.*)/ {literal(marker)}")
        return name

    def structured(self, demand: Mapping[str, Any]) -> str:
        """`demand` is the value of `structured_outputs`."""
        given = {kind: value for kind, value in demand.items() if value is not None and value is not False}
        if len(given) != 1 or not given.keys() <= set(_KINDS):
            raise RequestError(
                f"structured_outputs takes exactly one of {', '.join(_KINDS)}, not {sorted(given)}.",
                "structured_outputs",
            )
        ((kind, value),) = given.items()
        self.request_field = f"structured_outputs.{kind}"
        if kind == "json_object":
            return self.json({"type": "object"})
        if kind == "json":
            return self.json(self.enforceable(self._schema(value), REPLY_SCHEMA))
        if kind == "choice":
            if not (
                value and isinstance(value, (list, tuple)) and all(isinstance(one, str) for one in value)
            ):
                raise self._refusal("must be a list of one or more strings")
            return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}")
        if not isinstance(value, str):
            raise self._refusal("must be a string")
        return self._part(lark_grammar=self._as_lark(kind, value))

    def finish(self, start: str) -> str:
        """The whole grammar as JSON for llguidance, with the expression `start` as its root."""
        main = {"name": "main", "lark_grammar": "\n".join([_NO_FORCING, f"start: {start}", *self._rules])}
        text = self._as_json({"grammars": [main, *self._parts]})
        self._check_size(len(text) - self._translation_growth)
        self._check_width()
        return text

    def _as_json(self, value: Mapping[str, Any]) -> str:
        try:
            return json.dumps(dict(value), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise self._refusal(f"is not JSON ({error})") from None

    def _part(self, **definition: Any) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"

    def _schema(self, schema: Any) -> Mapping[str, Any]:
        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
        except (ValueError, RecursionError) as error:
            raise self._refusal(f"is not JSON ({error})") from None
        if not isinstance(parsed, Mapping):
            raise self._refusal("must be a JSON Schema object")
        return parsed

    def _as_lark(self, kind: str, text: str) -> str:
        self._check_size(len(text))
        if kind == "regex":
            llguidance = import_llguidance(self.request_field)
            try:
                # ASCII classes, as in JSON Schema's patterns: nobody who writes \d wants Tamil digits.
                return f"start: /{llguidance.regex_to_lark(text, 'dw')}/"
            except ValueError as error:
                raise self._refusal(f"cannot be read ({error})") from None
        text = text.lstrip("\N{BYTE ORDER MARK}")
        return self._from_gbnf(text) if syntax.is_gbnf(text) else text

    def _from_gbnf(self, text: str) -> str:
        try:
            rules = syntax.parse(text, self.tokenizer.single_token_id)
            lark = to_lark(rules, self.tokenizer.bundle.manifest.generation.eos_token_ids)
        except syntax.GbnfError as error:
            raise self._refusal(f"cannot be read as GBNF ({error})") from None
        self._translation_growth += len(literal(lark)) - len(text)
        return lark

    def _check_size(self, characters: int) -> None:
        if characters > MAX_GRAMMAR_CHARS:
            raise self._refusal(f"comes to {characters} characters, and the limit is {MAX_GRAMMAR_CHARS}")

    def _check_width(self) -> None:
        unvisited: list[Any] = list(self._schemas)
        while unvisited:
            value = unvisited.pop()
            if isinstance(value, (list, tuple)):
                unvisited += value
            elif isinstance(value, Mapping):
                unvisited += value.values()
                if (count := _optional_property_count(value)) > MAX_OPTIONAL_PROPERTIES:
                    raise self._refusal(
                        f"has an object with {count} optional properties, and the limit is "
                        f"{MAX_OPTIONAL_PROPERTIES}. Make some required, or group them in nested objects"
                    )

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self.request_field} {reason}.", self.request_field)


def _optional_property_count(schema: Mapping[str, Any]) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, Mapping):
        return 0
    return len(properties.keys() - set(map(str, required if isinstance(required, list) else ())))
