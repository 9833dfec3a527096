"""Puts the application together."""

import logging
from importlib import metadata

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from .engine_client import EngineClient
from .errors import error_response, install_error_handlers, json_response
from .generation import GenerationResponse
from .metrics import Metrics
from .model import ServedModel
from .replies import ReplyFormat
from .routes import add_model_routes

logger = logging.getLogger(__name__)


def create_app(model: ServedModel, engine: EngineClient, log_requests: bool) -> FastAPI:
    # No /docs page: it would load its scripts from the internet.
    app = FastAPI(title="enginebox", version=metadata.version("enginebox"), docs_url=None, redoc_url=None)
    install_error_handlers(app)
    metrics = Metrics(engine)

    def record(reply: ReplyFormat) -> None:
        outcome = "finished" if all(transcript.done for transcript in reply.transcripts) else "aborted"
        if any(transcript.error for transcript in reply.transcripts):
            outcome = "failed"
        usage = reply.usage()
        metrics.record(outcome, usage)
        if log_requests:
            counts = usage["prompt_tokens"], usage["completion_tokens"]
            logger.info("%s %s: %d prompt tokens, %d generated", reply.id, outcome, *counts)

    add_model_routes(app, model, lambda reply: GenerationResponse(engine, reply, record))

    @app.get("/health/ready")
    @app.get("/health")
    async def health() -> Response:
        return error_response(503, engine.failure) if engine.failure else json_response({"status": "ok"})

    @app.get("/metrics")
    async def read_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app
