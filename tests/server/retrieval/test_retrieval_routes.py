"""The retrieval routes translate faithfully. tests/runtime/test_retrieval.py checks the numbers themselves."""

import json
import math
from types import SimpleNamespace

import openai
import pytest

from enginebox.runtime import LLM

from support.command import serving_models, together

QUERY = "the tide"
TEXTS = ["The boats go out.", "港口", "the tide falls"]


@pytest.fixture(scope="module")
def server(tiny_retrievers):
    with serving_models(embed=tiny_retrievers.embedder, rerank=tiny_retrievers.reranker) as started:
        yield started


@pytest.fixture(scope="module")
def expected(tiny_retrievers):
    embedder, reranker = LLM(tiny_retrievers.embedder, threads=1), LLM(tiny_retrievers.reranker, threads=1)
    with embedder, reranker:
        results = embedder.embed(TEXTS)
        return SimpleNamespace(
            vectors=[each.embedding for each in results],
            ids=[each.prompt_token_ids for each in results],
            scores={
                name: [each.score for each in llm.score(QUERY, TEXTS)]
                for name, llm in (("embed", embedder), ("rerank", reranker))
            },
        )


def test_embeddings_through_openais_client(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.task for model in client.models.list()] == ["embed", "score"]
    # Left to itself, the client asks for base64.
    for ask in ({"input": TEXTS}, {"input": expected.ids, "encoding_format": "float"}):
        reply = client.embeddings.create(model="embed", **ask)
        assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(expected.vectors))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, expected.ids))
    assert (
        len(client.embeddings.create(model="embed", input=expected.ids[0], dimensions=5).data[0].embedding)
        == 5
    )


def test_requests_at_once_get_their_own_results_and_are_counted(server, expected):
    def embed(index):
        return server.ok("/v1/embeddings", model=None, input=[TEXTS[index]] * 9)["data"][-1]["embedding"]

    before = server.metric("enginebox_prompt_tokens_total")
    assert together(embed, [0, 1, 2] * 4) == expected.vectors * 4
    assert server.metric("enginebox_prompt_tokens_total") - before == 36 * sum(map(len, expected.ids))
    assert server.load() == (0, 0, 0) and "POST /v1/embeddings 200" in server.log


@pytest.mark.parametrize("model", ["rerank", "embed"])
def test_scores_and_rankings(server, expected, model):
    scores = expected.scores[model]
    for sides in ({"queries": QUERY, "documents": TEXTS}, {"text_1": [QUERY] * 3, "text_2": TEXTS}):
        assert [item["score"] for item in server.ok("/score", model=model, **sides)["data"]] == scores

    best = sorted(range(3), key=scores.__getitem__, reverse=True)
    ranked = [{"index": at, "relevance_score": scores[at], "document": {"text": TEXTS[at]}} for at in best]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert server.ok(route, model=model, query=QUERY, documents=TEXTS)["results"] == ranked
    objects = [{"text": text} for text in TEXTS]
    reply = server.ok("/rerank", model=model, query=QUERY, documents=objects, top_n=1, return_documents=False)
    assert reply["results"] == [{"index": best[0], "relevance_score": scores[best[0]]}]


@pytest.mark.parametrize("name", ["use_activation", "activation"])
def test_a_rerankers_raw_logit(server, expected, name):
    (item,) = server.ok("/score", model="rerank", queries=QUERY, documents=TEXTS[0], **{name: False})["data"]
    assert 1 / (1 + math.exp(-item["score"])) == pytest.approx(expected.scores["rerank"][0])


def test_each_way_to_cut_a_pair(server):
    def score(query, document, **options):
        return server.ok("/score", model="rerank", queries=query, documents=document, **options)["data"][0][
            "score"
        ]

    assert score("a b", "c d e" * 999, max_tokens_per_query=1, max_tokens_per_doc=2) == score("a", "c d")
    assert score("a", "c d e", truncate_prompt_tokens=6, truncation_side="left") == score("a", "d e")


def test_half_of_a_character_is_refused_even_in_the_part_that_is_cut_off(server):
    body = {"query": "a", "documents": ["a " * 20_000 + "\ud83d"], "truncate_prompt_tokens": -1}
    headers = {"Content-Type": "application/json"}
    reply = server.http.post("/rerank", content=json.dumps(body), headers=headers)
    assert reply.status_code == 400 and "surrogate" in reply.text


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["a", "a " * 200]}, "input[1]", "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ("/v1/embeddings", {"input": "a", "model": "rerank"}, "model", "/v1/rerank"),
        ("/v1/completions", {"prompt": "a", "model": "embed"}, "model", "/v1/embeddings"),
        ("/v1/responses", {"input": "a"}, "model", "--runner generate"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "empty"),
        ("/v1/rerank", {"query": "a" * 30_000, "documents": ["a"]}, "query", "query has 30000 characters"),
        ("/score", {"queries": "a", "documents": [{"image": "a"}]}, "documents", "list of strings"),
    ],
)
def test_refusals(server, route, body, param, words):
    reply = server.post(route, **{"model": None, **body})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param) and words in error["message"]
