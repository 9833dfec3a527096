"""Finds the control groups whose limits bind this process, in both versions of cgroups."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
PROC = Path("/proc")


def enclosing_groups(controller: str, cgroup: Path = CGROUP, proc: Path = PROC) -> list[Path]:
    """The folders of this process's group and of all above it. Some may not exist.

    A container's limits are at the top. systemd and Slurm set theirs further down, often on a parent.
    """
    mount_roots = _mount_roots(proc)
    folders = [cgroup, cgroup / controller]
    for membership in read_lines(proc / "self/cgroup"):
        _, controllers, path = membership.split(":", 2)
        # Version 2 has one hierarchy, with no name. Version 1 has a folder for each, such as cpu,cpuacct.
        if controllers and controller not in controllers.split(","):
            continue
        for name in {controllers, controllers and controller}:
            with contextlib.suppress(ValueError):  # the group is outside what is mounted
                group = Path(path).relative_to(mount_roots.get(CGROUP / name, "/"))
                if ".." not in group.parts:
                    folders += [cgroup / name / level for level in (group, *group.parents)]
    return folders


def read_lines(file: Path) -> list[str]:
    """Empty if there is no such file: which of them exist depends on the kernel."""
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []


def _mount_roots(proc: Path) -> dict[Path, str]:
    """A container with no cgroup namespace sees the host's paths, but has only its own subtree mounted."""
    mounts = [line.split(" ") for line in read_lines(proc / "self/mountinfo") if " - cgroup" in line]
    return {Path(point): _unescaped(root) for _, _, _, root, point, *_ in mounts}


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
