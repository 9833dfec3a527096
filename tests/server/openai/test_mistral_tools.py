"""Mistral's tool calls, whose markers are control tokens that a reply would otherwise hide."""

import pytest

from support.command import serving

pytest.importorskip("transformers")

TOOL = {"type": "function", "function": {"name": "clock", "parameters": {}}}
TOOL_CALLS = 9


@pytest.mark.parametrize("version", ["v3", "v11", "v13"])
def test_a_call_is_read_and_goes_back_as_mistral_common_writes_it(tmp_path, version):
    from enginebox.export import export

    from support.images import official_prompt, save_mistral3

    save_mistral3(tmp_path, version=version)
    with serving(export(tmp_path, tmp_path / "bundle", language_model_only=True)) as server:
        strict = {**TOOL, "function": {**TOOL["function"], "strict": True}}
        eager = {"logit_bias": {TOOL_CALLS: 100}, "parallel_tool_calls": False, "return_token_ids": True}
        (choice,) = server.chat("Time?", tools=[strict], **eager)["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert choice["token_ids"][0] == TOOL_CALLS and choice["finish_reason"] == "tool_calls"
        assert call["function"] == {"name": "clock", "arguments": "{}"}

        history = [
            {"role": "user", "content": "Time?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": '{"hour":9}'},
        ]
        assert server.ok("/tokenize", messages=history)["tokens"] == official_prompt(tmp_path, history).tokens
