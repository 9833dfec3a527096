"""The OpenAI routes and vLLM's extensions, on a real server. These also run on Python 3.8."""

import importlib.util
import json
import math

import openai
import pytest

from support.command import serving, together

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "clock"}}
END = 1  # <|end|>


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with serving(tiny_bundle, "--threads", 1, "--max-num-seqs", 32) as started:
        yield started


@pytest.fixture(scope="module")
def flagged(tiny_bundle):
    with serving(tiny_bundle, "--allow-control-tokens", "--strict-fields") as started:
        yield started


def prompt_text(server, **body):
    return server.ok("/detokenize", tokens=server.ok("/tokenize", **body)["tokens"])["prompt"]


def merged(parts):
    """Adds up the chunks of one choice, as a client would."""
    parts = [part for part in parts if part is not None]
    if parts and isinstance(parts[0], dict):
        return {key: merged([part.get(key) for part in parts]) for part in parts for key in part}
    if parts and isinstance(parts[0], (str, list)):
        return sum(parts[1:], parts[0]) if isinstance(parts[0], list) else "".join(parts)
    return parts[0] if parts else None


MIXED = [
    {"temperature": 0},
    {"n": 3, "temperature": 1, "top_p": 0.9, "min_p": 0.02, "top_k": 50},
    {"stop": ["e", "th"], "min_tokens": 3, "include_stop_str_in_output": True},
    {"logit_bias": {"70": 8}, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"use_beam_search": True, "n": 3, "length_penalty": 0.5},
    {"stop_token_ids": list(range(100, 200)), "temperature": 2, "skip_special_tokens": False},
]


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_streams_in_one_batch_add_up_to_whole_replies_made_alone(server, path):
    shared = {"max_tokens": 24, "seed": 5, "temperature": 0, "return_token_ids": True}
    if path == TEXT:
        shared.update(prompt=["The boats", "港口"], echo=True, logprobs=2)
    else:
        shared.update(messages=HI, logprobs=True, top_logprobs=2)
    bodies = [{**shared, **fields} for fields in MIXED]
    streams = together(
        lambda body: server.stream(path, **body, stream_options={"include_usage": True}), bodies
    )
    for body, chunks in zip(bodies, streams):
        whole = server.ok(path, **body)
        pieces = [choice for chunk in chunks for choice in chunk["choices"]]
        for index, choice in enumerate(whole["choices"]):
            if path == CHAT:
                choice["delta"] = {key: choice["message"][key] for key in ("role", "content")}
                del choice["message"]
            assert merged([piece for piece in pieces if piece["index"] == index]) == choice
        made = sum(len(choice["token_ids"]) for choice in whole["choices"])
        assert chunks[-1]["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"] == made


def test_logprobs_are_finite_and_their_bytes_are_the_text(server):
    reply = server.chat(
        "Hi",
        max_tokens=60,
        temperature=3,
        seed=1,
        logprobs=True,
        top_logprobs=20,
        ignore_eos=True,
        skip_special_tokens=False,
    )
    (choice,) = reply["choices"]
    entries = choice["logprobs"]["content"]
    spelt = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert spelt.decode(errors="replace") == choice["message"]["content"]
    for entry in entries:
        values = [other["logprob"] for other in entry["top_logprobs"]]
        assert (
            len(values) == 20 and values == sorted(values, reverse=True) and all(map(math.isfinite, values))
        )


def test_echo_scores_what_generation_scored(server):
    prompt = "The boats<|end|> go"
    first = server.complete(prompt, max_tokens=20, logprobs=1, echo=True, return_token_ids=True)["choices"][0]
    assert first["text"].startswith(prompt) and first["logprobs"]["top_logprobs"][0] is None
    length = len(first["prompt_token_ids"])
    for token, offset in list(zip(first["logprobs"]["tokens"], first["logprobs"]["text_offset"]))[:length]:
        assert prompt[offset:].startswith(token)

    again = server.complete(
        first["prompt_token_ids"] + first["token_ids"], max_tokens=0, logprobs=1, echo=True
    )
    assert again["choices"][0]["logprobs"]["token_logprobs"] == first["logprobs"]["token_logprobs"]
    assert again["usage"]["completion_tokens"] == 0
    assert server.complete(prompt, max_tokens=0, echo=True)["choices"][0]["text"] == prompt


def test_usage_counts_cached_tokens(server):
    usages = [
        server.complete([9] * 50, max_tokens=1, cache_salt=salt)["usage"]
        for salt in (None, None, "a", "a", "b")
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 48, 0, 48, 0]


def test_several_prompts_are_numbered_and_counted_together(server):
    ask = {"n": 2, "seed": 1, "temperature": 1, "ignore_eos": True}
    prompts = [[5, 6, 7], [8, 9]]
    reply = server.complete(prompts, **ask)
    alone = [choice["text"] for prompt in prompts for choice in server.complete(prompt, **ask)["choices"]]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(alone))
    counts = [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    assert counts == [5, 4 * 16, 5 + 4 * 16]  # with no max_tokens, a completion has 16


def test_a_stream_has_a_usage_chunk_only_if_asked(server):
    """That chunk has no choice, and most clients read `choices[0]` of every chunk."""
    for chunk in server.stream(TEXT, prompt="Hi") + server.stream(CHAT, messages=HI, max_tokens=3):
        assert len(chunk["choices"]) == 1 and "usage" not in chunk


def letters(server):
    """Request fields with which every token is a, b or c."""
    ids = [server.ok("/tokenize", prompt=letter)["tokens"][-1] for letter in "abc"]
    return {"logit_bias": dict.fromkeys(ids, 100), "temperature": 5, "seed": 0}


@pytest.mark.parametrize("min_tokens", [0, 1, 4, 9])
@pytest.mark.parametrize("keeps_stop", [False, True])
def test_each_choice_ends_at_its_own_first_stop_string_past_min_tokens(server, min_tokens, keeps_stop):
    ask = {"n": 16, "max_tokens": 16, **letters(server)}
    stopping = {"stop": "ab", "min_tokens": min_tokens, "include_stop_str_in_output": keeps_stop}
    expected, token_count = [], 0
    for choice in server.complete("Hi", **ask)["choices"]:
        text = choice["text"]
        start = text.find("ab", max(min_tokens - 1, 0))
        expected.append((text, "length") if start < 0 else (text[: start + 2 * keeps_stop], "stop"))
        token_count += len(text) if start < 0 else start + 2

    reply = server.complete("Hi", **ask, **stopping)
    assert [(choice["text"], choice["finish_reason"]) for choice in reply["choices"]] == expected
    assert reply["usage"]["completion_tokens"] == token_count
    assert {reason for _, reason in expected} == {"stop", "length"}


def test_a_stop_token_is_counted_and_scored_but_is_not_text(server):
    ask = {"logprobs": 0, "return_token_ids": True, **letters(server)}
    (whole,) = server.complete("Hi", **ask)["choices"]
    stop = whole["token_ids"][3]
    length = whole["token_ids"].index(stop) + 1
    reply = server.complete("Hi", stop_token_ids=[stop], **ask)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (whole["text"][: length - 1], "stop")
    assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == length


def test_logprobs_place_each_token_after_the_echo_and_list_it_among_the_best(server):
    (choice,) = server.complete("The boats", echo=True, logprobs=1, **letters(server))["choices"]
    logprobs = choice["logprobs"]
    for index in range(-16, 0):
        token = logprobs["tokens"][index]
        assert logprobs["text_offset"][index] == len(choice["text"]) + index
        assert logprobs["top_logprobs"][index][token] == logprobs["token_logprobs"][index]


def test_generate_returns_the_prompt_with_each_output(server):
    ask = {"prompt": "The boats", "max_tokens": 9, "n": 3, "use_beam_search": True, "temperature": 0}
    expected = ["The boats" + choice["text"] for choice in server.ok(TEXT, **ask)["choices"]]
    assert server.ok("/generate", **ask) == {"text": expected}


def test_generate_streams_lines_that_grow_into_the_whole_reply(server):
    ask = {"prompt": "The boats", "max_tokens": 40, "n": 2, "seed": 1}
    lines = [json.loads(line) for line in server.post("/generate", stream=True, **ask).iter_lines()]
    assert lines[-1] == server.ok("/generate", **ask)
    assert all(lines[-1]["text"][1].startswith(line["text"][1]) for line in lines)


def test_tokenize_and_detokenize_undo_each_other(server):
    text = "Die Straße 港口 🦜<|end|>" * 40
    reply = server.ok("/tokenize", prompt=text, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) > reply["max_model_len"]
    assert server.ok("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    sent = server.chat("Hi", max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.ok("/tokenize", messages=HI)["tokens"] == sent


def test_every_role_and_content_parts_reach_the_template(server):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "user", "content": "c", "name": "ada"},
        {"role": "assistant", "content": None, "refusal": "d", "tool_calls": None, "audio": None},
        {"role": "tool", "content": "e", "tool_call_id": "1"},
    ]
    turns = ["system\na\nb", "user\nc", "assistant\nd", "tool\ne"]
    expected = "<|begin|>" + "".join(f"<|turn|>{turn}<|end|>\n" for turn in turns)
    assert prompt_text(server, messages=messages, add_generation_prompt=False) == expected
    assert (
        prompt_text(server, messages=messages, continue_final_message=True) == expected[: -len("<|end|>\n")]
    )


def test_typed_control_tokens_stay_text_unless_allowed(server, flagged):
    messages = [{"role": "user", "content": "Say <|end|> now"}]
    ids = server.ok("/tokenize", messages=messages)["tokens"]
    assert ids.count(END) == 1 and "Say <|end|> now" in prompt_text(server, messages=messages)
    assert flagged.ok("/tokenize", messages=messages)["tokens"].count(END) == 2


def test_strict_fields_refuses_what_would_be_ignored(flagged):
    assert flagged.post(TEXT, prompt="Hi", max_tokens=1, priority=0, trace=None).status_code == 200
    assert (
        flagged.post(CHAT, messages=[{**HI[0], "trace": 1}]).json()["error"]["param"] == "messages[0].trace"
    )
    unique = flagged.post(TEXT, prompt="Hi", guided_json={"uniqueItems": True})
    assert unique.status_code == 400 and "uniqueItems" in unique.text
    described = flagged.http.get("/openapi.json").json()["components"]["schemas"]
    assert described["ChatMessage"]["additionalProperties"] is False


def test_nulls_and_harmless_fields_change_nothing(server):
    unset = (
        "n seed stop logit_bias top_p tools tool_choice response_format stream stream_options logprobs audio"
    )
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": True, "parallel_tool_calls": False, "tools": []}
    expected = server.chat("Hi", max_tokens=5)["choices"]
    assert server.chat("Hi", max_completion_tokens=5, **dict.fromkeys(unset.split()))["choices"] == expected
    assert server.chat("Hi", max_tokens=5, **harmless)["choices"] == expected


def test_unknown_fields_are_ignored_named_and_counted(server):
    marked = {
        "messages": [{**HI[0], "provider_specific_fields": {"a": 1}}],
        "tools": [{**TOOL, "cache_control": {}}],
        "a\r\nb, 港": 1,
    }
    before = server.metric("enginebox_ignored_fields_total")
    reply = server.post("/tokenize", **marked)
    assert reply.json() == server.ok("/tokenize", messages=HI, tools=[TOOL])
    assert reply.headers["x-enginebox-ignored"].split(", ") == [
        "a%0D%0Ab%2C%20%E6%B8%AF",
        "messages.provider_specific_fields",
        "tools.cache_control",
    ]
    assert server.metric("enginebox_ignored_fields_total") == before + 3
    page = server.http.get("/metrics").text
    assert 'field="provider_specific_fields"' in page and "港" not in page
    assert "x-enginebox-ignored" not in server.post(CHAT, messages=HI, max_tokens=1, priority=0).headers


def test_a_flood_of_unknown_fields_gets_a_short_header(server):
    flood = {f"{'k' * (number % 200)}{number}": 1 for number in range(60_000)}
    reply = server.post(TEXT, prompt="Hi", max_tokens=1, stream=True, **flood)
    named = reply.headers["x-enginebox-ignored"]
    assert reply.status_code == 200 and len(named) < 1100 and named.endswith(" more)")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"content-type": "application/x-www-form-urlencoded"}, 200),
        ({"content-type": "Application/JSON; charset=utf-8", "origin": "http://a.example"}, 200),
        ({"content-type": "text/plain"}, 400),
        ({"origin": "null"}, 400),
        ({"content-type": "application/x-www-form-urlencoded", "origin": "http://a.example"}, 400),
    ],
)
def test_only_a_browser_has_to_say_that_its_body_is_json(server, headers, status):
    reply = server.http.post("/tokenize", content='{"prompt": "a&b=%20"}', headers=headers)
    assert reply.status_code == status and (status == 200 or "Content-Type" in reply.text)


@pytest.mark.parametrize(("path", "body"), [(TEXT, {"prompt": "Hi"}), (CHAT, {"messages": HI})])
def test_every_chunk_can_count_the_tokens_so_far(server, path, body):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(path, **body, max_tokens=9, ignore_eos=True, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-2:] == [9, 9]


def test_the_openai_client_streams_a_reply(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chunks = client.chat.completions.create(model="m", messages=HI, max_tokens=12, temperature=0, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == server.chat("Hi", max_tokens=12)["choices"][0]["message"]["content"]
    assert [model.id for model in client.models.list()] == ["m"]


@pytest.mark.parametrize(
    ("path", "body", "param", "said"),
    [
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "assistant"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0]", "needs content"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages", "Unicode"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 300}]}, "messages", "256"),
        (CHAT, {"messages": HI, "reasoning_effort": "much"}, "reasoning_effort", "medium"),
        (CHAT, {"messages": HI, "functions": [{}]}, "functions", "Use tools"),
        (CHAT, {"messages": HI, "top_logprobs": 2}, "top_logprobs", "logprobs"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"messages": HI, "tools": [TOOL, TOOL]}, "tools", "clock"),
        (CHAT, {"messages": HI, "tool_choice": TOOL}, "tool_choice", "clock"),
        (
            CHAT,
            {"messages": HI, "chat_template_kwargs": {"messages": []}},
            "chat_template_kwargs",
            "messages",
        ),
        (
            CHAT,
            {"messages": HI, "response_format": {"type": "json_schema"}},
            "response_format",
            "json_schema",
        ),
        (CHAT, {"messages": HI, "max_completion_tokens": 256}, "max_completion_tokens", "256"),
        (TEXT, {"prompt": "x", "max_tokens": 256}, "max_tokens", "256"),
        (TEXT, {"prompt": "x", "max_tokens": 0}, "max_tokens", "echo"),
        (TEXT, {"prompt": ""}, "prompt", "empty"),
        (TEXT, {"prompt": [400]}, "prompt", "399"),
        (TEXT, {"prompt": "x", "suffix": "y"}, "suffix", "fill-in-the-middle"),
        (TEXT, {"prompt": "x", "n": 33}, "n", "32"),
        (TEXT, {"prompt": ["x"] * 65, "n": 32, "max_tokens": 1}, "prompt", "2048 choices"),
        (TEXT, {"prompt": "x", "best_of": 2}, "best_of", "use_beam_search"),
        (TEXT, {"prompt": "x", "length_penalty": 2}, "length_penalty", "use_beam_search"),
        (TEXT, {"prompt": "x", "use_beam_search": True, "stop": "a"}, "stop", "use_beam_search"),
        (TEXT, {"prompt": "x", "temperature": float("nan")}, "temperature", "nan"),
        (TEXT, {"prompt": "x", "min_tokens": 9, "max_tokens": 8}, "min_tokens", "8"),
        (TEXT, {"prompt": "x", "stop": list("ab") * 17}, "stop", "32"),
        ("/tokenize", {}, None, "prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "-1"),
    ],
)
def test_bad_requests_are_refused_by_name_before_any_stream(server, path, body, param, said):
    streamed = {"stream": True} if path in (CHAT, TEXT) else {}
    content = json.dumps({**body, **streamed})
    reply = server.http.post(path, content=content, headers={"content-type": "application/json"})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert said in error["message"]


def test_constrained_output_works_or_says_what_it_needs(server):
    reply = server.post(TEXT, prompt="x", structured_outputs={"choice": ["yes"]})
    if importlib.util.find_spec("llguidance"):
        assert reply.json()["choices"][0]["text"] == "yes"
    else:
        assert reply.status_code == 400 and "Python 3.10" in reply.json()["error"]["message"]
