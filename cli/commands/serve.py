"""`enginebox serve`"""

from __future__ import annotations

import gc
import os

from ...server.http.listener import bind, tls_context
from ..models.starting import ModelSet
from ..settings.fields import Settings


def run(settings: Settings) -> None:
    models = ModelSet(settings)
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)

    with bind(settings.host, settings.port) as listener, models.started() as starting:
        # Imported only now, so that FastAPI and the model load at the same time.
        gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
        # pydantic would search every installed package for plugins, which would then see users' requests.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
        from ...server.serve import serve

        gc.freeze()
        gc.enable()
        serve(listener, tls, starting)
