"""The tightest limit of any enclosing cgroup sizes the threads and the KV pool."""

import os

import pytest

from enginebox.runtime.util import machine


def version_2(group, cores, memory):
    return {f"{group}/cpu.max": f"{round(cores * 1000)} 1000", f"{group}/memory.max": memory}


def version_1(group, cores, memory, cpu="cpu,cpuacct"):
    return {
        f"{cpu}/{group}/cpu.cfs_quota_us": round(cores * 1000),
        f"{cpu}/{group}/cpu.cfs_period_us": 1000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def mounts(root, *names):
    rows = [f"37 36 0:33 {root} /sys/fs/cgroup/{name} rw shared:9 - cgroup cgroup rw" for name in names]
    return {"self/mountinfo": "\n".join(rows)}


UNLIMITED = {"slice/unit/cpu.max": "max 1000", "slice/unit/memory.max": "max"}
LAYOUTS = {
    "own group": ("0::/slice/unit", version_2("slice/unit", 3, 3000)),
    "parent": ("0::/slice/unit", {**version_2("slice", 3.9, 3000), **UNLIMITED}),
    "tighter parent": ("0::/a/b/c", {**version_2("a", 3, 3000), **version_2("a/b/c", 8, 8000)}),
    "tighter child": ("0::/a/b", {**version_2(".", 8, 8000), **version_2("a/b", 3, 3000)}),
    "not a sibling": ("0::/a/b", {**version_2("a", 3, 3000), **version_2("a/c", 1, 1000)}),
    "odd name": ("0::/my job:1", version_2("my job:1", 3, 3000)),
    "memory.high": ("0::/unit", {**version_2("unit", 3, 8000), "unit/memory.high": 3000}),
    "Slurm, version 1": (
        "5:cpu,cpuacct:/slurm/job/step\n4:memory:/slurm/job/step\n3:cpuset:/other\n0::/",
        {
            **version_1("slurm/job", 3, 3000),
            **version_1("slurm/job/step", -1, 2**63),
            **version_1("other", 1, 1),
        },
    ),
    "mounted as cpu": ("5:cpuacct,cpu:/job\n4:memory:/job", version_1("job", 3, 3000, cpu="cpu")),
    "nested in a container": (
        "5:cpu,cpuacct:/pod\\x2d1/unit\n4:memory:/pod\\x2d1/unit",
        {**mounts("/pod\\134x2d1", "cpu,cpuacct", "memory"), **version_1("unit", 3, 3000)},
    ),
    "nested, version 2": ("0::/pod/unit", {**mounts("/pod", ""), **version_2("unit", 3, 3000)}),
    "hidden parent": (
        "5:cpu,cpuacct:/\n4:memory:/",
        {**version_1(".", 3, 2**63), "memory/memory.stat": "rss 5\nhierarchical_memory_limit 3000"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_enclosing_limit_counts(tmp_path, monkeypatch, layout):
    membership, files = LAYOUTS[layout]
    for name, content in {"self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    assert machine.usable_cores(tmp_path, tmp_path) == 3
    assert machine.usable_memory(tmp_path, tmp_path) == 3000
