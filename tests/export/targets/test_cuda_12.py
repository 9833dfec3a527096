"""The real CUDA 12 wheels, which .ci/cuda12 puts first on the import path."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

if not os.getenv("TEST_CUDA_12"):
    pytest.skip(".ci/cuda12 runs these", allow_module_level=True)

import torch

from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.bundle.disk_cache import cache_root

from support.checkpoints import random_ids, save_checkpoint
from support.command import run, serving
from support.oracle import assert_greedy
from support.wheels import toolkit_major

ROOT = Path(__file__).parents[3]
CUDA_OF_DRIVER_535 = 12020
# A driver that tells which function is asked for, and as of which CUDA.
LISTENER = r"""
#include <stdio.h>
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
  printf("%s %d\n", name, version);
  *found = 0;
  return 0;
}
"""
LOOK_UP = """
import contextlib
from cuda.bindings import driver
with contextlib.suppress(Exception):
    driver.cuInit(0)
"""


def test_the_real_builder_makes_an_engine_whose_cubins_are_all_of_cuda_12(tmp_path):
    save_checkpoint(tmp_path / "checkpoint", dtype=torch.bfloat16)
    options = "--target", "tensorrt-rtx", "--gpu-arch", "sm120"
    result = run("export", tmp_path / "checkpoint", "-o", tmp_path / "bundle", *options)
    assert result.returncode == 0, result.stderr
    assert Bundle.open(tmp_path / "bundle").manifest.engine.cuda_major == 12
    assert {toolkit_major(cubin) for cubin in (tmp_path / "bundle/kernels").glob("*.cubin")} == {12}


def test_driver_535_has_every_call_in_the_version_that_the_bindings_ask_for(tmp_path):
    (tmp_path / "listener.c").write_text(LISTENER)
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", tmp_path / "listener.c", *library], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    asked = subprocess.check_output([sys.executable, "-c", LOOK_UP], env=environment, text=True)
    too_new = {
        name for name, version in map(str.split, asked.splitlines()) if int(version) > CUDA_OF_DRIVER_535
    }
    assert "cuGreenCtxCreate" in too_new

    sources = [
        file.read_text() for folder in ("trt_plugins", "runtime") for file in (ROOT / folder).rglob("*.py")
    ]
    called = set(re.findall(r"\bcuda\.(cu[A-Z]\w+)", "".join(sources)))
    assert "cuLaunchKernel" in called and called & too_new == set()
    # The bindings reach cuGraphInstantiate by another name.
    assert {name.replace("Instantiate", "InstantiateWithFlags") for name in called} <= set(asked.split())


@pytest.mark.parametrize("real_compiler", [True])
def test_an_a800_on_driver_535_serves_and_rebuilds_an_engine_of_cuda_13(plug_in):
    made = plug_in(arch="sm80", cuda_version=CUDA_OF_DRIVER_535).model()
    assert (cache_root() / "timings/11.4.0.106-sm80-cu12").exists()
    manifest = json.loads((made.bundle / "manifest.json").read_text())
    assert manifest["engine"].pop("cuda_major") == 12
    (made.bundle / "manifest.json").write_text(json.dumps(manifest))

    prompt = random_ids(5)
    with serving(made.bundle, "--max-num-seqs", 2, "--kv-cache-tokens", 64) as server:
        reply = server.complete(prompt, max_tokens=3, logprobs=0, ignore_eos=True, return_token_ids=True)
        assert re.search("CUDA 13.*CUDA 12.*Rebuilding", server.log)
    (choice,) = reply["choices"]
    assert_greedy(made.model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], 0.03)
