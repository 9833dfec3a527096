"""Lets a protocol report the frontend's errors under its own names for the request's fields."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator, Mapping

from ..errors import RequestError

# A whole name at the top level of a request: `tools` in `tools[0].name`, but not `name`.
_FIELD = re.compile(r"(?<![\w.-])\w+")


@contextlib.contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrites the `param` and the message of a RequestError. `names` maps our names to the protocol's."""
    try:
        yield
    except RequestError as error:
        blamed = _FIELD.findall(error.param or "")
        # A name such as `tools` or `stop` is also a plain word, unless it is the field at fault.
        in_message = {ours: theirs for ours, theirs in names.items() if "_" in ours or ours in blamed}
        param = error.param and _rename(error.param, names)
        raise RequestError(_rename(str(error), in_message), param, error.code) from None


def _rename(text: str, names: Mapping[str, str]) -> str:
    return _FIELD.sub(lambda match: names.get(match[0], match[0]), text)
