"""Prompts for a server whose tokenizer is unknown."""

from __future__ import annotations

import itertools
import random
from pathlib import Path
from typing import Iterator

from ...runtime.errors import EngineboxError

# So common that each is one token in nearly every vocabulary.
_WORDS = """
time year people way day man thing world life hand part child eye place work week case point number group
water room mother area money story fact month right study book job word side kind head house friend power hour
game line end member law car city name team idea body back face level office door health art war history party
make know take see come think look want give use find tell ask feel try leave call keep begin show hear play run
good new first last long great little own other old big high small large next early young few public same able
"""


def random_prompts(generator: random.Random, length: int, prefix_length: int) -> Iterator[str]:
    """Endless prompts of `length` words each, which all start with the same `prefix_length` words."""
    words = _WORDS.split()
    prefix = generator.choices(words, k=prefix_length)
    while True:
        yield " ".join(prefix + generator.choices(words, k=length - prefix_length))


def file_prompts(path: Path) -> Iterator[str]:
    """Each line of the file is a prompt. When they run out, they start again from the first."""
    try:
        lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise EngineboxError(f"Cannot read --prompts {path}: {error}. Name a UTF-8 text file.") from None
    if not lines:
        raise EngineboxError(f"--prompts {path} is empty. Write one prompt on each line.")
    return itertools.cycle(lines)
