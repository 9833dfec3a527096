"""The default KV cache is int16 only where that is safe."""

import contextlib

import numpy as np
import pytest
import torch

from enginebox.export import export
from enginebox.runtime.backends import open_backend
from enginebox.runtime.backends.cpu.backend import CpuBackend
from enginebox.runtime.backends.cpu.cache_precision import safe_cache_dtype
from enginebox.runtime.backends.step import step_over
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.options import EngineOptions
from enginebox.runtime.sampling.host_draws import log_total

from support.checkpoints import random_ids, save_checkpoint
from support.oracle import reference_logprobs


def exported(folder, outlier=0.0, **options):
    """Every key has `outlier` added to one element, which softmax cancels but rounding does not."""
    model = save_checkpoint(folder / "checkpoint", "gpt2", torch.float16)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_attn.bias[model.config.n_embd] += outlier
    model.to(torch.float16).save_pretrained(folder / "checkpoint")
    return model.float(), export(folder / "checkpoint", folder / "bundle", **options)


def opened(bundle, **options):
    return contextlib.closing(open_backend(Bundle.open(bundle), EngineOptions(kv_cache_tokens=64, **options)))


def test_a_model_with_outliers_gets_float32_unless_int16_is_asked_for(tmp_path):
    model, bundle = exported(tmp_path, outlier=8000)
    prompt = random_ids(50)
    expected, errors = reference_logprobs(model, prompt), {}
    for dtype in ("auto", "int16"):
        with opened(bundle, kv_cache_dtype=dtype) as backend:
            logits = backend.run(step_over(prompt, 0, len(prompt)))
            rows = np.stack([logits.row(row) - log_total(logits.row(row)) for row in range(len(prompt))])
            errors[dtype] = np.abs(rows - expected).max()
    assert errors["auto"] < 0.02 and errors["int16"] > 0.1


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_other_models_keep_int16_and_are_tried_only_once(tmp_path, monkeypatch, quantize):
    _, bundle = exported(tmp_path, quantize=quantize)
    for _ in range(2):
        with opened(bundle) as backend:
            assert backend.pools.kv.dtype == np.int16
        monkeypatch.setattr(CpuBackend, "_run_trial", lambda *_: pytest.fail("it was tried again"))


@pytest.mark.parametrize(("changed_tokens", "expected"), [(3, "int16"), (32, "float32")])
def test_a_few_tokens_that_go_to_other_experts_do_not_count(tmp_path, monkeypatch, changed_tokens, expected):
    monkeypatch.setenv("ENGINEBOX_CACHE", str(tmp_path / "cache"))
    save_checkpoint(tmp_path, "mixtral")

    def run(step, dtype):
        logits = np.zeros((len(step.token_ids), 2), np.float32)
        logits[:changed_tokens, 0] = dtype == "int16"
        return logits

    assert safe_cache_dtype(Bundle.open(export(tmp_path, tmp_path / "bundle")), run) == expected
