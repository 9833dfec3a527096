"""The rule for fields that a request's schema does not declare."""

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest

from enginebox.runtime import RequestError
from enginebox.server.anthropic.schemas import CountTokensRequest, MessagesRequest
from enginebox.server.http.request_object import remove_unknown_fields
from enginebox.server.openai.chat_schemas import ChatRequest
from enginebox.server.openai.schemas import CompletionRequest
from enginebox.server.responses.schemas import ResponsesRequest
from enginebox.server.retrieval.schemas import EmbeddingRequest, RerankRequest

HI = {"role": "user", "content": "Hi"}
LEAST = {
    ChatRequest: {"messages": [HI]},
    CompletionRequest: {"prompt": "Hi"},
    ResponsesRequest: {"input": "Hi"},
    MessagesRequest: {"messages": [HI], "max_tokens": 1},
    CountTokensRequest: {"messages": [HI]},
    EmbeddingRequest: {"input": "Hi"},
    RerankRequest: {"query": "Hi", "documents": ["Ho"]},
}


def read(schema, strict=False, **fields):
    request = schema.model_validate({**LEAST[schema], **fields})
    return request, remove_unknown_fields(request, strict)


@pytest.mark.parametrize("schema", LEAST)
def test_an_unknown_field_leaves_no_trace_unless_it_is_refused(schema):
    request, ignored = read(schema, trace_id=1, session_id="a", unset=None)
    assert ignored == {"trace_id": "other", "session_id": "session_id"}
    assert request.model_dump() == read(schema)[0].model_dump()
    with pytest.raises(RequestError, match="trace_id is not supported"):
        read(schema, strict=True, trace_id=1)


def test_a_thinking_budget_is_named_but_never_refused():
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert list(read(MessagesRequest, strict=True, thinking=thinking)[1]) == ["thinking.budget_tokens"]


def test_fields_are_found_inside_lists_and_unions():
    block = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a", "x": 1}]}
    assert list(read(MessagesRequest, messages=[{**HI, "content": [block]}] * 2)[1]) == [
        "messages.content.content.x"
    ]
    with pytest.raises(RequestError, match="Did you mean strict") as refusal:
        read(ResponsesRequest, tools=[{"type": "function", "name": "f", "strcit": True}])
    assert refusal.value.param == "tools[0].strcit"


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("temprature", "temperature"),
        ("tempreture", "temperature"),
        ("max_token", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("repetion_penalty", "repetition_penalty"),
        ("topp", "top_p"),
        ("stops", "stop"),
        ("sede", "seed"),
        ("N", "n"),
        ("guided_jsno", "guided_json"),
    ],
)
def test_a_typo_is_refused_with_the_right_spelling(typo, meant):
    with pytest.raises(RequestError, match=rf"^{typo} is not supported\. Did you mean {meant}\?$"):
        read(ChatRequest, **{typo: 1})


@pytest.mark.parametrize(
    "name", ["speed", "mode", "top_n", "x", "_user", "timeout", "tags", "", "stream_timeout"]
)
def test_other_names_are_no_typos(name):
    assert list(read(ChatRequest, **{name: 1})[1]) == [name]


@pytest.mark.parametrize(
    ("schema", "published"),
    [
        (ChatRequest, openai.types.chat.completion_create_params.CompletionCreateParamsBase),
        (CompletionRequest, openai.types.completion_create_params.CompletionCreateParamsBase),
        (ResponsesRequest, openai.types.responses.response_create_params.ResponseCreateParamsBase),
        (MessagesRequest, anthropic.types.message_create_params.MessageCreateParamsBase),
    ],
)
def test_no_field_of_the_makers_clients_is_taken_for_a_typo(schema, published):
    for name in published.__annotations__.keys() - schema.model_fields.keys():
        try:
            read(schema, **{name: "?"})
        except RequestError as error:
            assert "Did you mean" not in str(error)


@pytest.mark.parametrize(
    ("schema", "name", "neutral", "other"),
    [
        (ChatRequest, "bad_words", [], ["a"]),
        (ChatRequest, "echo", False, True),
        (CompletionRequest, "tools", [], [{}]),
        (ResponsesRequest, "n", 1, 2),
        (MessagesRequest, "logit_bias", {}, {"1": 1}),
        (CountTokensRequest, "mcp_servers", [], [{}]),
        (EmbeddingRequest, "padding", "do_not_pad", "max_length"),
        (RerankRequest, "instruction", "", "Rank them."),
    ],
)
def test_a_field_that_we_lack_passes_only_if_it_changes_nothing(schema, name, neutral, other):
    assert read(schema, strict=True, **{name: neutral})[1] == {}
    with pytest.raises(RequestError, match=f"^{name} is not supported"):
        read(schema, **{name: other})


def test_another_name_for_a_field_is_honoured_unless_the_two_disagree():
    request, _ = read(
        CompletionRequest, stop_sequences=["a"], guided_regex="b", max_new_tokens=3, max_tokens=3
    )
    assert (request.stop, request.structured_outputs.regex, request.max_tokens) == (["a"], "b", 3)
    with pytest.raises(RequestError, match="another name for max_tokens"):
        read(CompletionRequest, max_new_tokens=3, max_tokens=4)
