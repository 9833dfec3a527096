"""`enginebox cache`"""

import os
import shutil

import pytest

from enginebox.cli.arguments import command_module, parse
from enginebox.export.atomic_folder import staged
from enginebox.runtime import EngineboxError
from enginebox.runtime.bundle.bundle_cache import cached_bundle, cached_bundles_folder

from support.command import serving


@pytest.fixture
def cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENGINEBOX_CACHE", str(tmp_path))

    def run(*words):
        command, arguments = parse(["cache", *words])
        command_module(command).run(arguments)
        return capsys.readouterr().out

    return run


@pytest.fixture
def cached(tiny_bundle):
    return lambda name: cached_bundle(name, name, lambda folder: shutil.copytree(tiny_bundle, folder)).path


def test_an_empty_cache(cache):
    assert cache("list").startswith("0 bundles") and cache("prune").startswith("Removed 0 bundles")


def test_prune_spares_a_bundle_until_its_server_has_gone(cache, cached):
    busy, idle = cached("busy"), cached("idle")
    with serving(busy) as server:
        states = {line.split()[0]: line.endswith("in use") for line in cache("list").splitlines()[1:-1]}
        assert states == {busy.name: True, idle.name: False}
        assert "Would remove 1 bundle" in cache("prune", "--dry-run") and idle.exists()
        assert f"Kept {busy.name}" in cache("prune") and not idle.exists()
        server.complete("Hi", max_tokens=1)
    cache("prune")
    assert not busy.exists()


def test_prune_by_age_and_by_name(cache, cached):
    old, restarted, new = map(cached, ["old", "restarted", "new"])
    for folder in (old, restarted):
        os.utime(folder, (0, 0))
    os.utime(new)
    cached("restarted")
    cache("prune", "--older-than", "30")
    assert [folder.exists() for folder in (old, restarted, new)] == [False, True, True]
    with pytest.raises(EngineboxError, match="has no nothing"):
        cache("prune", new.name, "nothing")
    cache("prune", new.name)
    assert restarted.exists() and not new.exists()


def test_prune_removes_wrecks_but_no_running_export_and_nothing_of_the_users(cache, cached, tiny_bundle):
    damaged = cached("damaged")
    (damaged / "manifest.json").unlink()
    abandoned = damaged.with_name(f".{damaged.name}.partial-0a")
    abandoned.mkdir()
    own = shutil.copytree(tiny_bundle, cached_bundles_folder() / "mine")
    link = own.with_name(f"link-{'0' * 20}")
    link.symlink_to(own)
    with staged(own.with_name(f"new-{'0' * 20}")) as exporting:
        cache("prune")
        assert exporting.exists() and (link / "manifest.json").exists()
    assert not damaged.exists() and not abandoned.exists()
