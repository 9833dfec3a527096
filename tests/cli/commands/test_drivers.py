"""Drivers from 535: which extra suits each, what is said when another is installed, and CUDA 12's cubins."""

import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

pytest.importorskip("triton")

from enginebox.cli.models.targets import default_target
from enginebox.export.targets import build_worker
from enginebox.export.targets.build import builder_environment, resolve_gpu_arch
from enginebox.runtime import EngineboxError
from enginebox.runtime.backends.tensorrt.compatibility import Platform
from enginebox.runtime.bundle.manifest import EngineInfo
from enginebox.trt_plugins import bindings
from enginebox.trt_plugins.interface import KERNEL_INTERFACE_VERSION

from support.command import run
from support.wheels import elf_abi, pretend_installed, toolkit_major

ROOT = Path(__file__).parents[3]
CUDA_OF_DRIVER = {525: 12000, 535: 12020, 545: 12030, 575: 12090, 580: 13000}
CUDA_12 = ("tensorrt-cu12==11.4", "tensorrt-cu12-libs==11.4", "cuda-bindings==12.9.4")
CUDA_13 = ("tensorrt-cu13==11.4", "tensorrt-cu13-libs==11.4", "cuda-bindings==13.0.3")
RTX_CUDA_12 = ("tensorrt-rtx-cu12==1.7.1", "cuda-bindings==12.9.4")
RTX_CUDA_13 = ("tensorrt-rtx-cu13==1.7.1", "cuda-bindings==13.0.3")


@pytest.fixture
def set_up(plug_in, monkeypatch, tmp_path):
    def machine(driver, wheels=(), **description):
        pretend_installed(monkeypatch, tmp_path / "wheels", *wheels)
        return plug_in(cuda_version=CUDA_OF_DRIVER[driver], **description)

    return machine


def refusal(function, *arguments):
    with pytest.raises(EngineboxError) as raised:
        function(*arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("driver", "wheels", "target", "cuda_major"),
    [
        (535, CUDA_12, "tensorrt", 12),
        (580, CUDA_12, "tensorrt", 12),
        (580, CUDA_13, "tensorrt", 13),
        (580, ["tensorrt-cu13==11.4", "cuda-bindings==12.9.4"], "tensorrt", 13),
        (545, ["tensorrt==11.4", "cuda-bindings==12.9.4"], "tensorrt", 12),  # from NVIDIA's archive
        (575, RTX_CUDA_12, "tensorrt-rtx", 12),
    ],
)
def test_an_installation_that_suits_the_driver(set_up, driver, wheels, target, cuda_major):
    set_up(driver, wheels, tensorrt=bindings.MODULES[target], arch="sm80")
    assert default_target()[0] == target
    assert resolve_gpu_arch(target, None) == "sm80"
    assert Platform.find(target, "Serving").cuda_major == cuda_major


@pytest.mark.parametrize(
    ("driver", "wheels", "words"),
    [
        (535, CUDA_13, ["driver 580", "uninstall tensorrt-cu13 tensorrt-cu13-libs`", "'.[tensorrt-cu12]'"]),
        (
            545,
            [*CUDA_12[:2], CUDA_13[2]],
            ["cuda-bindings is for CUDA 13", "run `pip install '.[tensorrt-cu12]'`"],
        ),
        (
            535,
            CUDA_12 + CUDA_13[:2],
            ["both installed", "tensorrt-cu12-libs tensorrt-cu13", "'.[tensorrt-cu12]'"],
        ),
        (580, CUDA_12[:2] + CUDA_13, ["both installed", "uninstall tensorrt-cu12 ", "'.[tensorrt]'"]),
        (525, CUDA_12, ["CUDA 12.0", "driver 535"]),
    ],
)
def test_one_that_does_not_is_refused_with_the_way_out(set_up, driver, wheels, words):
    set_up(driver, wheels)
    for said in (
        refusal(default_target),
        refusal(resolve_gpu_arch, "tensorrt", None),
        refusal(Platform.find, "tensorrt", "Serving"),
    ):
        assert [word for word in words if word not in said] == [], said


@pytest.mark.parametrize(
    ("driver", "target", "advice"),
    [
        (535, "tensorrt", "Install the tensorrt-cu12 extra,"),
        (545, "tensorrt-rtx", "Install the tensorrt-cu12 extra and pass --target tensorrt,"),
        (575, "tensorrt-rtx", "Install the tensorrt-rtx-cu12 extra,"),
        (580, "tensorrt", "Install the tensorrt extra,"),
        (580, "tensorrt-rtx", "Install the tensorrt-rtx extra,"),
    ],
)
def test_a_missing_tensorrt_is_named_for_the_driver(set_up, driver, target, advice):
    set_up(driver, tensorrt=None)
    assert advice in refusal(Platform.find, target, "Serving")
    assert advice in refusal(resolve_gpu_arch, target, None)
    assert (
        advice.split()[2]
        in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    )


def test_rtx_on_a_driver_that_nvidia_does_not_confirm_must_be_asked_for(set_up):
    set_up(535, RTX_CUDA_12, tensorrt="tensorrt_rtx")
    assert re.search(r"--target tensorrt-rtx.*'\.\[tensorrt-cu12\]'", refusal(default_target))
    assert Platform.find("tensorrt-rtx", "Serving").cuda_major == 12


def test_an_old_driver_does_not_stop_a_build_for_another_machine(set_up):
    set_up(535, RTX_CUDA_13, tensorrt="tensorrt_rtx")
    assert resolve_gpu_arch("tensorrt-rtx", "sm120") == "sm120"


def test_a_t4_is_refused_on_any_driver(set_up):
    set_up(535, CUDA_12, arch="sm75")
    assert "sm75" in refusal(default_target)


def test_doctor_names_the_extra(set_up, tmp_path):
    set_up(535, CUDA_12, arch="sm80")
    path = os.pathsep.join([str(tmp_path / "wheels"), os.environ["PYTHONPATH"]])
    result = run("doctor", env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    assert re.search(r"Driver .*12\.2.* tensorrt-cu12\n(.*\n)*TensorRT +11\.4.*for CUDA 12", result.stdout)


@pytest.mark.parametrize(
    ("driver", "wheels", "card", "target", "extra"),
    [
        (535, (), {}, "", "tensorrt-cu12"),
        (545, CUDA_13, {}, "tensorrt", "tensorrt-cu12"),
        (575, (), {}, "tensorrt-rtx", "tensorrt-rtx-cu12"),
        (580, (), {}, "", "tensorrt"),
        (580, CUDA_12 + RTX_CUDA_12[:1], {}, "", "tensorrt-cu12"),
        (580, (), {}, "cpu", ""),
        (580, (), {"has_card": False}, "", ""),
        (535, (), {"arch": "sm75"}, "", ""),
        (525, (), {}, "", ""),
    ],
)
def test_the_extra_that_the_serve_script_installs(
    set_up, monkeypatch, capsys, driver, wheels, card, target, extra
):
    set_up(driver, wheels, **card)
    monkeypatch.setattr(sys, "argv", ["extra.py", target])
    runpy.run_path(str(ROOT / "scripts/extra.py"))
    assert capsys.readouterr().out.strip() == extra


def test_an_engine_of_the_other_cuda_does_not_match_and_one_that_names_none_is_of_13(set_up):
    set_up(580, CUDA_12)
    stored = {
        "tensorrt_version": "11.4.0.106",
        "gpu_arch": "sm89",
        "plugin_version": KERNEL_INTERFACE_VERSION,
        "max_tokens": 8192,
        "max_sequences": 1024,
    }
    platform = Platform.find("tensorrt", "Serving")
    assert re.search("CUDA 13.*but here.*CUDA 12", platform.mismatch(msgspec.convert(stored, EngineInfo)))
    assert platform.mismatch(msgspec.convert(stored | {"cuda_major": 12}, EngineInfo)) is None


ASSEMBLE = """
import sys
from pathlib import Path

import triton
import triton.language as tl

from enginebox.trt_plugins.assembler import Tiling, compile_fitting


@triton.jit
def mark(output):
    tl.store(output, 1)


for arch in sys.argv[2:]:
    Path(sys.argv[1], arch).write_bytes(compile_fitting(mark, {"output": "*i32"}, {}, [Tiling({}, 1)], arch).cubin)
"""


def test_cuda_12_gets_its_own_cubins_even_from_a_cache_that_cuda_13_has_filled(monkeypatch, tmp_path):
    import triton

    (tmp_path / "assemble.py").write_text(ASSEMBLE)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    # As in containers that come with a CUDA 13 toolkit.
    monkeypatch.setenv("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas_blackwell.path)
    architectures = ("sm80", "sm90", "sm100", "sm121")
    for major, wheels in ((13, CUDA_13), (12, CUDA_12)):
        folder = tmp_path / f"cuda-{major}"
        pretend_installed(monkeypatch, folder, *wheels)
        command = [sys.executable, tmp_path / "assemble.py", folder, *architectures]
        subprocess.run(command, env=builder_environment("tensorrt", folder), check=True)
        assert {toolkit_major(folder / arch) for arch in architectures} == {major}
    assert [elf_abi(tmp_path / "cuda-12" / arch) for arch in ("sm80", "sm90")] == [7, 7]


@pytest.mark.parametrize(
    ("arch", "quantization", "knobs", "route"),
    [
        ("sm100", None, {"all_build_routes": '["peep:match_dual_gemm"]'}, "-peep:match_dual_gemm=off"),
        ("sm89", "fp8", {"all_build_routes": '["peep:match_dual_gemm"]'}, "-peep:match_dual_gemm=off"),
        ("sm90", None, {"all_build_routes": '["peep:match_dual_gemm"]'}, ""),
        ("sm100", None, {"all_build_routes": ""}, ""),
        ("sm100", None, {}, ""),
    ],
)
def test_the_dual_gemm_fusion_is_turned_off_where_it_is_at_risk_and_can_be(arch, quantization, knobs, route):
    config = SimpleNamespace(build_route="", **knobs)
    order = SimpleNamespace(gpu_arch=arch, manifest=SimpleNamespace(quantization=quantization))
    build_worker._avoid_dual_gemm(config, order)
    assert config.build_route == route
