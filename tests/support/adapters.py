"""LoRA adapters with random weights, written by PEFT, which is also their oracle."""

import copy
import warnings

import peft
import torch

from enginebox.runtime import SamplingParams

from .checkpoints import random_ids
from .oracle import assert_greedy


def save_adapter(folder, base, seed=0, dtype=torch.float32, safe_serialization=True, **settings):
    """Returns the adapted model in float32, with exactly the values that were stored. `base` is left as it is."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"):  # such as that it sets fan_in_fan_out for GPT-2
        model = peft.get_peft_model(copy.deepcopy(base), config)
        generator = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data = (torch.randn(weight.shape, generator=generator) / 8).to(dtype)
        model.save_pretrained(folder, safe_serialization, save_embedding_layers=False)
    return model.float().eval()


def assert_adapts_as(llm, models, length=20, new_tokens=3, tolerance=3e-4):
    """`models` has the oracle for each adapter's name, and for None. They all get the same prompt at once."""
    prompt = random_ids(length)
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, logprobs=0)
    results = llm.generate([prompt] * len(models), params, adapter=list(models))
    for model, result in zip(models.values(), results, strict=True):
        (choice,) = result.choices
        logprobs = [entry.logprob for entry in choice.logprobs]
        assert_greedy(model, prompt, choice.token_ids, logprobs, tolerance)
