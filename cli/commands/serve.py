"""`enginebox serve`"""

from __future__ import annotations

import dataclasses
import gc
import os
from pathlib import Path

from ...runtime.errors import EngineboxError
from ...server.engine.process import EngineProcess
from ...server.http.listener import bind, tls_context
from ...server.options import ServerOptions
from ..models.bundle_settings import named_bundle
from ..models.bundles import runnable_bundle
from ..settings.fields import Settings


def run(settings: Settings) -> None:
    assert settings.model is not None
    engine_options = settings.engine_options()
    options = _server_options(settings)
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)

    with bind(settings.host, settings.port) as listener:
        bundle = runnable_bundle(settings)
        with EngineProcess(bundle, engine_options) as process:
            # Imported only now, so that FastAPI and the model load at the same time.
            gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
            from ...server.serve import serve

            gc.freeze()
            gc.enable()
            source = bundle.manifest.source.name
            if not settings.served_model_name and named_bundle(settings) and source != settings.model:
                options = dataclasses.replace(options, names=[settings.model, source])
            try:
                serve(listener, tls, bundle, process, engine_options, options)
            finally:
                gc.unfreeze()  # or Triton, if an export loaded it, reports its objects as leaks at exit


def _server_options(settings: Settings) -> ServerOptions:
    assert settings.model is not None
    return settings.options(
        ServerOptions,
        names=settings.served_model_name or [settings.model],
        chat_template=_chat_template(settings.chat_template),
    )


def _chat_template(setting: str | None) -> str | None:
    if setting is None or (not os.path.isfile(setting) and ("{{" in setting or "{%" in setting)):
        return setting
    try:
        return Path(os.path.expanduser(setting)).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise EngineboxError(
            f"Cannot read --chat-template {setting}: {error}. Name a UTF-8 Jinja file."
        ) from None
