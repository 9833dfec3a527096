"""What cannot be served is refused before any download or export."""

import errno
import os

import pytest

from enginebox.cli.models.bundles import runnable_bundle
from enginebox.cli.settings.fields import Settings
from enginebox.cli.settings.sources import load_settings
from enginebox.export.checkpoint.locate import locate
from enginebox.runtime.bundle.bundle import is_bundle
from enginebox.runtime.errors import EngineboxError


@pytest.mark.parametrize("model", ["~nouser/x", "/" + "x" * 300])
def test_a_path_that_cannot_exist(model):
    with pytest.raises(EngineboxError, match="There is no folder"):
        runnable_bundle(Settings(model, target="cpu"))
    with pytest.raises(EngineboxError, match="There is no folder"):
        locate(model)


def test_a_config_in_the_home_of_no_user():
    with pytest.raises(EngineboxError, match="nouser"):
        load_settings("~nouser/x.yaml")


def test_an_unreadable_folder(tmp_path, monkeypatch):
    def denied(*_):  # permissions alone would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(EngineboxError, match="Check its permissions"):
        patch.setattr(os, "stat", denied)
        is_bundle(tmp_path)


@pytest.mark.parametrize(
    "name, value", [("kv_cache_dtype", "fp8"), ("max_model_len", 10**6), ("tensor_parallel_size", 5)]
)
def test_a_setting_is_refused_though_the_weights_could_not_be_exported(tmp_path, name, value):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(EngineboxError, match=f"--{name.replace('_', '-')}"):
        runnable_bundle(Settings(str(tmp_path), target="cpu", **{name: value}))
