"""Joins several sources of the same Prometheus metrics into one page."""

from __future__ import annotations

from typing import Iterable, Mapping

from prometheus_client import Metric, generate_latest


class _Joined:
    def __init__(self, label: str, sources: Mapping[str | None, Iterable[Metric]]) -> None:
        self._label = label
        self._sources = sources

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, source in self._sources.items():
            added = {} if name is None else {self._label: name}
            for family in source:
                joined = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    joined.add_sample(sample.name, {**added, **sample.labels}, sample.value)
        return families.values()


def labelled_page(label: str, sources: Mapping[str | None, Iterable[Metric]]) -> bytes:
    """Each sample gets its source's name as `label`, unless that is None."""
    return generate_latest(_Joined(label, sources))
