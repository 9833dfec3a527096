"""The routes for those who run the server: probes, metrics, the version and the page."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response

from .errors import OPENAI_ERRORS, json_response
from .http.backpressure import Backpressure
from .models import ServedModels
from .monitoring.metrics import CONTENT_TYPE
from .page.response import PageModel, page_response


def add_routes(api: FastAPI, models: ServedModels, backpressure: Backpressure) -> None:
    def engine_fault() -> Response | None:
        if models.engines.failure:
            return OPENAI_ERRORS.response(503, "The engine has failed.", code="engine_failed")
        if seconds := models.engines.stalled_seconds:
            message = f"The engine has not finished a step for {seconds:.0f} seconds."
            return OPENAI_ERRORS.response(503, message, code="engine_stalled")
        return None

    async def liveness(_: Request) -> Response:
        return engine_fault() or json_response({"status": "ok"})

    async def readiness(request: Request) -> Response:
        if backpressure.draining:
            return OPENAI_ERRORS.response(503, "The server is shutting down.", code="shutting_down")
        return await liveness(request)

    async def ping(_: Request) -> Response:
        return engine_fault() or Response()

    async def read_metrics(_: Request) -> Response:
        return Response(models.metrics.render(), media_type=CONTENT_TYPE)

    async def version(_: Request) -> Response:
        return json_response({"version": api.version})

    async def page(_: Request) -> Response:
        return page_response()

    async def page_models(_: Request) -> Response:
        return json_response(
            [
                PageModel(
                    model.names[0],
                    model.task,
                    chats=model.frontend.chat_template is not None,
                    context_length=model.frontend.capacity.max_model_len,
                )
                for model in models
            ]
        )

    routes = {
        "/health": liveness,
        "/health/ready": readiness,
        "/metrics": read_metrics,
        "/version": version,
        "/": page,
        "/page/models": page_models,
    }
    for path, endpoint in routes.items():
        api.add_route(path, endpoint, ["GET"], include_in_schema=False)
    api.add_route("/ping", ping, ["GET", "POST"], include_in_schema=False)
