"""`enginebox doctor --self-test` with no GPU. tests/runtime/backends/tensorrt/test_first_load.py has it with one."""

import os
import re

import pytest

from support.command import assert_refused, run


@pytest.fixture
def self_test(tmp_path):
    def run_with(startup_code):
        """`startup_code` runs first in every process."""
        for name in ("site", "tmp", "home"):
            (tmp_path / name).mkdir()
        (tmp_path / "site/sitecustomize.py").write_text(startup_code)
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site"), os.getenv("PYTHONPATH")])),
            "CUDA_VISIBLE_DEVICES": "",
            "HOME": str(tmp_path / "home"),
            "TMPDIR": str(tmp_path / "tmp"),
            "ENGINEBOX_CACHE": "~/cache",
            "ENGINEBOX_API_KEY": "hunter2",
            "HF_HUB_OFFLINE": "1",
        }
        return run("doctor", "--self-test", env=environment)

    return run_with


def test_it_passes_without_torch_and_leaves_and_reveals_nothing(self_test, tmp_path):
    result = self_test("import sys; sys.modules['torch'] = None")
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (
        "on Python 3",
        "Cache +~/cache",
        "build +ok.* for cpu",
        "check +ok",
        "generate +ok",
        "passed",
    ):
        assert re.search(line, result.stdout), result.stdout
    assert "hunter2" not in result.stdout and str(tmp_path) not in result.stdout
    assert not (tmp_path / "home/cache").exists() and not list(tmp_path.glob("tmp/enginebox*"))


def test_a_step_that_crashes_is_a_line_of_the_report(self_test):
    result = self_test("import os, sys\nif 'build' in sys.argv: os._exit(139)")
    assert_refused(
        result, "build     FAILED: The step crashed with status 139", "check     not run", "'build'"
    )
