"""Progress of long work, on standard error."""

from __future__ import annotations

import sys
from typing import Any

from .logs import logs_are_json


def progress_bar(description: str, total: int | None, unit: str) -> Any:
    """A bar that stays hidden for quick work, and writes to a log file only now and then. JSON logs get none."""
    from tqdm import tqdm  # most starts show no bar, so they need not pay for the import

    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        disable=logs_are_json(),
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=0.5 if on_terminal else 2,
        mininterval=0.1 if on_terminal else 5,
        bar_format="{desc}: {elapsed}" if total is None else None,
    )
