"""Finds the packages and compiles the CPU operators. Everything else is in pyproject.toml."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError
from setuptools.modified import newer_group

FOLDERS = ["cli", "export", "runtime", "server", "trt_plugins"]
OPS = Path("runtime/backends/cpu/ops")
SLOWEST_SOURCES = ("product.cc", "paged_attention.cc")  # started first, so that no core finishes late

# Contraction is off so that every tile size rounds alike, which keeps output independent of the batch.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
COMMON_FLAGS += ["-fvisibility=hidden", "-pthread"]

# One whole library per instruction set: inline functions built for one can then never leak into another.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
# A cross build names its processor in _PYTHON_HOST_PLATFORM, which this follows.
if sysconfig.get_platform().endswith("aarch64"):
    COMMON_FLAGS += ["-fno-schedule-insns"]  # GCC would move a tile's loads up until its sums no longer fit
    INSTRUCTION_SETS["dotprod"] = ["-march=armv8.2-a+dotprod"]
elif sysconfig.get_platform().endswith("x86_64"):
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
        self._compile_on_all_cores([extension for extension in self.extensions if self._is_stale(extension)])
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        """Only links. setuptools would compile a library's files one after the other."""
        if self._is_stale(extension):
            self.compiler.link_shared_object(
                self.compiler.object_filenames(extension.sources, output_dir=self._objects_folder(extension)),
                self.get_ext_fullpath(extension.name),
                extra_postargs=extension.extra_link_args,
                target_lang=extension.language,
            )

    def _compile_on_all_cores(self, extensions: list[Extension]) -> None:
        jobs = [(extension, source) for extension in extensions for source in extension.sources]
        jobs.sort(key=lambda job: Path(job[1]).name not in SLOWEST_SOURCES)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            compiling = [pool.submit(self._compile, *job) for job in jobs]
            for count, compiled in enumerate(as_completed(compiling), 1):
                compiled.result()
                # scripts/install picks these lines out of pip's output.
                print(
                    f"Compiling the CPU operators: {count} of {len(jobs)} files", file=sys.stderr, flush=True
                )

    def _compile(self, extension: Extension, source: str) -> None:
        self.compiler.compile(
            [source],
            output_dir=self._objects_folder(extension),
            include_dirs=extension.include_dirs,
            extra_postargs=extension.extra_compile_args,
        )

    def _objects_folder(self, extension: Extension) -> str:
        return str(Path(self.build_temp, extension.name))  # the libraries share their object files' names

    def _is_stale(self, extension: Extension) -> bool:
        library = self.get_ext_fullpath(extension.name)
        return self.force or newer_group(extension.sources + extension.depends, library)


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
