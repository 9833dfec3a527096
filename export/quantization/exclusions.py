"""Tells from a quantization_config which modules were left unquantised.

Only forecasts of size need this, since they have no tensors to look at.
"""

from __future__ import annotations

import contextlib
import fnmatch
import re

from ...runtime.util.tensor_names import plain_name
from .packed_format import Config

_LISTS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# What the classes that save a checkpoint put before a layer's name.
_WRAPPERS = ("model.", "model.language_model.", "language_model.model.")


class Exclusions:
    """An entry is a regular expression after "re:", a glob, or some of the dotted parts of a module's name."""

    def __init__(self, config: Config) -> None:
        entries = [str(entry) for key in _LISTS for entry in config.get(key) or ()]
        # GPTQModel's `dynamic` marks the expressions that it skipped with a minus.
        entries += [f"re:{entry[2:]}" for entry in config.get("dynamic") or () if entry.startswith("-:")]
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                with contextlib.suppress(re.error):  # a forecast is no reason to refuse the checkpoint
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                self._patterns += [re.compile(fnmatch.translate(glob)) for glob in (entry, f"{entry}.*")]
            else:
                self._names.add(plain_name(entry))

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        if not self._names.isdisjoint(runs):
            return True
        return any(pattern.match(wrapper + module) for wrapper in _WRAPPERS for pattern in self._patterns)
