"""A checkpoint in place of a bundle, and the child process that exports it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from enginebox.cli.models.bundles import runnable_bundle
from enginebox.cli.settings.fields import Settings
from enginebox.runtime import EngineboxError
from enginebox.runtime.resolve import resolve_bundle
from enginebox.runtime.util.child_call import call_in_child


def test_a_bundle_is_opened_with_no_child(tiny_bundle, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert resolve_bundle(tiny_bundle).path == tiny_bundle


def test_a_checkpoint_is_exported_into_the_cache_that_serve_uses(tiny_llama, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ENGINEBOX_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    bundle = resolve_bundle(tiny_llama.checkpoint)
    said = capfd.readouterr()
    assert "Exporting checkpoint for the cpu target" in said.err and not said.out
    assert bundle.path.parent == tmp_path / "bundles"
    assert runnable_bundle(Settings(model=str(tiny_llama.checkpoint), target="cpu")) == bundle


def test_a_path_object_is_never_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(EngineboxError, match=f"There is no folder '{tmp_path}/owner/name'"):
        resolve_bundle(Path("owner/name"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            f"os.kill(os.getpid(), {signal.SIGKILL:d})",
            "The work was killed, most likely for lack of host memory",
        ),
        ("os._exit(3)", "The work crashed with status 3"),
        ("1 / 0", "The work failed: ZeroDivisionError"),
    ],
)
def test_a_child_that_fails_becomes_a_message(tmp_path, monkeypatch, body, message):
    (tmp_path / "failing.py").write_text(f"import os\ndef work(): {body}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineboxError, match=message):
        call_in_child("The work", "failing:work")


def test_an_interrupted_parent_lets_its_child_clean_up(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, signal, tempfile, time\n"
        "def work():\n"
        "    with tempfile.TemporaryDirectory(dir='.', prefix='partial'):\n"
        "        os.kill(os.getppid(), signal.SIGINT)\n"
        "        time.sleep(60)\n"
    )
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from enginebox.runtime.util.child_call import call_in_child; call_in_child('The work', 'slow:work')"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "KeyboardInterrupt" in result.stderr
    assert not [name for name in os.listdir(tmp_path) if name.startswith("partial")]
