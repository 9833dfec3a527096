"""`enginebox serve`"""

from __future__ import annotations

import os
from pathlib import Path

from ..runtime.errors import EngineboxError
from ..server.engine_process import EngineProcess
from ..server.listener import bind
from .bundles import named_bundle, runnable_bundle
from .settings import Settings


def run(settings: Settings) -> None:
    assert settings.model is not None
    engine_options = settings.engine_options()
    chat_template = _chat_template(settings.chat_template)
    if settings.tensor_parallel_size != 1:
        raise _one_gpu_only(settings)

    with bind(settings.host, settings.port) as listener:
        bundle = runnable_bundle(settings)
        with EngineProcess(bundle, engine_options) as process:
            # Imported only now, so that FastAPI and the model load at the same time.
            from ..server.serve import ServerOptions, serve

            names = [settings.model]
            if named_bundle(settings) and bundle.manifest.source.name not in names:
                names.append(bundle.manifest.source.name)
            options = ServerOptions(
                settings.served_model_name or names, chat_template, not settings.disable_log_requests
            )
            serve(listener, bundle, process, engine_options, options)


def _chat_template(setting: str | None) -> str | None:
    if setting is None or (not os.path.isfile(setting) and ("{{" in setting or "{%" in setting)):
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise EngineboxError(
            f"Cannot read --chat-template {setting}: {error}. Name a UTF-8 Jinja file."
        ) from None


def _one_gpu_only(settings: Settings) -> EngineboxError:
    from .forecast import describe_model, size_text

    weights = size_text(describe_model(settings).weight_bytes)
    return EngineboxError(
        f"--tensor-parallel-size {settings.tensor_parallel_size} is not supported: a model runs on one GPU, which "
        f"must hold its {weights} of weights and the KV cache. --quantize makes the weights smaller."
    )
