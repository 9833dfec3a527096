"""What happens to a bundle's files after the start never changes a reply."""

import os
import shutil

import pytest

from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.backends.cpu import session, weights
from enginebox.runtime.bundle.bundle import WEIGHTS

from support.command import serving


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.fixture(params=["borrowing", "copying"])
def any_onnx_runtime(request, monkeypatch):
    """Versions before 1.32 take the second path."""
    if request.param == "copying":
        monkeypatch.setattr(session, "_BORROWS_MEMORY", False)


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(weights, "available_memory", lambda: 0)


def overwrite(file):
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))


def replace(file):
    file.unlink()
    file.write_bytes(b"another")


def loaded(bundle):
    return LLM(bundle, kv_cache_tokens=256, threads=1, enable_prefix_caching=False)


def answer(llm):
    return llm.generate([[5, 6, 7]], SamplingParams(max_tokens=4, temperature=0, logprobs=1))


@pytest.mark.skipif(not session._TAKES_MEMORY, reason="this ONNX Runtime always maps the file")
@pytest.mark.parametrize("change", [overwrite, replace, lambda file: os.truncate(file, 0)])
def test_copied_weights_outlast_any_change(bundle, any_onnx_runtime, change, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 100_001)
    with loaded(bundle) as llm:
        before = answer(llm)
        change(bundle / WEIGHTS)
        assert answer(llm) == before


def test_mapped_weights_may_be_replaced(bundle, any_onnx_runtime, short_of_memory):
    with loaded(bundle) as llm:
        before = answer(llm)
        replace(bundle / WEIGHTS)
        assert answer(llm) == before


def test_mapped_weights_that_are_overwritten_stop_the_engine(bundle, any_onnx_runtime, short_of_memory):
    with loaded(bundle) as llm:
        overwrite(bundle / WEIGHTS)
        with pytest.raises(EngineboxError, match=f"{WEIGHTS} was written to"):
            answer(llm)


@pytest.mark.parametrize("memory", [0, 1 << 40])
def test_every_file_may_be_a_link(bundle, tmp_path, monkeypatch, any_onnx_runtime, memory):
    """As in a Hugging Face cache."""
    monkeypatch.setattr(weights, "available_memory", lambda: memory)
    with loaded(bundle) as llm:
        expected = answer(llm)
    for number, file in enumerate(list(bundle.iterdir())):
        (tmp_path / str(number)).mkdir()
        file.symlink_to(file.rename(tmp_path / str(number) / "blob"))
    with loaded(bundle) as llm:
        assert answer(llm) == expected


def test_a_server_needs_no_file_once_it_has_started(bundle):
    pytest.importorskip("llguidance")
    with serving(bundle, "--threads", 1, "--kv-cache-tokens", 256) as server:
        for file in bundle.iterdir():
            overwrite(file)
        shutil.rmtree(bundle)
        reply = server.chat("A typed <|end|>", structured_outputs={"choice": ["yes"]}, max_tokens=9)
        assert reply["choices"][0]["message"]["content"] == "yes"
