"""What tells CUDA 12 from CUDA 13: the wheels that seem installed, and the toolkit that made a cubin."""

import re
import subprocess


def pretend_installed(monkeypatch, folder, *wheels):
    """Each as NAME==VERSION. They come before the real ones on the import path."""
    for wheel in wheels:
        name, version = wheel.split("==")
        info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


def toolkit_major(cubin):
    import triton

    dump = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-elf", cubin], text=True)
    return int(re.search(r"(?:toolkit=|Tool ?Kit Version: )(\d\d)", dump, re.IGNORECASE)[1])


def elf_abi(cubin):
    """Drivers before Blackwell's know version 7 only."""
    return cubin.read_bytes()[8]
