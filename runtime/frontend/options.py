"""What whoever runs a model has chosen for all of its requests."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Collection, Mapping

from ..options import MAX_IMAGES


@dataclass(frozen=True)
class FrontendOptions:
    seed: int | None = None
    allowed_media_domains: Collection[str] = ()
    max_images: int = MAX_IMAGES
    tool_call_parser: str | None = None
    """One of TOOL_CALL_PARSERS. None finds the format from the chat template."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """A request's own take their place."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """From `sampling_defaults`. They take the place of the bundle's."""
    strict_schemas: bool = False
    """Refuse every schema that can be enforced only in part."""
