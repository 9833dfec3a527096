import hashlib
import json
import os
import shutil

import pytest

from enginebox.runtime import LLM, EngineboxError, SamplingParams
from enginebox.runtime.bundle import digests
from enginebox.runtime.bundle.bundle import CHAT_TEMPLATE, GRAPH, MANIFEST, TOKENIZER, WEIGHTS, Bundle
from enginebox.runtime.bundle.manifest import FORMAT_VERSION

from support.command import assert_refused, run, wait_for


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that get hashed, with every file counted as a large one."""
    names, hash_in_pieces = [], digests._hash_in_pieces

    def spy(path, size):
        names.append(path.name)
        return hash_in_pieces(path, size)

    monkeypatch.setattr(digests, "_REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(digests, "_hash_in_pieces", spy)
    return names


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def replace_with_folder(file):
    file.unlink()
    file.mkdir()


def edit_manifest(bundle, **changes):
    (bundle / MANIFEST).write_text(json.dumps(json.loads((bundle / MANIFEST).read_text()) | changes))


def answer(bundle):
    with LLM(bundle, kv_cache_tokens=256, threads=1) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        return llm.chat([{"role": "user", "content": "hello"}], params).choices[0].token_ids


DAMAGE = {
    "missing": os.unlink,
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "one bit wrong": flip_a_bit,
    "a folder": replace_with_folder,
}


def test_the_manifest_lists_every_other_file(bundle):
    files = {path.name: path.stat().st_size for path in bundle.iterdir() if path.name != MANIFEST}
    assert {name: record.size for name, record in Bundle.open(bundle).manifest.files.items()} == files


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [GRAPH, WEIGHTS, TOKENIZER, CHAT_TEMPLATE])
def test_damage_is_refused_by_file_name(bundle, name, damage):
    DAMAGE[damage](bundle / name)
    with pytest.raises(EngineboxError, match=f"damaged: {name} .*enginebox export"):
        Bundle.open(bundle)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe{", b'{"format_version": 1}', None])
def test_a_damaged_manifest_is_refused_by_name(bundle, content):
    (bundle / MANIFEST).unlink()
    if content is not None:
        (bundle / MANIFEST).write_bytes(content)
    with pytest.raises(EngineboxError, match=MANIFEST):
        Bundle.open(bundle)


def test_serve_reports_damage_without_a_traceback(bundle):
    flip_a_bit(bundle / WEIGHTS)
    assert_refused(run("serve", bundle, "--port", 0), WEIGHTS, "damaged")


def test_a_newer_format_is_refused_whatever_else_it_changed(bundle):
    edit_manifest(bundle, format_version=FORMAT_VERSION + 1, geometry="something new")
    with pytest.raises(EngineboxError, match=f"format {FORMAT_VERSION + 1}.*Upgrade enginebox"):
        Bundle.open(bundle)


def test_a_moved_bundle_answers_alike_and_is_not_written_to(bundle, tmp_path, monkeypatch):
    expected = answer(bundle)
    moved = bundle.rename(tmp_path / "a new näme")
    before = {path: path.stat().st_mtime_ns for path in [moved, *moved.iterdir()]}
    monkeypatch.chdir(tmp_path)

    assert answer(moved.name) == expected
    assert {path: path.stat().st_mtime_ns for path in [moved, *moved.iterdir()]} == before


def test_a_bundle_holds_no_path_of_the_machine_that_made_it(tiny_bundle):
    for name in (GRAPH, TOKENIZER):
        assert os.fsencode(tiny_bundle.parent) not in (tiny_bundle / name).read_bytes()


def test_a_large_file_s_digest_is_the_sha_256_of_all_of_it(tmp_path):
    content = bytes(digests._REMEMBER_FROM_BYTES) + b"the last piece"
    (tmp_path / "large").write_bytes(content)
    for _ in ("computed", "remembered"):
        assert digests.file_digest(tmp_path / "large") == hashlib.sha256(content).hexdigest()


def test_weights_are_hashed_once_even_across_a_move(bundle, tmp_path, hashed):
    Bundle.open(bundle)
    Bundle.open(bundle.rename(tmp_path / "moved"))
    assert hashed.count(WEIGHTS) == 1


def test_a_remembered_hash_does_not_hide_a_change_that_keeps_the_modification_time(bundle, hashed):
    Bundle.open(bundle)
    status = (bundle / WEIGHTS).stat()
    flip_a_bit(bundle / WEIGHTS)

    def restore_times():
        os.utime(bundle / WEIGHTS, ns=(status.st_atime_ns, status.st_mtime_ns))
        return (bundle / WEIGHTS).stat().st_ctime_ns != status.st_ctime_ns  # the file clock is coarse

    wait_for(restore_times)
    with pytest.raises(EngineboxError, match=WEIGHTS):
        Bundle.open(bundle)
