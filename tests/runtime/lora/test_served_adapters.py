"""An adapter is one more name behind the port."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginebox.cli.arguments import parse
from enginebox.cli.commands import inspect
from enginebox.cli.models.starting import ModelSet
from enginebox.runtime import EngineboxError

from support.checkpoints import random_ids
from support.command import wait_for
from support.faults import faulty_serving
from support.oracle import assert_greedy


def test_model_chooses_the_adapter_and_only_its_own_prefix_is_reused(adapted, tmp_path):
    a, b = (os.path.relpath(adapted.folders[name], tmp_path) for name in ("attention", "patterns"))
    modules = [f"attention={a}", json.dumps({"name": "patterns", "path": b, "base_model_name": "m"})]
    (tmp_path / "lora.yaml").write_text(f"enable-lora: true\nlora-modules: {json.dumps(modules)}")
    prompt = random_ids(40)
    with faulty_serving(adapted.bundle, "--config", tmp_path / "lora.yaml") as server:
        listed = {model["id"]: model.get("parent") for model in server.http.get("/v1/models").json()["data"]}
        assert listed == {"m": None, "attention": "m", "patterns": "m"}
        for name, cached in ((None, 0), ("attention", 0), ("patterns", 0), ("attention", 32)):
            reply = server.complete(prompt, model=name, max_tokens=2, logprobs=0, return_token_ids=True)
            (choice,) = reply["choices"]
            assert reply["model"] == (name or "m")
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            logprobs = choice["logprobs"]["token_logprobs"]
            assert_greedy(adapted.models[name], prompt, choice["token_ids"], logprobs, 3e-4)

        def gateways_see(running):
            labels = f'max_lora="2",model_name="m",running_lora_adapters="{running}",waiting_lora_adapters=""'
            return f'vllm:lora_requests_info{{engine="0",{labels}}}' in server.http.get("/metrics").text

        with ThreadPoolExecutor() as pool, server.switches.on("hold"):
            pool.submit(server.complete, prompt, model="patterns", max_tokens=1)
            wait_for(lambda: gateways_see("patterns"))
        assert gateways_see("") and not gateways_see("patterns")
        assert [model["name"] for model in server.http.get("/page/models").json()] == list(listed)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["a=x", "a=y"], "two adapters named a"),
        (["m=x"], "The adapter m has the name of a model"),
        (["./x"], "takes NAME=PATH"),
        (['{"name": "a"}'], "missing required field `path`"),
    ],
)
def test_wrong_names_are_refused_before_anything_loads(modules, message):
    with pytest.raises(EngineboxError, match=message):
        ModelSet(parse(["serve", "m", "--enable-lora", "--lora-modules", *modules])[1])


def test_inspect_shows_the_room(adapted, capsys):
    inspect.run(parse(["inspect", str(adapted.bundle), "--enable-lora", "--lora-modules", "a=x"])[1])
    printed = capsys.readouterr().out
    # 2 layers * 16 * (3 * (160 + 72) + (72 + 96) + 2 * (208 + 72) + (72 + 104)) weights of 4 bytes
    assert "2 in a batch, of rank 16 at most" in printed and "up to 200.0 KiB" in printed
