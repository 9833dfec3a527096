"""Holds the bundles of bundles.py to their transformers models."""

import numpy as np
import torch

from ..checkpoints import random_ids
from ..images import noise, user
from ..oracle import assert_generates_as, assert_greedy
from .bundles import SHORT_LENGTH, VISION


def assert_completes_as(llm, model, tolerance):
    """One sequence stays within LongRoPE's short length. The other is past it, and fills more than a KV block."""
    prompts = [random_ids(SHORT_LENGTH - 5), random_ids(17, seed=1)]
    assert_generates_as(llm, model, prompts, new_tokens=2, tolerance=tolerance)


def assert_sees_as(server, model, tolerance):
    """The image is two tokens high and three wide, and needs no resizing."""
    image = noise(width=36, height=24)
    reply = server.ok(
        "/v1/chat/completions",
        messages=[user("A", image, "B")],
        temperature=0,
        max_tokens=2,
        ignore_eos=True,
        logprobs=True,
        return_token_ids=True,
    )
    prompt = [0, ord("A"), 3, 3, 3, 4, 3, 3, 3, 5, ord("B")]
    assert reply["prompt_token_ids"] == prompt

    normalised = (np.asarray(image) / 255 - VISION["mean"]) / VISION["std"]
    pixels = torch.tensor(normalised, dtype=torch.float32).permute(2, 0, 1)[None]

    def seeing(input_ids):
        return model(input_ids=input_ids, pixel_values=pixels, image_sizes=torch.tensor([[24, 36]]))

    (choice,) = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert_greedy(seeing, prompt, choice["token_ids"], logprobs, tolerance)
