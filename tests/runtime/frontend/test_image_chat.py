"""A served Mistral 3 sees images as transformers shows them to it."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, RequestError, SamplingParams

from support.command import run, serving, together
from support.faults import faulty_serving
from support.images import assert_sees_as, convert_to_mistrals_layout, noise, part_for, save_mistral3, user
from support.quantised import save_compressed

CHAT = "/v1/chat/completions"
TWO_SIZES = [
    {"role": "system", "content": "Look."},
    user("First", "this:", noise(50, 20)),
    {"role": "assistant", "content": "Noise."},
    user(noise(131, 170, seed=1), "And", noise(5, 13, seed=2)),
    user("these?"),
]


@pytest.fixture(scope="module")
def mistral3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral3")
    model = save_mistral3(folder)
    return SimpleNamespace(folder=folder, model=model, bundle=export(folder, folder / "bundle"))


@pytest.fixture(scope="module")
def server(mistral3):
    """Its steps end inside images, and its pool holds only one or two of these prompts."""
    cramped = ("--max-num-batched-tokens", 13, "--kv-cache-tokens", 192, "--speculative-tokens", 3)
    with serving(mistral3.bundle, "--threads", 1, *cramped) as started:
        yield started


def test_images_of_different_sizes_in_one_conversation(server, mistral3):
    reply = assert_sees_as(server, mistral3.model, mistral3.folder, TWO_SIZES)
    assert server.ok("/tokenize", messages=TWO_SIZES)["tokens"] == reply["prompt_token_ids"]


def test_responses_and_messages_see_an_image_as_chat_does(server):
    image, question = noise(30, 20), {"type": "text", "text": "Hm?"}
    chat = server.ok(CHAT, messages=[user(image, "Hm?")], max_tokens=8, temperature=0)
    expected = chat["choices"][0]["message"]["content"]
    url = part_for(image)["image_url"]["url"]

    parts = [{"type": "input_image", "image_url": url}, {**question, "type": "input_text"}]
    made = server.ok(
        "/v1/responses", input=[{"role": "user", "content": parts}], max_output_tokens=8, temperature=0
    )
    assert made["output"][0]["content"][0]["text"] == expected
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    ask = {"messages": [{"role": "user", "content": [{"type": "image", "source": source}, question]}]}
    assert server.ok("/v1/messages", **ask, max_tokens=8, temperature=0)["content"][0]["text"] == expected
    assert server.ok("/v1/messages/count_tokens", **ask)["input_tokens"] == chat["usage"]["prompt_tokens"]


def test_the_same_image_hits_the_prefix_cache_and_another_never_does(server, mistral3):
    def cached_tokens(image):
        reply = assert_sees_as(
            server, mistral3.model, mistral3.folder, [user(image, "What is in it, do you think?")]
        )
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    image = noise(72, 72, seed=5)
    nearly = image.copy()
    nearly.putpixel((71, 71), (1, 2, 3))
    assert [cached_tokens(image) for image in (image, image, nearly)] == [0, 48, 0]


def test_answers_are_the_same_under_preemption_and_beside_text(server):
    def ask(seed):
        messages = [user("Hm", noise(60, 40, seed)) if seed % 3 else user("Only text")]
        fields = {"max_tokens": 50, "ignore_eos": True, "logprobs": True, "seed": seed, "n": 1 + seed % 2}
        return server.ok(CHAT, messages=messages, **fields)["choices"]

    assert together(ask, range(9)) == list(map(ask, range(9)))
    assert server.metric("enginebox_preemptions_total") > 0


def test_a_typed_image_token_stays_text(server, mistral3):
    assert_sees_as(server, mistral3.model, mistral3.folder, [user(noise(9, 19), "Is [IMG] a token?")])


@pytest.mark.parametrize("variant", ["mistrals-layout", "no-merging", "nvfp4"])
def test_other_checkpoints(tmp_path, variant):
    folder = tmp_path / "checkpoint"
    model = save_mistral3(
        folder, **({"merge_size": 1, "version": "v3", "bias": True} if variant == "no-merging" else {})
    )
    if variant == "mistrals-layout":
        convert_to_mistrals_layout(folder, model)
    if variant == "nvfp4":
        save_compressed(folder, "NVFP4", model)
    with serving(export(folder, tmp_path / "bundle"), "--threads", 1) as server:
        assert_sees_as(server, model, folder, TWO_SIZES)


def test_a_template_that_knows_only_text_still_gets_the_images(mistral3):
    with serving(mistral3.bundle, "--chat-template", "{{ messages[0].content + '!' }}") as server:
        ids = server.ok("/tokenize", messages=[user("a", noise(24, 12), "b")])["tokens"]
        assert server.ok("/detokenize", tokens=ids)["prompt"] == "a[IMG][IMG][IMG_END]b!"
        dropped = server.post(CHAT, messages=[user("a"), user(noise(24, 12))])
        assert dropped.status_code == 400 and "chat template" in dropped.text


def test_images_beyond_the_server_s_budget_get_a_429_while_text_goes_on(mistral3):
    ask = {"messages": [user(noise(9, 9))], "max_tokens": 1, "seed": 0}
    with faulty_serving(mistral3.bundle) as server, ThreadPoolExecutor() as pool:  # its budget is one byte
        with server.switches.on("hold"):
            first = pool.submit(server.ok, CHAT, **ask)
            server.switches.wait_until_reached("hold")
            text = pool.submit(server.chat, "Hi", max_tokens=1)
            assert server.post(CHAT, **ask).status_code == 429
        assert first.result()["choices"] == server.ok(CHAT, **ask)["choices"] and text.result()


def with_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        ([user("a", b"junk")], "messages[0].content[1].image_url is not a PNG"),
        (with_url("data:image/png;base64,support.images"), "base64"),
        (with_url("data:image/png,x"), "base64"),
        (with_url("file:///image.png"), "data: URL"),
        ([user(*[noise(1, 1)] * 33)], "32"),
        ([user(*[noise(90, 90)] * 9)], "512 tokens"),
        ([{"role": "system", "content": [part_for(noise(1, 1))]}], "user message"),
    ],
)
def test_bad_images_get_a_400_that_says_why(server, messages, said):
    reply = server.post(CHAT, messages=messages, stream=True)
    assert reply.status_code == 400 and said in reply.json()["error"]["message"]


def test_a_flag_exports_text_only(server, mistral3, tmp_path):
    assert run("export", mistral3.folder, "-o", tmp_path / "text", "--language-model-only").returncode == 0
    assert not list((tmp_path / "text").glob("vision.*"))
    with serving(tmp_path / "text") as text_only:
        ask = {"max_tokens": 9, "logprobs": True}
        assert text_only.chat("Hi", **ask)["choices"] == server.chat("Hi", **ask)["choices"]
        reply = text_only.post(CHAT, messages=[user(noise(9, 9))])
        assert reply.status_code == 400 and "only text" in reply.text


def test_the_python_api_sees_images_as_the_server_does(server, mistral3):
    image = noise(50, 20)
    opened = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    with LLM(mistral3.bundle, threads=1) as llm:
        from_urls, from_url, from_pillow = llm.chat([TWO_SIZES, [user(image)], opened], params)
        with pytest.raises(RequestError, match="only a user message"):
            llm.chat([{"role": "tool", "content": [part_for(image)]}])
    assert from_pillow == from_url

    ask = {"temperature": 0, "max_tokens": 4, "logprobs": True, "return_token_ids": True}
    served = server.ok(CHAT, messages=TWO_SIZES, **ask)
    assert from_urls.prompt_token_ids == served["prompt_token_ids"]
    logprobs = [entry["logprob"] for entry in served["choices"][0]["logprobs"]["content"]]
    assert [entry.logprob for entry in from_urls.choices[0].logprobs] == logprobs


def test_a_tower_that_cannot_be_exported_names_the_way_out(tmp_path):
    save_mistral3(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_feature_layer": -2}))
    with pytest.raises(EngineboxError, match=r"vision_feature_layer.*--language-model-only"):
        export(tmp_path, tmp_path / "bundle")
