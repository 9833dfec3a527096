"""Joins the replicas' Prometheus pages into one."""

from __future__ import annotations

from typing import Mapping

from prometheus_client.parser import text_string_to_metric_families

from ...server.monitoring.labelling import labelled_page


def join_metrics(pages: Mapping[str, str]) -> bytes:
    """`pages` is keyed by replica, and each sample gets that name as a label."""
    return labelled_page(
        "replica", {name: text_string_to_metric_families(page) for name, page in pages.items()}
    )
