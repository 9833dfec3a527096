"""`enginebox cache`: lists the bundles that `serve` has exported, and removes them."""

from __future__ import annotations

import argparse
import time

from ...runtime.bundle.bundle_cache import cached_bundles_folder
from ...runtime.bundle.cache_entries import CacheEntry, cache_entries
from ...runtime.errors import EngineboxError
from ..models.forecast import size_text

_DAY_SECONDS = 24 * 60 * 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show the cached bundles", allow_abbrev=False)
    prune = actions.add_parser(
        "prune", help="remove the cached bundles that are not in use", allow_abbrev=False
    )
    prune.add_argument(
        "names", nargs="*", metavar="NAME", help="only these bundles, or those of these models"
    )
    prune.add_argument(
        "--older-than", type=float, metavar="DAYS", help="only those not started for this long"
    )
    prune.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")


def run(arguments: argparse.Namespace) -> None:
    entries = cache_entries()
    if arguments.action == "list":
        _list(entries)
    else:
        _prune(_chosen(entries, arguments.names, arguments.older_than), arguments.dry_run)


def _list(entries: list[CacheEntry]) -> None:
    rows = [("BUNDLE", "MODEL", "MADE FOR", "SIZE", "LAST STARTED", ""), *map(_row, entries)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows if entries else ():
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"{_amount(entries)} in {cached_bundles_folder()}")


def _row(entry: CacheEntry) -> tuple[str, ...]:
    manifest = entry.manifest
    made_for = "unfinished or damaged"
    if manifest:
        ranks = manifest.tensor_parallel_size
        traits = (
            manifest.target,
            manifest.dtype,
            manifest.quantization,
            f"{ranks} ranks" if ranks > 1 else None,
        )
        made_for = ", ".join(filter(None, traits))
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_started))
    state = "in use" if entry.is_in_use() else ""
    return entry.folder.name, entry.model or "-", made_for, size_text(entry.size), started, state


def _chosen(entries: list[CacheEntry], names: list[str], days: float | None) -> list[CacheEntry]:
    known = {name for entry in entries for name in (entry.folder.name, entry.model)}
    if unknown := [name for name in names if name not in known]:
        raise EngineboxError(
            f"The cache has no {', '.join(unknown)}. `enginebox cache list` shows what it has."
        )
    if names:
        entries = [entry for entry in entries if entry.folder.name in names or entry.model in names]
    if days is None:
        return entries
    if not days >= 0:
        raise EngineboxError(f"--older-than must be 0 or more days, not {days:g}.")
    return [entry for entry in entries if time.time() - entry.last_started > days * _DAY_SECONDS]


def _prune(entries: list[CacheEntry], is_dry_run: bool) -> None:
    verb = "Would remove" if is_dry_run else "Removed"
    removed, failures = [], []
    for entry in entries:
        try:
            is_spared = entry.is_in_use() if is_dry_run else not entry.remove()
        except OSError as error:
            failures.append(f"Cannot remove {entry.folder}: {error.strerror}.")
            continue
        if is_spared:
            print(f"Kept {entry.folder.name}, which is in use")
        else:
            print(f"{verb} {entry.folder.name}")
            removed.append(entry)
    print(f"{verb} {_amount(removed)}")
    if failures:
        raise EngineboxError("\n".join(failures))


def _amount(entries: list[CacheEntry]) -> str:
    size = size_text(sum(entry.size for entry in entries))
    return f"{len(entries)} {'bundle' if len(entries) == 1 else 'bundles'} ({size})"
