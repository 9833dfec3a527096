"""Draws runs as an SVG. A plotting library would weigh on every install for the sake of one flag."""

from __future__ import annotations

import itertools
import math
from typing import Callable
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from .results import LATENCIES, Run

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_PANEL_WIDTH, _PANEL_HEIGHT = 420, 290
_HEADING_HEIGHT = 36
_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 34, 330, 200  # of the axes, within a panel
_DRAWN_LATENCIES = ("first_token", "inter_token", "whole")

Scale = Callable[[float], float]


def draw(title: str, runs: list[Run]) -> str:
    """Draws a throughput bar for each run, and that run's latency curves in the same colour."""
    latencies = [name for name in _DRAWN_LATENCIES if any(run.latencies[name] for run in runs)]
    width = 2 * _PANEL_WIDTH
    height = _HEADING_HEIGHT + _PANEL_HEIGHT * (len(latencies) // 2 + 1)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib.update({"width": str(width), "font-family": "sans-serif", "font-size": "12"})
    _add(svg, "rect", width=width, height=height, fill="white")
    _label(svg, title, width / 2, 26, font_size=16)

    _draw_throughput(_panel(svg, 0, "Output tokens per second", "concurrency"), runs)
    for place, name in enumerate(latencies, start=1):
        _draw_latency(_panel(svg, place, f"{LATENCIES[name]} (ms)", "percentile"), runs, name)
    return tostring(svg, encoding="unicode") + "\n"


def _draw_throughput(panel: Element, runs: list[Run]) -> None:
    rates = [run.output_tokens / run.seconds for run in runs]
    y_of = _vertical_axis(panel, 1.1 * max(rates))
    slot = _WIDTH / len(runs)
    width = min(0.7 * slot, 60)
    for index, (run, rate, colour) in enumerate(zip(runs, rates, itertools.cycle(_COLOURS))):
        middle, top = (index + 0.5) * slot, y_of(rate)
        _add(panel, "rect", x=middle - width / 2, y=top, width=width, height=_HEIGHT - top, fill=colour)
        _label(panel, f"{rate:.1f}", middle, top - 4)
        _label(panel, str(run.concurrency), middle, _HEIGHT + 16)


def _draw_latency(panel: Element, runs: list[Run], name: str) -> None:
    y_of = _vertical_axis(panel, 1000 * max(max(run.latencies[name], default=0) for run in runs))
    for rank in range(0, 101, 25):
        _label(panel, str(rank), _WIDTH * rank / 100, _HEIGHT + 16)
    for run, colour in zip(runs, itertools.cycle(_COLOURS)):
        if run.latencies[name]:
            curve = 1000 * np.percentile(run.latencies[name], range(101))
            points = [f"{_WIDTH * rank / 100:.1f},{y_of(value):.1f}" for rank, value in enumerate(curve)]
            _add(panel, "polyline", points=" ".join(points), fill="none", stroke=colour, stroke_width=2)


def _panel(svg: Element, place: int, title: str, x_title: str) -> Element:
    row, column = divmod(place, 2)
    x, y = column * _PANEL_WIDTH + _LEFT, _HEADING_HEIGHT + row * _PANEL_HEIGHT + _TOP
    panel = _add(svg, "g", transform=f"translate({x} {y})")
    _label(panel, title, _WIDTH / 2, -14, font_weight="bold")
    _label(panel, x_title, _WIDTH / 2, _HEIGHT + 34)
    return panel


def _vertical_axis(panel: Element, highest: float) -> Scale:
    """Draws an axis from zero in at most six round steps, and returns the function from a value to its y."""
    highest = highest or 1
    magnitude = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if 6 * factor * magnitude >= highest)
    steps = math.ceil(highest / step)

    def y_of(value: float) -> float:
        return _HEIGHT * (1 - value / (steps * step))

    for value in (index * step for index in range(steps + 1)):
        _add(panel, "line", x1=0, x2=_WIDTH, y1=y_of(value), y2=y_of(value), stroke="#dddddd")
        _label(panel, f"{value:g}", -6, y_of(value) + 4, text_anchor="end")
    return y_of


def _label(parent: Element, text: str, x: float, y: float, **style: object) -> None:
    _add(parent, "text", x=x, y=y, **{"text_anchor": "middle", **style}).text = text


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    written = {
        name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    return SubElement(parent, tag, written)
