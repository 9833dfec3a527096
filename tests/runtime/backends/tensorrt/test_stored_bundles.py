"""A TensorRT bundle of the first release, whose engine and kernels this one cannot load."""

import json
import os
import shutil

import msgspec
import pytest

pytest.importorskip("triton")

from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.bundle.bundle import Bundle, seal
from enginebox.runtime.resolve import resolve_bundle, with_matching_engine

from support.checkpoints import random_ids
from support.command import together
from support.oracle import assert_greedy

FIRST_FILES = ("manifest.json", "model.onnx", "model.weights", "tokenizer.json", "chat_template.jinja")
FIRST_ENGINE_KEYS = ("tensorrt_version", "gpu_arch", "max_tokens", "max_sequences")


@pytest.fixture
def stored(plug_in, tmp_path, monkeypatch):
    """The model, and its bundle with only the first release's files and keys."""
    made, folder = plug_in(checks_engines=True).model(), tmp_path / "stored"
    monkeypatch.setenv("ENGINEBOX_CACHE", str(tmp_path / "cache"))
    (folder / "kernels").mkdir(parents=True)
    for name in FIRST_FILES:
        shutil.copy(made.bundle / name, folder)
    for name in ("model.plan", "kernels/draw_tokens.cubin"):
        (folder / name).write_bytes(b"of no use to a later release")
    seal(folder, Bundle.read(folder).manifest)
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"]["manifest.json"]
    manifest["engine"] = {key: manifest["engine"][key] for key in FIRST_ENGINE_KEYS} | {"plugin_version": "1"}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return made.model, folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_is_rebuilt_once_for_all_and_left_as_it_is(stored, caplog):
    model, folder = stored
    before = contents(folder)
    first, second = together(resolve_bundle, [folder, folder])
    assert first == second and first.path != folder

    prompt = random_ids(5)
    with LLM(folder, max_num_seqs=1, kv_cache_tokens=32) as llm:
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
        (choice,) = llm.generate([prompt], params)[0].choices
    assert_greedy(model, prompt, choice.token_ids, [each.logprob for each in choice.logprobs], 0.03)
    assert caplog.text.count("Rebuilding it") == 1
    assert "without reference logits. If you export checkpoint again, a wrong engine is caught" in caplog.text
    assert contents(folder) == before


def test_two_fine_tunes_of_one_name_do_not_share_a_rebuilt_engine(stored, monkeypatch):
    monkeypatch.setattr("enginebox.runtime.bundle.bundle_cache.cached_bundle", lambda _, key, make: repr(key))
    first = Bundle.read(stored[1])
    files = dict(first.manifest.files)
    files["model.weights"] = msgspec.structs.replace(files["model.weights"], sha256="0" * 64)
    second = Bundle(first.path, msgspec.structs.replace(first.manifest, files=files))
    assert with_matching_engine(first) != with_matching_engine(second)


def test_without_the_exporters_libraries_the_error_says_what_to_do(stored, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.modules['onnx'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    with pytest.raises(EngineboxError, match=r"plugin version 1.*Python 3\.11.*enginebox export .*stored -o"):
        LLM(stored[1])
