"""Engines with room for LoRA adapters."""

import ml_dtypes
import numpy as np
import torch

from enginebox.export import export
from enginebox.runtime import LLM
from enginebox.runtime.backends.tensorrt.adapters import bfloat16_bits

from support.adapters import assert_adapts_as, save_adapter
from support.checkpoints import save_checkpoint


def test_three_adapters_take_turns_in_two_slots_under_cuda_graphs(machine, tmp_path, caplog):
    base = save_checkpoint(tmp_path, dtype=torch.float16, num_hidden_layers=1)
    targets = {"a": "all-linear", "b": "all-linear", "c": ["k_proj", "down_proj"]}
    models = {
        name: save_adapter(tmp_path / name, base, seed, torch.float16, r=8 - 3 * seed, target_modules=modules)
        for seed, (name, modules) in enumerate(targets.items())
    }
    room = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    bundle = export(tmp_path, tmp_path / "bundle", target=machine.target, **room)
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "max_model_len": 8, "kv_cache_tokens": 64}
    with LLM(bundle, lora_modules={name: tmp_path / name for name in models}, **room, **sizes) as llm:
        assert "CUDA graphs cannot be used" not in caplog.text
        assert_adapts_as(llm, {None: base, **models}, length=2, new_tokens=2, tolerance=0.03)


def test_bfloat16_is_rounded_to_the_nearest_and_ties_to_even():
    values = np.append(np.random.default_rng(0).normal(size=99), [1 + 2**-8, 1 + 3 * 2**-8]).astype(
        np.float32
    )
    assert np.array_equal(bfloat16_bits(values), values.astype(ml_dtypes.bfloat16).view(np.uint16))
