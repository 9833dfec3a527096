"""From what the user named to a bundle that can run on this machine.

Exporting and rebuilding happen in a child process. The serving process so never imports the exporter's libraries,
and gets all of the exporter's memory back.
"""

from __future__ import annotations

import logging
import os
from pathlib import Path

import msgspec

from .bundle.bundle import Bundle, is_bundle
from .errors import EngineboxError
from .lora.room import check_room
from .options import EngineOptions, check_tensor_parallel_size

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

    from .util.child_call import call_in_child

    name = model if isinstance(model, str) else str(folder.absolute())  # a path object is never a hub name
    function = "enginebox.cli.models.bundles:default_bundle_path"
    arguments = name, str(tensor_parallel_size or ""), msgspec.json.encode(options).decode()
    return Bundle.open(call_in_child("The export", function, *arguments))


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
