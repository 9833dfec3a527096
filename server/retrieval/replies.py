"""The replies of the retrieval routes, which are never streamed."""

from __future__ import annotations

import base64
import time
import uuid
from functools import partial
from typing import Generic, List, Optional, TypeVar, Union

from msgspec import Struct

from ...runtime.frontend.deltas import Delta
from ...runtime.frontend.output_collector import OutputCollector, total_usage
from ..http.reply_writer import ReplyWriter, json_around
from ..model import ServedModel
from .schemas import EmbeddingRequest, PoolingRequest, RerankRequest, ScoreRequest

_Request = TypeVar("_Request", bound=PoolingRequest)


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingItem(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: Union[List[float], str]


class ScoreItem(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class _List(Struct, tag_field="object"):
    id: str
    created: int
    model: str
    usage: InputUsage


class EmbeddingList(_List, tag="list"):
    data: List[EmbeddingItem]


class ScoreList(_List, tag="list"):
    data: List[ScoreItem]


class RerankDocument(Struct):
    text: str


class RerankResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Optional[RerankDocument] = None


class Ranking(Struct):
    id: str
    model: str
    usage: InputUsage
    results: List[RerankResult]


class _Writer(ReplyWriter, Generic[_Request]):
    id_prefix: str

    def __init__(self, request: _Request, model: ServedModel, outputs: list[OutputCollector]) -> None:
        super().__init__(f"{self.id_prefix}-{uuid.uuid4().hex}", outputs, streamed=False)
        self._request = request
        self._retrieval = model.retrieval
        self._model = model.name_for(request.model)
        self._created = int(time.time())
        tokens = total_usage(outputs).prompt_tokens
        self._usage = InputUsage(tokens, tokens)

    def events(self, output: OutputCollector, deltas: list[Delta]) -> bytes:
        raise NotImplementedError

    def closing_events(self) -> bytes:
        raise NotImplementedError


class EmbeddingWriter(_Writer[EmbeddingRequest]):
    id_prefix = "embd"

    def whole(self) -> bytes:
        vectors = self._retrieval.embeddings(self._request.translated(), self.outputs)
        in_base64 = self._request.encoding_format == "base64"
        items = (
            EmbeddingItem(index, base64.b64encode(vector.data).decode() if in_base64 else vector.tolist())
            for index, vector in enumerate(vectors)
        )
        return json_around(items, partial(EmbeddingList, self.id, self._created, self._model, self._usage))


class ScoreWriter(_Writer[ScoreRequest]):
    id_prefix = "score"

    def whole(self) -> bytes:
        scores = self._retrieval.scores(self._request.translated(), self.outputs)
        items = (ScoreItem(index, score) for index, score in enumerate(scores))
        return json_around(items, partial(ScoreList, self.id, self._created, self._model, self._usage))


class RankingWriter(_Writer[RerankRequest]):
    id_prefix = "rerank"

    def whole(self) -> bytes:
        request = self._request
        scores = self._retrieval.scores(request.translated(), self.outputs)

        def result(index: int) -> RerankResult:
            document = RerankDocument(request.documents[index]) if request.return_documents else None
            return RerankResult(index, scores[index], document)

        best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        results = map(result, best_first[: request.top_n or None])
        return json_around(results, partial(Ranking, self.id, self._model, self._usage))
