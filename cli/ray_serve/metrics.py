"""Joins the replicas' Prometheus pages into one."""

from __future__ import annotations

from typing import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families


class _Joined:
    def __init__(self, pages: Mapping[str, str]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page):
                joined = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    joined.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
        return families.values()


def join_metrics(pages: Mapping[str, str]) -> bytes:
    """`pages` is keyed by replica, and each sample gets that name as a label."""
    return generate_latest(_Joined(pages))
