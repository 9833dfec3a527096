"""What a benchmark measured, as a table and as JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..api_client import Json

LATENCIES = {
    "first_token": "First token",
    "inter_token": "Inter-token",
    "per_token": "Per output token",
    "whole": "Whole request",
}
_RATES = ("requests", "input_tokens", "output_tokens")
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


@dataclass
class Run:
    """The results at one concurrency or batch size. Failed requests count only in `errors` and `seconds`."""

    concurrency: int
    seconds: float = 0.0
    completed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    latencies: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in LATENCIES})
    """In seconds."""
    errors: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def summary(self) -> Json:
        return {
            "concurrency": self.concurrency,
            "seconds": self.seconds,
            "completed": self.completed,
            "failed": sum(self.errors.values()),
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "requests_per_second": self.completed / self.seconds,
            "input_tokens_per_second": self.input_tokens / self.seconds,
            "output_tokens_per_second": self.output_tokens / self.seconds,
            "latency_ms": {name: _statistics(values) for name, values in self.latencies.items() if values},
            "errors": dict(self.errors),
            "warnings": self.warnings,
        }

    def table(self) -> str:
        summary = self.summary()
        lines = [
            f"Concurrency {self.concurrency}: {self.completed} requests completed and "
            f"{summary['failed']} failed in {self.seconds:.2f} s",
            _row("Throughput (per s)", ["requests", "in tokens", "out tokens"]),
            _row("", [f"{summary[f'{name}_per_second']:.2f}" for name in _RATES]),
            _row("Latency (ms)", ["mean", *_PERCENTILES]),
        ]
        for name, statistics in summary["latency_ms"].items():
            lines.append(_row(LATENCIES[name], [f"{value:.2f}" for value in statistics.values()]))
        lines += [f"  {count} failed: {message}" for message, count in self.errors.most_common(5)]
        lines += [f"  Warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)


def _statistics(seconds: list[float]) -> dict[str, float]:
    milliseconds = 1000 * np.array(seconds)
    percentiles = {name: float(np.percentile(milliseconds, rank)) for name, rank in _PERCENTILES.items()}
    return {"mean": float(milliseconds.mean()), **percentiles}


def _row(label: str, cells: list[str]) -> str:
    return f"  {label:<18}" + "".join(f" {cell:>10}" for cell in cells)
