"""Finds the packages and compiles the CPU operators. Everything else is in pyproject.toml."""

from __future__ import annotations

import copy
import platform
import shutil
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

FOLDERS = ["cli", "export", "runtime", "server", "trt_plugins"]
OPS = Path("runtime/backends/cpu/ops")

# Contraction is off so that every tile size rounds alike, which keeps output independent of the batch.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
COMMON_FLAGS += ["-fvisibility=hidden", "-pthread"]

# One whole library per instruction set: inline functions built for one can then never leak into another.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mprfchw", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        "-mavx512f",
        "-mavx512dq",
        "-mavx512bw",
        "-mavx512vl",
        "-mprfchw",
        "-mfma",
        "-mf16c",
    ]
    INSTRUCTION_SETS["avx512vnni"] = [*INSTRUCTION_SETS["avx512"], "-mavx512vnni"]


class BuildOps(build_ext):
    def build_extensions(self) -> None:
        for command in (self.compiler.compiler_cxx, self.compiler.compiler_so):
            if shutil.which(command[0]) is None:
                raise PlatformError(
                    f"enginebox needs a C++17 compiler to build its CPU operators, and '{command[0]}' "
                    "was not found. Install one (Debian, Ubuntu: apt install g++; Fedora: dnf install "
                    "gcc-c++), or name yours in CC and CXX, then install again."
                )
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)  # the libraries share their object files' names
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    packages=[f"enginebox.{name}" for name in find_packages(include=[f"{folder}*" for folder in FOLDERS])],
    cmdclass={"build_ext": BuildOps},
    ext_modules=[
        Extension(
            f"enginebox.runtime.backends.cpu.ops_{name}",
            sources=sorted(str(path) for path in OPS.rglob("*.cc")),
            depends=sorted(str(path) for path in OPS.rglob("*.h")),
            include_dirs=[str(OPS)],
            extra_compile_args=COMMON_FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
            py_limited_api=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    # The libraries never call into Python, so one wheel serves every version.
    options={"bdist_wheel": {"py_limited_api": "cp38"}},
)
