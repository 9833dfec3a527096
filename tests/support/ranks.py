"""Finds the processes of a model's ranks."""

from pathlib import Path


def followers_of(pid):
    """The ranks other than 0, given the process of rank 0."""
    lists = [file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")]
    children = sorted(map(int, " ".join(lists).split()))
    return [
        child for child in children if b"parallel.follower" in Path(f"/proc/{child}/cmdline").read_bytes()
    ]
