"""`enginebox serve`"""

from __future__ import annotations

import gc
import os
import sys

from ...server.http.listener import bind, tls_context
from ..models.starting import ModelSet
from ..settings.fields import Settings


def run(settings: Settings) -> None:
    models = ModelSet(settings)
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)

    with bind(settings.host, settings.port) as listener, models.started() as starting:
        # Imported only now, so that FastAPI and the model load at the same time.
        gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
        _import_fastapi_leanly()
        from ...server.serve import serve

        gc.freeze()
        gc.enable()
        serve(listener, tls, starting)


def _import_fastapi_leanly() -> None:
    # pydantic would search every installed package for plugins, which would then see users' requests.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    import fastapi

    # It would load all of pydantic 1 just to refuse such models. Since this version, it can do without.
    if tuple(map(int, fastapi.__version__.split(".")[:2])) >= (0, 169):
        sys.modules.setdefault("pydantic.v1", None)  # type: ignore[arg-type]
