"""Finds the build of our operators that suits this processor."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from ...errors import EngineboxError


def library_path(instruction_set: str) -> Path:
    path = Path(__file__).with_name(f"ops_{instruction_set}.abi3.so")
    if not path.is_file():
        raise EngineboxError(f"The CPU operators are not built: {path} is missing. Install enginebox again.")
    return path


def supported_instruction_sets() -> list[str]:
    """Fastest first."""
    ask = ctypes.CDLL(str(library_path("baseline"))).enginebox_instruction_sets
    ask.restype = ctypes.c_char_p
    return ask().decode().split()


def use_threads(instruction_set: str, threads: int) -> None:
    """For our operators in the next session that this thread opens."""
    ctypes.CDLL(str(library_path(instruction_set))).enginebox_use_threads(threads)


def chosen_instruction_set() -> str:
    supported = supported_instruction_sets()
    chosen = os.environ.get("ENGINEBOX_CPU_ISA") or supported[0]
    if chosen not in supported:
        raise EngineboxError(
            f"ENGINEBOX_CPU_ISA is {chosen}, but this processor runs {', '.join(supported)}."
        )
    return chosen
