"""Quantised engines on the backend, and engines side by side in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

pytest.importorskip("triton")

from enginebox.export import export
from enginebox.runtime import LLM
from enginebox.trt_plugins.host import Mailbox
from enginebox.trt_plugins.paged_attention import PagedAttention

from support.checkpoints import random_ids, save_checkpoint
from support.command import serving
from support.images import assert_sees_as, noise, save_mistral3, user
from support.oracle import assert_generates_as
from support.quantised import quantising_activations, save_compressed

SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "kv_cache_tokens": 32}


def exported(machine, folder, preset, **changes):
    model = save_checkpoint(folder, hidden_size=96, intermediate_size=64)
    save_compressed(folder, preset, model, **changes)
    return model, export(folder, folder / "bundle", target=machine.target)


def test_fp8_activations(machine, tmp_path):
    if machine.arch in ("sm80", "sm86", "sm87"):
        pytest.skip(f"{machine.arch} has no FP8")
    model, bundle = exported(machine, tmp_path, "FP8_DYNAMIC")
    with LLM(bundle, **SMALL) as llm, quantising_activations(model):
        assert_generates_as(llm, model, [random_ids(5)], new_tokens=3, tolerance=0.4)


def test_two_engines_with_packed_products_step_at_once(machine, tmp_path, monkeypatch):
    """One thread answers a whole request, through graphs, while the other is between two layers of a step."""
    model, bundle = exported(machine, tmp_path, "W4A16_ASYM", group_size=32)
    enqueue = PagedAttention.enqueue

    def answer(llm, seed):
        assert_generates_as(llm, model, [random_ids(3, seed)], new_tokens=2, tolerance=0.03)

    with (
        LLM(bundle, enforce_eager=True, **SMALL) as first,
        LLM(bundle, **SMALL) as second,
        ThreadPoolExecutor(1) as other_thread,
    ):
        layers_run, interruptions = [], []

        def interrupted(attention, layer, *arguments):
            if threading.current_thread() is threading.main_thread():
                layers_run.append(layer.layer)
                if not interruptions:
                    interruptions.append(other_thread.submit(answer, second, seed=2))
                    wait(interruptions)
            enqueue(attention, layer, *arguments)

        monkeypatch.setattr(PagedAttention, "enqueue", interrupted)
        answer(first, seed=1)
        interruptions[0].result()
    # The tokens alone would not show a step that lost its pool, since a failed step is tried again.
    assert layers_run[:2] == [0, 1]
    assert not machine.driver or machine.driver.launched["packed_product"]


def test_a_failure_reaches_its_own_thread_or_else_any():
    mailbox = Mailbox()
    mailbox.claim()
    mailbox.post("ours")
    worker = threading.Thread(target=mailbox.post, args=["a worker's"])
    worker.start()
    worker.join()
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(mailbox.collect).result() == ["a worker's"]
    assert mailbox.collect() == ["ours"] and mailbox.collect() == []


def test_a_vision_tower_with_packed_products(machine, tmp_path):
    plain = ["embed", "lm_head", "language_model", "down_proj"]
    model = save_compressed(tmp_path, "NVFP4A16", save_mistral3(tmp_path), ignore=plain)
    bundle = export(tmp_path, tmp_path / "bundle", target=machine.target)
    flags = "--max-num-seqs", 1, "--max-num-batched-tokens", 16, "--kv-cache-tokens", 64, "--enforce-eager"
    with serving(bundle, *flags) as server:
        assert_sees_as(server, model, tmp_path, [user(noise(20, 12))], tolerance=0.05)
