"""Puts the application together."""

from __future__ import annotations

from importlib import metadata

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from .anthropic import routes as anthropic_routes
from .errors import OPENAI_ERRORS, json_response
from .http.access import KeyCheck, allow_origins
from .http.backpressure import Backpressure
from .http.body_limits import Refusal
from .http.error_handlers import install_error_handlers
from .http.openapi import Api
from .models import ServedModels
from .monitoring.metrics import CONTENT_TYPE
from .monitoring.request_log import RequestLog
from .openai import routes as openai_routes
from .openai.schemas import REPLACEMENTS
from .options import ServerOptions
from .page.response import page_response
from .responses import routes as responses_routes
from .responses.store import ResponseStore
from .retrieval import routes as retrieval_routes


def create_app(models: ServedModels, options: ServerOptions) -> tuple[ASGIApp, Backpressure]:
    # No /docs page: it would load its scripts from the internet.
    api = Api(title="enginebox", version=metadata.version("enginebox"), docs_url=None, redoc_url=None)
    install_error_handlers(api, REPLACEMENTS)
    openai_routes.add_routes(api, models)
    store = ResponseStore(options.response_store_mb << 20, options.response_store_seconds)
    responses_routes.add_routes(api, models, store)
    anthropic_routes.add_routes(api, models)
    retrieval_routes.add_routes(api, models)
    backpressure = Backpressure(api, models.engines, models.metrics)
    api.exception_handler(Refusal)(backpressure.refuse)  # for a request that grows in its route
    _add_operator_routes(api, models, backpressure)

    # Middleware, innermost first. CORS wraps the key check, because a browser's preflight has no key.
    app: ASGIApp = backpressure
    if options.api_key:
        app = KeyCheck(app, options.api_key)
    if options.allowed_origins:
        app = allow_origins(app, tuple(options.allowed_origins))
    return RequestLog(app, not options.disable_log_requests), backpressure


def _add_operator_routes(api: FastAPI, models: ServedModels, backpressure: Backpressure) -> None:
    async def liveness(_: Request) -> Response:
        if models.engines.failure:
            return OPENAI_ERRORS.response(503, "The engine has failed.", code="engine_failed")
        if seconds := models.engines.stalled_seconds:
            message = f"The engine has not finished a step for {seconds:.0f} seconds."
            return OPENAI_ERRORS.response(503, message, code="engine_stalled")
        return json_response({"status": "ok"})

    async def readiness(request: Request) -> Response:
        if backpressure.draining:
            return OPENAI_ERRORS.response(503, "The server is shutting down.", code="shutting_down")
        return await liveness(request)

    async def read_metrics(_: Request) -> Response:
        return Response(models.metrics.render(), media_type=CONTENT_TYPE)

    async def page(_: Request) -> Response:
        return page_response()

    routes = {"/health": liveness, "/health/ready": readiness, "/metrics": read_metrics, "/": page}
    for path, endpoint in routes.items():
        api.add_route(path, endpoint, ["GET"], include_in_schema=False)
