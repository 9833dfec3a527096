"""The Python API on a real bundle, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from enginebox.export import export
from enginebox.runtime import LLM, EngineboxError, RequestError, SamplingParams
from enginebox.runtime.sampling.draws import Draw
from enginebox.runtime.sampling.host_draws import sample_token

from support.checkpoints import EOS, random_ids, save_checkpoint
from support.oracle import reference_logprobs


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama.bundle, threads=1) as loaded:
        yield loaded


def reference_outputs(model, prompt, stops=(EOS,), **options):
    made = model.generate(torch.tensor([prompt]), do_sample=False, eos_token_id=list(stops), **options)
    outputs = [row[len(prompt) :] for row in made.tolist()]
    ends = [next((at + 1 for at, token in enumerate(row) if token in stops), len(row)) for row in outputs]
    return [row[:end] for row, end in zip(outputs, ends, strict=True)]


@pytest.mark.parametrize(
    ("width", "length_penalty"), [(1, 1.0), (2, 1.0), (3, 0.0), (4, 2.0), (5, -0.5), (8, 1.0), (13, 0.6)]
)
def test_beam_search_equals_transformers_also_under_preemption(tiny_llama, width, length_penalty):
    stops = [EOS, *range(100, 112)]  # many, so that beams end at different lengths
    prompts = [random_ids(length, seed=length) for length in (3, 17, 30, 33)]
    params = SamplingParams(
        max_tokens=24, n=width, use_beam_search=True, length_penalty=length_penalty, stop_token_ids=stops
    )
    with LLM(tiny_llama.bundle, kv_cache_tokens=32 + 48 * width, threads=1) as cramped:
        results = cramped.generate(prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        beams = {"num_beams": width, "num_return_sequences": width, "length_penalty": length_penalty}
        expected = reference_outputs(tiny_llama.model, prompt, stops, max_new_tokens=24, **beams)
        assert [choice.token_ids for choice in result.choices] == expected


@pytest.mark.parametrize("width", [1, 4])
def test_repetition_penalty_and_min_tokens_equal_transformers(llm, tiny_llama, width):
    prompt, stops = random_ids(20), [EOS, *range(100, 160)]
    shared = {"repetition_penalty": 1.7}
    beams = {"use_beam_search": True, "best_of": width} if width > 1 else {}
    params = SamplingParams(
        max_tokens=30, min_tokens=12, temperature=0, stop_token_ids=stops, **shared, **beams
    )
    expected = reference_outputs(
        tiny_llama.model, prompt, stops, max_new_tokens=30, min_new_tokens=12, num_beams=width, **shared
    )
    assert [choice.token_ids for choice in llm.generate([prompt], params)[0].choices] == expected


def test_presence_frequency_and_bias_follow_openai_s_formula(llm, tiny_llama):
    prompt = random_ids(9)
    bias = {7: 3.0, 8: 3.5}
    params = SamplingParams(
        max_tokens=30,
        temperature=0,
        ignore_eos=True,
        presence_penalty=0.4,
        frequency_penalty=0.3,
        logit_bias=bias,
    )
    made = llm.generate([prompt], params)[0].choices[0].token_ids
    for index, scores in enumerate(
        reference_logprobs(tiny_llama.model, prompt + made[:-1])[len(prompt) - 1 :]
    ):
        counts = np.bincount(made[:index], minlength=len(scores))
        scores = scores - 0.4 * (counts > 0) - 0.3 * counts
        scores[list(bias)] += list(bias.values())
        assert made[index] == scores.argmax()
    assert len(set(made)) < len(made)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 1, 0), (7, 1, 0), (0, 0.6, 0), (40, 0.9, 0.1)])
def test_draws_have_the_distribution_that_transformers_samples_from(top_k, top_p, min_p):
    logits = np.random.default_rng(0).normal(0, 1.5, 1500).astype(np.float32)
    warpers = [transformers.TemperatureLogitsWarper(0.9)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = (
        transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)[None])[0].softmax(-1).numpy()
    )

    uniforms = (np.arange(2000) + 0.5) / 2000
    draws = [Draw(top_k=top_k, temperature=0.9, top_p=top_p, min_p=min_p, uniform=each) for each in uniforms]
    shares = np.bincount([sample_token(logits, draw) for draw in draws], minlength=len(logits)) / len(draws)
    np.testing.assert_allclose(shares, expected, atol=1.01 / len(draws))
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("batch_slots", [1, 5, 256])
def test_prompt_logprobs_equal_transformers_with_a_warm_cache_too(tiny_llama, batch_slots):
    prompt = random_ids(70)
    expected = reference_logprobs(tiny_llama.model, prompt)[:-1]
    with LLM(tiny_llama.bundle, max_num_seqs=batch_slots, threads=1) as llm:
        for _ in range(2):
            (choice,) = llm.generate([prompt], SamplingParams(echo=True, logprobs=2, max_tokens=0))[0].choices
            first, *rest = choice.logprobs
            assert first.logprob is None and choice.token_ids == [] and choice.finish_reason == "length"
            np.testing.assert_allclose(
                [entry.logprob for entry in rest], expected[range(69), prompt[1:]], atol=2e-4
            )
            assert [entry.top[0].token_id for entry in rest] == expected.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        ("llama", torch.float32),
        ("llama", torch.bfloat16),
        ("gemma3_text", torch.bfloat16),
        ("qwen3_5_text", torch.bfloat16),
        ("glm4_moe", torch.bfloat16),
    ],
)
def test_output_is_bit_identical_however_it_is_computed(tmp_path, variant, dtype):
    save_checkpoint(tmp_path / "checkpoint", variant, dtype=dtype)
    bundle = export(tmp_path / "checkpoint", tmp_path / "bundle")
    prompt = random_ids(25) * 4
    crowd = [random_ids(5 + 11 * index, index + 1) for index in range(12)]
    params = SamplingParams(max_tokens=40, temperature=0.3, seed=3, ignore_eos=True, logprobs=3)

    def outputs(**options):
        with LLM(bundle, **options) as llm:
            yield llm.generate([*crowd[:5], prompt, *crowd[5:]], params)[5]
            yield llm.generate([prompt], params)[0]  # now from the prefix cache

    with LLM(bundle, threads=1) as llm:
        (alone,) = llm.generate([prompt], params)
    for options in (
        {"threads": 2},
        {"max_num_batched_tokens": 7},
        {"kv_cache_tokens": 256},
        {"speculative_tokens": 5},
    ):
        assert list(outputs(**{"threads": 1, **options})) == [alone, alone], options


def test_a_stream_adds_up_to_the_whole_and_closing_it_ends_the_request(llm):
    params = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, echo=True)
    (whole,) = llm.generate("The boats", params)
    assert whole.text.startswith("The boats")
    assert "".join(piece.text for piece in llm.stream("The boats", params)) == whole.text

    stream = llm.stream("The boats", SamplingParams(ignore_eos=True))
    next(stream)
    stream.close()
    llm.generate("The", SamplingParams(max_tokens=1))
    assert llm._engine.load().kv_cache_usage == 0


def test_a_call_that_is_interrupted_leaves_nothing_behind(llm, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    params = SamplingParams(max_tokens=3, temperature=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._backend, "run", interrupt)
        llm.generate("The boats", params)
    assert llm.generate("The boats", params) == llm.generate("The boats", params)
    assert llm._engine.load().kv_cache_usage == 0


def test_structured_outputs_work_without_http(llm):
    params = SamplingParams(n=3, seed=0, structured_outputs={"json": {"enum": [[1], {"a": None}]}})
    for choice in llm.chat([{"role": "user", "content": "Hi"}], params).choices:
        assert json.loads(choice.text) in ([1], {"a": None})
    with pytest.raises(RequestError, match="regex"):
        llm.generate("Hi", SamplingParams(structured_outputs={"regex": "("}))


def test_a_closed_llm_says_so(tiny_llama):
    llm = LLM(tiny_llama.bundle)
    llm.close()
    with pytest.raises(EngineboxError, match="closed"):
        llm.generate("Hi")


def test_a_grammar_works_with_added_tokens_and_ones_that_the_model_lacks(tmp_path):
    save_checkpoint(tmp_path, vocab_size=401)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<think>", "<beyond>"])
    tokenizer.save_pretrained(tmp_path)
    params = SamplingParams(structured_outputs={"choice": ["<think><beyond>"]}, logit_bias={400: 100})
    with LLM(export(tmp_path, tmp_path / "bundle"), threads=1) as llm:
        (choice,) = llm.generate("Hi", params)[0].choices
    assert (choice.token_ids[0], choice.text, choice.finish_reason) == (400, "<think><beyond>", "stop")
