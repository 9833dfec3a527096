"""From texts to jobs for a model that embeds or scores, and from their output to embeddings and scores."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Iterator, Sequence

import numpy as np

from ..bundle.manifest import Pooling, Similarity
from ..engine.pooler import ACTIVATIONS
from ..errors import RequestError
from ..sampling.params import SamplingParams
from ..text.framing import NO_FRAME, Frame
from ..text.tokenizer import Tokenizer
from .admission import Admission
from .fitting import Fitter
from .output_collector import OutputCollector
from .request import EmbedRequest, Prompt, ScoreRequest

if TYPE_CHECKING:
    from ..engine.pooler import Floats

# The names under which sentence-transformers looks for each side's prompt.
_PROMPT_NAMES = {"queries": ("query",), "documents": ("document", "passage", "corpus")}
_SHORTEST_NORM = 1e-12
_NO_REPLY = SamplingParams()


class Retrieval:
    """Jobs are made as they are asked for, so a caller can stop at a limit. Any thread may call this."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, admission: Admission, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._pooling = pooling
        self._admission = admission
        self._max_length = max_length
        self._reads_pairs = tokenizer.bundle.manifest.task == "score"
        self._frame = tokenizer.frame(self._reads_pairs)

    def embed(self, request: EmbedRequest) -> Iterator[OutputCollector]:
        size = self._pooling.size
        if request.dimensions is not None and not 1 <= request.dimensions <= size:
            raise RequestError(
                f"dimensions must be from 1 to {size} for this model, not {request.dimensions}.", "dimensions"
            )
        prompt = self._prompt_named(request.prompt_name)
        frame = self._frame if request.add_special_tokens else NO_FRAME
        return self._single_jobs(request, request.inputs, "input", prompt, frame)

    def embeddings(self, request: EmbedRequest, outputs: Sequence[OutputCollector]) -> list[Floats]:
        return [self._embedding(output, request.dimensions, request.normalize) for output in outputs]

    def score(self, request: ScoreRequest) -> Iterator[OutputCollector]:
        """A job for each pair or, with an embedding model, for each query and then for each document."""
        queries, documents = request.queries, request.documents
        if not documents:
            raise RequestError("documents is empty. Send at least one.", "documents")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Send one query, or one for "
                "each document.",
                "queries",
            )
        if self._reads_pairs:
            return self._pair_jobs(request)
        sides = (
            (queries, "queries", request.max_tokens_per_query),
            (documents, "documents", request.max_tokens_per_doc),
        )
        return itertools.chain.from_iterable(
            self._single_jobs(request, texts, field, self._prompt_for(field), self._frame, most)
            for texts, field, most in sides
        )

    def scores(self, request: ScoreRequest, outputs: Sequence[OutputCollector]) -> list[float]:
        if self._reads_pairs:
            activate = ACTIVATIONS[self._pooling.activation if request.use_activation else "identity"]
            return [activate(np.frombuffer(output.pooled, np.float32)).item() for output in outputs]
        vectors = [self._embedding(output) for output in outputs]
        queries, documents = vectors[: len(request.queries)], vectors[len(request.queries) :]
        pairs = zip(itertools.cycle(queries), documents)
        return [_similarity(self._pooling.similarity, query, document) for query, document in pairs]

    def _single_jobs(
        self,
        request: EmbedRequest | ScoreRequest,
        inputs: Sequence[Prompt],
        field: str,
        prompt: str,
        frame: Frame,
        most_tokens: int | None = None,
    ) -> Iterator[OutputCollector]:
        fitter = self._fitter(request)
        prompt_end = 0
        if prompt and not self._pooling.pools_prompt:
            prompt_end = len(frame.before) + len(self._tokenizer.encode(prompt, add_special_tokens=False))
        for given, text in zip(inputs, fitter.encode(inputs, field, prompt, most_tokens)):
            # Token ids are taken as they are.
            is_text = isinstance(given, str)
            ids, _ = fitter.fit(frame if is_text else NO_FRAME, text)
            output = self._job(ids, text.field, request.cache_salt)
            output.job.first_pooled = min(prompt_end, len(ids) - 1) if is_text else 0
            yield output

    def _pair_jobs(self, request: ScoreRequest) -> Iterator[OutputCollector]:
        fitter, pooling = self._fitter(request), self._pooling
        queries = fitter.encode(
            request.queries, "queries", pooling.default_prompt, request.max_tokens_per_query
        )
        documents = fitter.encode(request.documents, "documents", "", request.max_tokens_per_doc)
        for query, document in zip(itertools.cycle(queries), documents):
            ids, second_text = fitter.fit(self._frame, query, document)
            output = self._job(ids, document.field, request.cache_salt)
            output.job.second_text = second_text if pooling.token_types > 1 else 0
            yield output

    def _fitter(self, request: EmbedRequest | ScoreRequest) -> Fitter:
        return Fitter(self._tokenizer, self._max_length, request.truncation, self._pooling.truncation_side)

    def _job(self, ids: list[int], field: str, cache_salt: str | None) -> OutputCollector:
        job = self._admission.admit_for_pooling(ids, field, cache_salt)
        return OutputCollector(job, _NO_REPLY, self._tokenizer, continues_prompt=False)

    def _prompt_named(self, name: str | None) -> str:
        prompts = self._pooling.prompts
        if name is None:
            return self._pooling.default_prompt
        if name not in prompts:
            way_out = f"It has: {', '.join(prompts)}" if prompts else "It has none, so leave prompt_name out"
            raise RequestError(f"This model has no prompt named {name!r}. {way_out}.", "prompt_name")
        return prompts[name]

    def _prompt_for(self, side: str) -> str:
        return self._prompt_named(next(filter(self._pooling.prompts.get, _PROMPT_NAMES[side]), None))

    def _embedding(
        self, output: OutputCollector, dimensions: int | None = None, normalize: bool | None = None
    ) -> Floats:
        vector = np.frombuffer(output.pooled, np.float32)[: dimensions or self._pooling.dimensions]
        return (
            _normalized(vector) if (self._pooling.normalize if normalize is None else normalize) else vector
        )


def _normalized(vector: Floats) -> Floats:
    return vector / max(float(vector.dot(vector)) ** 0.5, _SHORTEST_NORM)


def _similarity(kind: Similarity, first: Floats, second: Floats) -> float:
    if kind == "cosine":
        first, second = _normalized(first), _normalized(second)
    if kind in ("cosine", "dot"):
        return float(first.dot(second))
    return -float(np.linalg.norm(first - second, 1 if kind == "manhattan" else 2))
