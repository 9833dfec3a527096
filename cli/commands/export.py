"""`enginebox export`: turns a checkpoint into a bundle, or rebuilds the engine of a TensorRT bundle."""

from __future__ import annotations

import dataclasses
import logging
import os
import shlex
from pathlib import Path

from ...export import export
from ...export.options import require_export_libraries
from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ..models.bundle_settings import named_bundle, refuse_export_settings
from ..models.fit import warn_of_misfit
from ..models.targets import export_options
from ..settings.fields import Settings

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    assert settings.model is not None
    if not settings.output:
        raise EngineboxError("Name a new folder for the bundle with -o.")
    require_export_libraries()
    folder = named_bundle(settings)
    if folder:
        _rebuild(Bundle.open(folder), Path(os.path.expanduser(settings.output)).absolute(), settings)
    else:
        options = export_options(settings)
        warn_of_misfit(settings, options)
        export(
            settings.model,
            settings.output,
            revision=settings.revision,
            tokenizer=settings.tokenizer,
            download_dir=settings.download_dir,
            verify=settings.verify,
            **dataclasses.asdict(options),
        )
    logger.info("Done. Serve it with: enginebox serve %s", shlex.quote(os.path.expanduser(settings.output)))


def _rebuild(bundle: Bundle, destination: Path, settings: Settings) -> None:
    from ...export.rebuild import rebuild_engine

    if bundle.manifest.target == "cpu":
        raise EngineboxError(
            f"{bundle.path} is a CPU bundle already. Serve it, or export from its checkpoint."
        )
    refuse_export_settings(settings, bundle)
    rebuild_engine(
        bundle, destination, settings.target or bundle.manifest.target, settings.gpu_arch, keep_graph=True
    )
