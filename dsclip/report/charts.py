"""Draws line charts and histograms as SVG text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 62, 22, 46, 38
"""The margins around the plotted area."""
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
GREY = "#999"
"""The colour of a baseline, such as chance."""
DASHES = ("", "6 3", "2 3")
"""The SVG dash patterns of a solid, a dashed and a dotted line."""
MAX_POINTS, MAX_MARKED_POINTS = 400, 30
"""A longer curve is thinned to MAX_POINTS. One with up to MAX_MARKED_POINTS gets a dot at each point."""


@dataclass(frozen=True)
class Line:
    """One curve. Each row of `points` holds an x and a y."""

    points: np.ndarray
    colour: str
    dash: str = ""
    label: str = ""
    """The line's entry in the legend, which tells a chart's metrics apart by their dashes."""

    def stroke(self, colour: str) -> str:
        """Returns the SVG attributes that draw this line's dashes in the given colour."""
        return f'fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{self.dash or "none"}"'


class _Axis:
    """An axis with round ticks that cover the values. Calling it maps a value to a pixel from `start` to `end`."""

    def __init__(self, values: np.ndarray, start: int, end: int, min_tick_step: float = 0) -> None:
        low, high = float(values.min()), float(values.max())
        span = max(high - low, abs(high) * 1e-3) or 1  # Even a constant curve needs some extent.
        # The ticks lie 1, 2, 5 or 10 times a power of ten apart, so that at most five steps cover the span.
        unit = 10 ** math.floor(math.log10(span / 4))
        round_step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5)
        tick_step = max(min_tick_step, round_step)
        first_tick = math.floor(low / tick_step)
        last_tick = max(first_tick + 1, math.ceil(high / tick_step))
        self.ticks = [tick_step * index for index in range(first_tick, last_tick + 1)]
        self._pixel_range = (start, end)

    def __call__(self, value: float) -> float:
        return round(float(np.interp(value, (self.ticks[0], self.ticks[-1]), self._pixel_range)), 1)


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _tick_label(tick: float) -> str:
    return f"{tick:,.0f}" if abs(tick) >= 1000 else f"{tick:.5g}"


def _chart(title: str, x_label: str, x_axis: _Axis, y_axis: _Axis, shapes: list[str]) -> str:
    """Returns a whole SVG element: the title, the axes and the given shapes."""
    parts = [_text(8, 18, title, "start", 'font-size="13" font-weight="bold"'), _text(WIDTH / 2, HEIGHT - 4, x_label)]
    for tick in y_axis.ticks:
        parts.append(f'<path d="M{LEFT} {y_axis(tick)}H{WIDTH - RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 6, y_axis(tick) + 4, _tick_label(tick), "end"))
    parts += [_text(x_axis(tick), HEIGHT - BOTTOM + 15, _tick_label(tick)) for tick in x_axis.ticks]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="11">{"".join(parts + shapes)}</svg>'
    )


def thinned(points: np.ndarray) -> np.ndarray:
    """Returns at most MAX_POINTS of a curve's points, whose y is the last column.

    Each segment of the curve keeps its lowest and its highest point, so that spikes stay visible.
    """
    if len(points) <= MAX_POINTS:
        return points
    extreme_points = []
    for segment in np.array_split(points, MAX_POINTS // 2):
        y_values = segment[:, -1]
        extreme_rows = sorted({y_values.argmin(), y_values.argmax()})
        extreme_points.append(segment[extreme_rows])
    return np.concatenate(extreme_points)


def _legend(lines: Sequence[Line]) -> list[str]:
    """Returns the legend's shapes. With several runs its lines are black, since there a colour stands for a run."""
    entries = {line.label: line for line in lines if line.label}
    has_one_run = len({line.colour for line in lines} - {GREY}) == 1
    parts, left = [], 8
    for label, line in entries.items():
        colour = line.colour if has_one_run or line.colour == GREY else "#222"
        parts.append(f'<path d="M{left} 29h20" {line.stroke(colour)}/>')
        parts.append(_text(left + 24, 33, label, "start"))
        left += 36 + 6 * len(label)  # the sample line and its gaps, then about 6 pixels for each character
    return parts


def line_chart(title: str, x_label: str, lines: Sequence[Line], vertical_lines_at: Sequence[float] = ()) -> str:
    """Returns a chart of these curves on shared axes, with a vertical line at each x in `vertical_lines_at`."""
    curves = [thinned(line.points) for line in lines]
    all_points = np.concatenate(curves)
    x_axis = _Axis(all_points[:, 0], LEFT, WIDTH - RIGHT, min_tick_step=1)
    y_axis = _Axis(all_points[:, 1], HEIGHT - BOTTOM, TOP)
    shapes = [f'<path d="M{x_axis(mark)} {TOP}V{HEIGHT - BOTTOM}" stroke="#999"/>' for mark in vertical_lines_at]
    for line, points in zip(lines, curves, strict=True):
        pixels = [(x_axis(x), y_axis(y)) for x, y in points]
        path = " ".join(f"{x},{y}" for x, y in pixels)
        shapes.append(f'<polyline points="{path}" {line.stroke(line.colour)}/>')
        if len(pixels) <= MAX_MARKED_POINTS and line.colour != GREY:
            shapes += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{line.colour}"/>' for x, y in pixels]
    return _chart(title, x_label, x_axis, y_axis, shapes + _legend(lines))


def histogram(title: str, counts: np.ndarray, edges: np.ndarray, threshold: float) -> str:
    """Returns a histogram, with a vertical line at `threshold`, the lowest value that a filter keeps."""
    x_axis = _Axis(edges, LEFT, WIDTH - RIGHT)
    y_axis = _Axis(np.append(counts, 0), HEIGHT - BOTTOM, TOP, min_tick_step=1)
    shapes = [
        f'<path d="M{x_axis(low)} {y_axis(0)}V{y_axis(count)}H{x_axis(high)}V{y_axis(0)}Z" '
        f'fill="{COLOURS[0]}" stroke="white"/>'
        for count, low, high in zip(counts, edges, edges[1:], strict=False)
    ]
    shapes.append(f'<path d="M{x_axis(threshold)} {TOP}V{y_axis(0)}" stroke="{COLOURS[1]}" stroke-width="2"/>')
    return _chart(title, f"kept from {threshold:.3f} up", x_axis, y_axis, shapes)
