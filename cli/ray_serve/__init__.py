"""Replicas on Ray Serve. `build` is public and documented in docs/deployment.md.

A gateway takes the HTTP requests and hands each to a replica, which relays it to a server of its own.
"""

from __future__ import annotations

import importlib.util
from importlib import metadata
from typing import Any, Mapping

from ...runtime.errors import EngineboxError

__all__ = ["build"]


def build(arguments: Mapping[str, Any]) -> Any:
    """The application builder: `serve run enginebox.cli.ray_serve:build config=FILE num_replicas=2`."""
    if importlib.util.find_spec("ray") is None:
        needed = next(line for line in metadata.requires("enginebox") or () if line.startswith("ray["))
        raise EngineboxError(f"Ray is not installed. Run `pip install '{needed.partition(';')[0].strip()}'`.")
    from .application import application
    from .options import read_options

    return application(read_options(arguments))
