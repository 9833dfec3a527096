"""From the settings to an engine process for each model that they name."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Collection, Iterator

from ...runtime.bundle.bundle import Bundle
from ...runtime.errors import EngineboxError
from ...runtime.lora.adapters import with_adapters
from ...runtime.options import EngineOptions
from ...runtime.resolve import with_draft_bundle
from ...server.engine.process import EngineProcess
from ...server.options import ServerOptions
from ...server.starting import StartingModel, errors_about
from ..settings.fields import Settings
from .bundle_settings import named_bundle
from .bundles import bundle_to_serve
from .generation import generation_overrides
from .memory_shares import Tenant, with_memory_shares


class ModelSet:
    """Making one checks every model's settings, before anything is downloaded."""

    def __init__(self, settings: Settings) -> None:
        self._gpu_budget = settings.engine_options().gpu_memory_utilization
        entries = settings.models or ({},)
        self._models = [
            _Model(replace(settings, **entry), is_listed=bool(settings.models), own_settings=entry)
            for entry in entries
        ]
        self.names = [name for model in self._models for name in dict.fromkeys(model.options.names)]
        repeated = max(self.names, key=self.names.count)
        if self.names.count(repeated) > 1:
            raise EngineboxError(
                f"Two models are named {repeated}. Give each a served-model-name of its own."
            )
        for model in self._models:
            for name in model.engine_options.adapter_names:
                if name in self.names:
                    raise EngineboxError(
                        f"The adapter {name} has the name of a model, or of another model's adapter. "
                        "Give it its own in --lora-modules."
                    )
                self.names.append(name)

    @contextlib.contextmanager
    def started(self) -> Iterator[list[StartingModel]]:
        """The last model is still loading. They load in turn, since each measures the memory that it takes."""
        bundles = [model.bundle() for model in self._models]
        starting: list[StartingModel] = []
        with contextlib.ExitStack() as processes:
            for model, bundle, engine_options in zip(self._models, bundles, self._engine_options(bundles)):
                for earlier in starting[-1:]:
                    with errors_about(earlier.label):
                        earlier.process.wait_until_ready()
                process = processes.enter_context(EngineProcess(bundle, engine_options))
                starting.append(StartingModel(bundle, process, self._with_alias(model, bundle), model.label))
            yield starting

    def _engine_options(self, bundles: list[Bundle]) -> list[EngineOptions]:
        if len(bundles) == 1:
            return [self._models[0].engine_options]
        tenants = [
            Tenant(model.options.names[0], bundle, model.engine_options, model.has_own_gpu_share)
            for model, bundle in zip(self._models, bundles)
        ]
        return with_memory_shares(tenants, self._gpu_budget)

    def _with_alias(self, model: _Model, bundle: Bundle) -> ServerOptions:
        """A bundle that was given no name also answers to its checkpoint's, if that is free."""
        source = bundle.manifest.source.name
        if model.settings.served_model_name or not named_bundle(model.settings) or source in self.names:
            return model.options
        self.names.append(source)
        return replace(model.options, names=[*model.options.names, source])


class _Model:
    def __init__(self, settings: Settings, is_listed: bool, own_settings: Collection[str]) -> None:
        assert settings.model is not None
        names = settings.served_model_name or [settings.model]
        self.settings = settings
        self.label = names[0] if is_listed else None
        self.has_own_gpu_share = "gpu_memory_utilization" in own_settings
        with errors_about(self.label):
            self.engine_options = settings.engine_options()
            template = _chat_template(settings.chat_template)
            generation = generation_overrides(settings)
        self.options = settings.options(
            ServerOptions,
            names=names,
            chat_template=template,
            override_generation_config=generation,
            fits_context=settings.fits_context,
        )

    def bundle(self) -> Bundle:
        """Also finds the draft model and the adapters: those first, so that a bad one costs no long export."""
        settings = self.settings
        with errors_about(self.label):
            self.engine_options = with_adapters(self.engine_options, settings.download_dir)
            bundle = bundle_to_serve(settings, self.engine_options.adapters)
            self.engine_options = with_draft_bundle(self.engine_options, bundle, settings.download_dir)
            return bundle


def _chat_template(setting: str | None) -> str | None:
    if setting is None or (not os.path.isfile(setting) and ("{{" in setting or "{%" in setting)):
        return setting
    try:
        return Path(os.path.expanduser(setting)).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise EngineboxError(
            f"Cannot read --chat-template {setting}: {error}. Name a UTF-8 Jinja file."
        ) from None
