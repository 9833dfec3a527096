"""Puts the application together."""

from __future__ import annotations

from importlib import metadata

from starlette.types import ASGIApp

from . import operator_routes
from .anthropic import routes as anthropic_routes
from .http.access import KeyCheck, allow_origins
from .http.backpressure import Backpressure
from .http.body_limits import Refusal
from .http.error_handlers import install_error_handlers
from .http.openapi import Api
from .http.root_path import RootPath
from .models import ServedModels
from .monitoring.request_log import RequestLog
from .openai import routes as openai_routes
from .options import ServerOptions
from .responses import routes as responses_routes
from .responses.store import ResponseStore
from .retrieval import routes as retrieval_routes


def create_app(models: ServedModels, options: ServerOptions) -> tuple[ASGIApp, Backpressure]:
    # No /docs page: it would load its scripts from the internet.
    version = metadata.version("enginebox")
    api = Api(options.strict_fields, title="enginebox", version=version, docs_url=None, redoc_url=None)
    if options.prefix:
        api.servers = [{"url": options.prefix}]
    install_error_handlers(api)
    openai_routes.add_routes(api, models)
    store = ResponseStore(options.response_store_mb << 20, options.response_store_seconds)
    responses_routes.add_routes(api, models, store)
    anthropic_routes.add_routes(api, models)
    retrieval_routes.add_routes(api, models)
    backpressure = Backpressure(api, models.engines)
    api.exception_handler(Refusal)(backpressure.refuse)  # for a request that grows in its route
    operator_routes.add_routes(api, models, backpressure)

    # Middleware, innermost first. CORS wraps the key check, because a browser's preflight has no key.
    app: ASGIApp = backpressure
    if options.api_key:
        app = KeyCheck(app, options.api_key)
    if options.allowed_origins:
        app = allow_origins(app, tuple(options.allowed_origins))
    app = RequestLog(app, models.metrics, not options.disable_log_requests)
    if options.prefix:
        app = RootPath(app, options.prefix)
    return app, backpressure
