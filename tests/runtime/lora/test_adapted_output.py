"""With an adapter, our output is PEFT's."""

import pytest
import torch
import transformers

from enginebox.export import export
from enginebox.runtime import LLM, RequestError, SamplingParams

from support.adapters import assert_adapts_as, save_adapter
from support.checkpoints import random_ids, save_checkpoint
from support.encoders import TEXTS, assert_close, save_encoder
from support.quantised import QUANTISED
from support.variants import VARIANTS

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=2)


def loaded(bundle, folders, **options):
    return LLM(bundle, enable_lora=True, lora_modules=folders, kv_cache_tokens=512, threads=2, **options)


def assert_follows_peft(folder, model, tolerance=3e-4, target_modules="all-linear", **options):
    adapted = save_adapter(folder / "adapter", model, target_modules=target_modules)
    bundle = export(folder, folder / "bundle", enable_lora=True, **options)
    with loaded(bundle, {"a": folder / "adapter"}) as llm:
        assert_adapts_as(llm, {None: model, "a": adapted}, tolerance=tolerance)


def test_more_adapters_than_fit_a_batch_and_again_from_the_prefix_cache(adapted):
    with loaded(adapted.bundle, adapted.folders) as llm:
        for _ in range(2):
            assert_adapts_as(llm, adapted.models, length=40)


def test_the_batch_and_the_room_change_no_bit(adapted, tiny_bundle):
    prompts, names = [random_ids(9 + 7 * seed, seed) for seed in range(4)], list(adapted.models)
    with loaded(adapted.bundle, adapted.folders, enable_prefix_caching=False) as llm:
        together = llm.generate(prompts, PARAMS, adapter=names)
        assert together == [
            llm.generate([each], PARAMS, adapter=name)[0] for each, name in zip(prompts, names, strict=True)
        ]
    with LLM(tiny_bundle) as llm:
        assert llm.generate(prompts[:1], PARAMS) == together[:1]


def test_chat_and_stream_take_an_adapter_and_refuse_an_unknown_one(adapted):
    messages = [{"role": "user", "content": "Hi"}]
    with loaded(adapted.bundle, {"a": adapted.folders["patterns"]}) as llm:
        plain, changed = llm.chat([messages] * 2, PARAMS, adapter=[None, "a"])
        pieces = llm.stream(changed.prompt_token_ids, PARAMS, adapter="a")
        streamed = [token for piece in pieces for token in piece.token_ids]
        assert streamed == changed.choices[0].token_ids != plain.choices[0].token_ids
        with pytest.raises(RequestError, match=r"no adapter 'b'\. lora_modules has: a"):
            llm.stream("Hi", adapter="b")
        with pytest.raises(RequestError, match="2 prompts but 1 adapters"):
            llm.generate(["Hi", "Ho"], adapter=["a"])


# Each stores its modules in a way of its own: transposed, fused by head, with gates, or outside the layers.
@pytest.mark.parametrize("variant", ["gpt2", "gpt_neox", "qwen3_5_text", "gemma4_text", "opt-350m"])
def test_families(tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    assert_follows_peft(tmp_path, save_checkpoint(tmp_path, model_type, **changes))


def test_a_mixture_takes_one_for_attention_and_its_shared_expert(tmp_path):
    modules = [f"model.layers.1.{name}_proj" for name in ("self_attn.q", "mlp.shared_experts.up")]
    assert_follows_peft(tmp_path, save_checkpoint(tmp_path, "glm4_moe"), target_modules=modules)
    assert b"shared_experts" in (tmp_path / "adapter/adapter_model.safetensors").read_bytes()


def test_ranks_of_a_checkpoint_in_act_order(tmp_path):
    model = QUANTISED["gptq-v2-act-order"](tmp_path)
    assert_follows_peft(tmp_path, model, dtype="float32", tensor_parallel_size=2)


@torch.no_grad()
def test_an_embedder(tmp_path):
    model = transformers.AutoModel.from_pretrained(save_encoder(tmp_path))
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0], return_tensors="pt")
    states = save_adapter(tmp_path / "adapter", model)(**inputs).last_hidden_state[0]
    bundle = export(tmp_path, tmp_path / "bundle", dtype="float32", enable_lora=True)
    with loaded(bundle, {"a": tmp_path / "adapter"}) as llm:
        (result,) = llm.embed(TEXTS[0], normalize=False, adapter="a")
    assert_close(result.embedding, states.mean(0))
