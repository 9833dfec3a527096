"""Compares our output with that of transformers."""

import numpy as np
import torch

from enginebox.export import export
from enginebox.runtime import LLM, SamplingParams

from .checkpoints import random_ids


@torch.no_grad()
def reference_logprobs(model, token_ids):
    """[len(token_ids), vocabulary]: row i is the distribution of the token after token i."""
    return model(input_ids=torch.tensor([token_ids])).logits[0].float().log_softmax(-1).numpy()


def assert_greedy(model, prompt, token_ids, logprobs, tolerance):
    """Each token is the reference's best, near ties aside, and has the reference's logprob."""
    expected = reference_logprobs(model, prompt + token_ids[:-1])[len(prompt) - 1 :]
    chosen = expected[np.arange(len(token_ids)), token_ids]
    np.testing.assert_allclose(chosen, expected.max(-1), rtol=0, atol=tolerance)
    np.testing.assert_allclose(logprobs, chosen, rtol=0, atol=tolerance)


def assert_generates_as(llm, model, prompts, new_tokens=8, tolerance=2e-4):
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, logprobs=0)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        (choice,) = result.choices
        assert len(choice.token_ids) == new_tokens
        assert_greedy(
            model, prompt, choice.token_ids, [entry.logprob for entry in choice.logprobs], tolerance
        )


def assert_exports_as(checkpoint, model, **options):
    """Exports beside the checkpoint's files, and returns the bundle."""
    bundle = export(checkpoint, checkpoint / "bundle", **options)
    with LLM(bundle) as llm:
        assert_generates_as(llm, model, [random_ids(50)], new_tokens=4)
    return bundle
