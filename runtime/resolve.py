"""From what the user named to a bundle that can run on this machine.

Exporting and rebuilding happen in a child process. The serving process so never imports the exporter's libraries,
and gets all of the exporter's memory back.
"""

from __future__ import annotations

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

import msgspec

from .bundle.bundle import Bundle, is_bundle
from .errors import EngineboxError
from .lora.room import check_room
from .options import Adapter, EngineOptions, check_tensor_parallel_size

logger = logging.getLogger(__name__)


def resolve_bundle(
    model: str | os.PathLike[str],
    tensor_parallel_size: int | None = None,
    options: EngineOptions | None = None,
) -> Bundle:
    """`model` is a bundle, a checkpoint folder or a hub name. The last two get `enginebox serve`'s defaults."""
    if tensor_parallel_size is not None:
        check_tensor_parallel_size(tensor_parallel_size)
    options = options or EngineOptions()
    folder = Path(os.path.expanduser(model))
    if os.fspath(model) and is_bundle(folder):
        unhashed = Bundle.read(folder)
        unhashed.check_tensor_parallel_size(tensor_parallel_size)
        check_room(unhashed, options, options.adapters)
        return with_matching_engine(Bundle.open(folder))

    settings = {name: getattr(options, name) for name in ("enable_lora", "max_loras", "max_lora_rank")}
    settings.update(model=_name_of(model), tensor_parallel_size=tensor_parallel_size)
    return bundle_from_child(settings, options.adapters)


def with_draft_bundle(
    options: EngineOptions, bundle: Bundle, download_dir: str | None = None
) -> EngineOptions:
    """Replaces `speculative_model` by the path of a bundle that can draft for `bundle`."""
    if not (options.speculative_model and options.has_draft_model):
        return options

    from .engine.drafts.loading import about_draft_model, check_can_draft

    folder = Path(os.path.expanduser(options.speculative_model))
    target = bundle.manifest.target
    with about_draft_model():
        if is_bundle(folder):
            draft = Bundle.open(folder)
        else:
            settings = {"target": target, "download_dir": download_dir, "language_model_only": True}
            draft = bundle_from_child({"model": _name_of(options.speculative_model), **settings})
        check_can_draft(draft, bundle)
        return replace(options, speculative_model=str(with_matching_engine(draft, target).path))


def bundle_from_child(settings: dict[str, Any], adapters: Sequence[Adapter] = ()) -> Bundle:
    """What `enginebox serve` would load with these settings, downloaded and exported as needed."""
    from .util.child_call import call_in_child

    function = "enginebox.cli.models.bundles:runnable_bundle_path"
    arguments = json.dumps(settings), msgspec.json.encode(adapters).decode()
    return Bundle.open(call_in_child("The export", function, *arguments))


def _name_of(model: str | os.PathLike[str]) -> str:
    """A path object is never a hub name."""
    return model if isinstance(model, str) else str(Path(os.path.expanduser(model)).absolute())


def with_matching_engine(bundle: Bundle, target: str | None = None) -> Bundle:
    """The bundle itself, or a copy in the cache whose engine was rebuilt for this machine and for `target`."""
    if bundle.manifest.target == "cpu":
        return bundle

    from .backends.tensorrt.compatibility import Platform, engine_info, rebuild_hint

    wanted = target or bundle.manifest.target
    platform = Platform.for_bundle(bundle, wanted)
    mismatch = platform.mismatch(engine_info(bundle))
    if mismatch is None:
        return bundle

    from .bundle.bundle_cache import cached_bundle
    from .util.child_call import call_in_child

    def rebuild(destination: Path) -> None:
        logger.warning("%s Rebuilding it from the bundle's graph.", mismatch)
        arguments = str(bundle.path), str(destination), wanted, platform.gpu.arch
        try:
            call_in_child("The rebuild", "enginebox.export.rebuild_worker:rebuild_for_cache", *arguments)
        except EngineboxError as error:
            raise EngineboxError(
                f"{mismatch} It cannot be rebuilt now: {error} {rebuild_hint(bundle)}"
            ) from None

    # The mismatch spells out all that an engine depends on here, so it tells one machine's rebuild from another's.
    return cached_bundle(bundle.manifest.source.name, (bundle.manifest, wanted, mismatch), rebuild)
