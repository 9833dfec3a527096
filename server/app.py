"""Puts the application together."""

from __future__ import annotations

from importlib import metadata

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from .engine.client import EngineClient
from .errors import error_response, install_error_handlers, json_response
from .generation import GenerationResponse
from .http.access import KeyCheck, allow_origins
from .http.backpressure import Intake, refusal_of_pictures
from .model import ServedModel
from .monitoring.metrics import Metrics
from .monitoring.request_log import RequestLog
from .openai.replies import ReplyFormat
from .openai.routes import add_model_routes
from .options import ServerOptions
from .page.response import page_response


def create_app(
    model: ServedModel, engine: EngineClient, metrics: Metrics, options: ServerOptions
) -> tuple[ASGIApp, Intake]:
    def respond(reply: ReplyFormat) -> Response:
        picture_bytes = sum(transcript.job.picture_bytes for transcript in reply.transcripts)
        return refusal_of_pictures(picture_bytes, engine, metrics) or GenerationResponse(
            engine, metrics, reply
        )

    # No /docs page: it would load its scripts from the internet.
    api = FastAPI(title="enginebox", version=metadata.version("enginebox"), docs_url=None, redoc_url=None)
    install_error_handlers(api)
    add_model_routes(api, model, respond)
    intake = Intake(api, engine, metrics, options.max_queued_requests)
    _add_operator_routes(api, engine, metrics, intake, options.step_timeout)

    # From the inside out. CORS is outside the key, because a browser's preflight carries none.
    app: ASGIApp = intake
    if options.api_key:
        app = KeyCheck(app, options.api_key)
    if options.allowed_origins:
        app = allow_origins(app, options.allowed_origins)
    return RequestLog(app, options.log_requests), intake


def _add_operator_routes(
    api: FastAPI, engine: EngineClient, metrics: Metrics, intake: Intake, step_timeout: float
) -> None:
    async def liveness(_: Request) -> Response:
        if engine.failure:
            return error_response(503, "The engine has failed.", code="engine_failed")
        if engine.silent_seconds > step_timeout:
            message = f"The engine has not finished a step for {engine.silent_seconds:.0f} seconds."
            return error_response(503, message, code="engine_stalled")
        return json_response({"status": "ok"})

    async def readiness(request: Request) -> Response:
        if intake.draining:
            return error_response(503, "The server is shutting down.", code="shutting_down")
        return await liveness(request)

    async def read_metrics(_: Request) -> Response:
        from . import exposition  # the first token need not wait for prometheus_client to load

        return Response(exposition.render(metrics, engine), media_type=exposition.CONTENT_TYPE)

    async def page(_: Request) -> Response:
        return page_response()

    routes = {"/health": liveness, "/health/ready": readiness, "/metrics": read_metrics, "/": page}
    for path, endpoint in routes.items():
        api.add_route(path, endpoint, ["GET"], include_in_schema=False)
