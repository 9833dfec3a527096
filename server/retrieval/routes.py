"""OpenAI's /v1/embeddings, and vLLM's /score and /rerank."""

from fastapi import Response

from ...runtime.frontend.field_names import renamed_fields
from ..http.openapi import Api
from ..models import ServedModels
from .replies import EmbeddingList, EmbeddingWriter, Ranking, RankingWriter, ScoreList, ScoreWriter
from .schemas import EmbeddingRequest, RerankRequest, ScoreRequest


def add_routes(api: Api, models: ServedModels) -> None:
    @api.post("/v1/embeddings", responses=api.replies(EmbeddingList))
    async def create_embeddings(request: EmbeddingRequest) -> Response:
        model = models.find(request.model, "embed")
        return model.respond(EmbeddingWriter(request, model, await model.embed(request.translated())))

    async def score(request: ScoreRequest) -> Response:
        model = models.find(request.model, "score", "embed")
        return model.respond(ScoreWriter(request, model, await model.score(request.translated())))

    async def rerank(request: RerankRequest) -> Response:
        model = models.find(request.model, "score", "embed")
        with renamed_fields({"queries": "query"}):
            outputs = await model.score(request.translated())
        return model.respond(RankingWriter(request, model, outputs))

    for path in ("/score", "/v1/score"):
        api.post(path, responses=api.replies(ScoreList))(score)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        api.post(path, responses=api.replies(Ranking))(rerank)
