"""Notes what each cubin was compiled from, so that the driver's double can interpret that in its place.

The notes come from Triton and its PTX, not from the bundle's index, so a wrong index shows.
"""

import ctypes
import hashlib
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import triton

_ELF_MAGIC = b"\x7fELF"
_ELF_HEADER_BYTES = 64
_ELF_SIZE_FIELD = slice(0x28, 0x30)

folder = None
"""Shared with child processes, since one compiles and another loads."""


@dataclass(frozen=True)
class Source:
    module: str
    symbol: str
    arch: str
    signature: dict[str, str]
    constants: dict[str, int]
    aligned: list[str]
    parameter_bytes: list[int]
    threads: int
    shared_bytes: int


def watch_compiler(notes):
    global folder
    folder = Path(notes)
    triton.knobs.compilation.listener = _note


def _note(src, metadata, metadata_group, times, cache_hit):
    files = {Path(name).suffix: Path(path) for name, path in metadata_group.items()}
    source = describe(src, metadata["target"], files[".ptx"].read_text(), metadata["shared"])
    remember(files[".cubin"].read_bytes(), source)


def describe(src, target, ptx, shared_bytes):
    names = src.fn.arg_names
    return Source(
        module=src.fn.__module__,
        symbol=re.search(r"\.entry (\w+)", ptx)[1],
        arch=f"sm{target.arch}",
        signature=src.signature,
        constants={names[index]: value for (index,), value in src.constants.items()},
        aligned=[names[index] for (index,) in src.attrs],
        parameter_bytes=[int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+) [^\n;]*_param_\d+", ptx)],
        threads=int(re.search(r"\.reqntid (\d+)", ptx)[1]),
        shared_bytes=shared_bytes,
    )


def remember(cubin, source):
    _file(cubin[: _elf_size(cubin)]).write_bytes(pickle.dumps(source))


def source_of(image):
    """None unless the address holds a cubin that was compiled here."""
    if ctypes.string_at(image, len(_ELF_MAGIC)) != _ELF_MAGIC:
        return None
    file = _file(ctypes.string_at(image, _elf_size(ctypes.string_at(image, _ELF_HEADER_BYTES))))
    return pickle.loads(file.read_bytes()) if file.exists() else None


def elf_holding(content):
    """With only as much of a header as is read here."""
    header = bytearray(_ELF_MAGIC.ljust(_ELF_HEADER_BYTES, b"\0"))
    header[_ELF_SIZE_FIELD] = (len(header) + len(content)).to_bytes(8, "little")
    return bytes(header) + content


def _elf_size(header):
    """Up to the table of sections, which follows all the code."""
    return int.from_bytes(header[_ELF_SIZE_FIELD], "little")


def _file(cubin):
    return folder / f"{hashlib.sha256(cubin).hexdigest()}.source"
