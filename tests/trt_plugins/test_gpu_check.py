"""Few machines can run the script that checks a GPU, so it must at least keep working on the doubles."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"
HIDDEN = ["onnx", "onnxruntime", "pytest", "tokenizers", "transformers"]


def test_dry_run_without_the_libraries_of_export_and_serving(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, SCRIPT, "--dry-run"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": passed") == 11 and "Whole models: NOT RUN" in result.stdout
    assert re.search(r"\| decode .*%", result.stdout) and "| prefill" in result.stdout
    assert "int4-128 products: passed" in result.stdout and re.search(r"\| int4-128 .*%", result.stdout)
    assert "float16 experts: passed" in result.stdout and re.search(r"\| toy .*%", result.stdout)
    assert re.search(r"\| 2 \| penalties \|.*%", result.stdout)
    assert "delta net: toy: passed" in result.stdout and re.search(r"\| 1 token .*%", result.stdout)
    assert "ranks: passed" in result.stdout and "All-reduce over 2 ranks" in result.stdout
    assert "nothing was measured" in result.stdout
