"""What serving imports, and what a built package holds."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.command import serving

ROOT = Path(__file__).parent.parent
FOLDERS = ["cli", "export", "runtime", "server", "trt_plugins"]
OPS = "runtime/backends/cpu/ops/"

# Stands in for the compiler, which takes a minute: it writes empty outputs, provided that the inputs exist.
FAKE_COMPILER = """#!/bin/sh
while [ $# -gt 0 ]; do
    case $1 in
        -c) [ -f "$2" ] || exit 1 ;;
        -o) : >"$2" ;;
    esac
    shift
done
"""


def source_files():
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file())
    return sorted(
        path.relative_to(ROOT).as_posix() for path in paths if path.suffix not in (".pyc", ".so", ".swp")
    )


def test_a_cpu_bundle_is_served_with_no_library_for_exports_or_gpus(tiny_bundle):
    with serving(tiny_bundle, "--kv-cache-tokens", 256, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        server.chat("hello", max_tokens=2)
        lines = [line for line in server.log.splitlines() if line.startswith("import time:")]
        libraries_of_the_server = Path(f"/proc/{server.process.pid}/maps").read_text()
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in lines}
    assert {"fastapi", "onnxruntime"} <= imported  # so both processes were watched
    assert not imported & {"torch", "transformers", "onnx", "huggingface_hub", "ray"}
    assert not imported & {"cuda", "tensorrt", "tensorrt_rtx", "triton"}
    # Only the engine needs NumPy, and the server's imports decide how soon the port opens.
    assert "/msgspec/" in libraries_of_the_server and "/numpy/" not in libraries_of_the_server


def build(kind, source, output, compiler):
    script = f"import setuptools.build_meta as backend; backend.build_{kind}({str(output)!r})"
    environment = os.environ | dict.fromkeys(("CC", "CXX", "LDSHARED", "LDCXXSHARED"), str(compiler))
    return subprocess.run(
        [sys.executable, "-c", script], cwd=source, env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    for file in [*source_files(), "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]:
        (folder / "checkout" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, folder / "checkout" / file)
    result = build("sdist", folder / "checkout", folder, "unused")
    assert result.returncode == 0, result.stderr
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as sdist:
        sdist.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


def test_the_sdist_has_every_source_file(unpacked_sdist):
    assert [file for file in source_files() if not (unpacked_sdist / file).is_file()] == []


def test_a_wheel_from_the_sdist_has_every_module_and_data_file_under_one_name(unpacked_sdist, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(FAKE_COMPILER)
    compiler.chmod(0o755)
    result = build("wheel", unpacked_sdist, tmp_path, compiler)
    assert result.returncode == 0, result.stderr

    (wheel,) = tmp_path.glob("enginebox-*-cp38-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    libraries = {name for name in names if name.endswith(".so")}
    assert "enginebox/runtime/backends/cpu/ops_baseline.abi3.so" in libraries
    assert names - libraries == {f"enginebox/{file}" for file in source_files() if not file.startswith(OPS)}


def test_a_build_with_no_compiler_says_how_to_get_one(unpacked_sdist, tmp_path):
    result = build("wheel", unpacked_sdist, tmp_path, "no-such-compiler")
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert "'no-such-compiler' was not found" in result.stderr and "apt install g++" in result.stderr
