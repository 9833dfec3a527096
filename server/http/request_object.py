"""The base class of every object in a request's body, and the rule for the fields that it does not declare.

pydantic evaluates these annotations, so they are spelt as Python 3.8 can.
"""

import functools
import re
from typing import Any, ClassVar, Dict, Iterator, List, Optional, Set, Tuple, Type

from pydantic import VERSION, BaseModel, ConfigDict, model_validator

from ...runtime.errors import RequestError
from ..monitoring.ignored import OTHER_FIELD
from .foreign_fields import HARMLESS_FIELDS, REPLACEMENTS, NeutralValues
from .typos import TypoIndex

MAX_PROBLEMS = 3
"""In one error message."""

# Building every validator takes a tenth of the start-up time. An older pydantic cannot safely do it later, on threads.
_BUILDS_LAZILY = tuple(map(int, VERSION.split(".")[:2])) >= (2, 14)
_INDEX = re.compile(r"\[\d+\]")
# Every name that some object knows. None of them is a typo, wherever it is sent.
_known_names: Set[str] = set(HARMLESS_FIELDS)


class RequestObject(BaseModel):
    """Null counts as absent. Undeclared fields are kept, until `remove_unknown_fields` judges them."""

    model_config = ConfigDict(extra="allow", defer_build=_BUILDS_LAZILY)

    neutral_values: ClassVar[NeutralValues] = {}
    """Fields that we lack, each with the values that would change nothing. Any other value is refused."""
    other_names: ClassVar[Dict[str, str]] = {}
    """Names that stand for a declared field, or for a key in one, as in `structured_outputs.json`."""
    without_effect: ClassVar[Tuple[str, ...]] = ()
    """Declared fields that clients have to send, and that do nothing here. They are named, but never refused."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """A class adds to the tables of its bases, and a field that it declares leaves them."""
        declared = _declared_names(cls)
        for table in ("neutral_values", "other_names"):
            entries = (entry for base in reversed(cls.__mro__) for entry in vars(base).get(table, {}).items())
            setattr(cls, table, {name: value for name, value in entries if name not in declared})
        _known_names.update(declared, cls.neutral_values, cls.other_names)

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        neutral = cls.neutral_values
        given = {
            name: value
            for name, value in body.items()
            if value is not None and value not in neutral.get(name, ())
        }
        for name, ours in cls.other_names.items():
            if name in given:
                _rename(given, name, ours)
        return given


def remove_unknown_fields(body: RequestObject, strict: bool) -> Dict[str, str]:
    """Refuses those that matter, or with `strict` all. Returns the paths of the rest, each with a metric label."""
    ignored: Dict[str, str] = {}
    problems: List[Tuple[str, str]] = []
    for prefix, part in _objects_in(body, ""):
        unknown = part.model_extra or {}
        if not (unknown or part.without_effect):
            continue
        general_prefix = _INDEX.sub("", prefix)
        for name in part.model_fields_set.intersection(part.without_effect):
            ignored[general_prefix + name] = name
        for name in unknown:
            problem = _problem(type(part), name, strict)
            if problem is None:
                ignored[general_prefix + name] = name if name in _known_names else OTHER_FIELD
            elif len(problems) < MAX_PROBLEMS:
                problems.append((prefix + name, problem))
        unknown.clear()
    if problems:
        raise RequestError(" ".join(f"{path} {problem}" for path, problem in problems), problems[0][0])
    return ignored


def _objects_in(part: RequestObject, prefix: str) -> Iterator[Tuple[str, RequestObject]]:
    yield prefix, part
    for name, value in vars(part).items():
        if isinstance(value, RequestObject):
            yield from _objects_in(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], RequestObject):
            for index, item in enumerate(value):
                yield from _objects_in(item, f"{prefix}{name}[{index}].")


def _problem(owner: Type[RequestObject], name: str, strict: bool) -> Optional[str]:
    if name in owner.other_names:
        return f"is another name for {owner.other_names[name]}, which is given too. Leave one out."
    if name not in _known_names and (meant := _typo_index(owner).meant_by(name)):
        return f"is not supported. Did you mean {meant}?"
    if strict or (name in owner.neutral_values and name not in HARMLESS_FIELDS):
        way_out = f"Use {REPLACEMENTS[name]}" if name in REPLACEMENTS else "Leave it out"
        return f"is not supported. {way_out}."
    return None


def _rename(given: Dict[str, Any], name: str, ours: str) -> None:
    """If our own name has another value, `name` stays, and is refused."""
    parent, _, key = ours.rpartition(".")
    target = given
    if parent:
        target = given.setdefault(parent, {})
        if not isinstance(target, dict):
            return
    if target.get(key) in (None, given[name]):
        target[key] = given.pop(name)


def _declared_names(owner: Type[RequestObject]) -> List[str]:
    return [field.alias or name for name, field in owner.model_fields.items()]


@functools.lru_cache(maxsize=None)
def _typo_index(owner: Type[RequestObject]) -> TypoIndex:
    return TypoIndex([*owner.other_names, *_declared_names(owner)])
