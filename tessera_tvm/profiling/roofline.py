"""Draws a roofline plot: each kernel's speed against its FLOPs per byte, under the peak rates."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from html import escape

from tessera_tvm.base.display import format_si
from tessera_tvm.base.files import write_text
from tessera_tvm.profiling.runs import Run

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 620, 25, 280


@dataclass(frozen=True)
class _Axis:
    """A logarithmic axis, which maps 10**low to the pixel `start` and 10**high to `end`."""

    low: int
    high: int
    start: float
    end: float

    @staticmethod
    def around(values: list[float], start: float, end: float) -> _Axis:
        high = math.floor(math.log10(max(values)) + 0.1) + 1
        return _Axis(max(math.floor(math.log10(min(values))), high - 6), high, start, end)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + max(share, 0) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        return [10.0**n for n in range(self.low, self.high + 1)]


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(colour: str, opacity: float, *points: tuple[float, float]) -> str:
    path = " ".join(f"{x},{y}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" opacity="{opacity}"/>'


class Roofline:
    """A roofline plot, with no text form. A circle's area shows its kernel's share of the time."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __str__(self) -> str:
        return ""

    def _repr_html_(self) -> str:
        run = self._run
        rows = [x for x in run.by_kernel().values() if x.flops and x.bytes and x.seconds]
        points = [((x.flops or 0) / (x.bytes or 1), (x.flops or 0) / x.seconds) for x in rows]
        roofs = run.peak_flops if run.peak_bytes else {}
        corners = [(rate / (run.peak_bytes or 1), rate) for rate in roofs.values()]
        intensities, speeds = zip(*(points + corners or [(1.0, 1.0)]), strict=True)
        x = _Axis.around([*intensities, min(intensities) / 2], _LEFT, _RIGHT)
        y = _Axis.around([*speeds, min(speeds) / 2], _BOTTOM, _TOP)

        marks = [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, "FLOPs per byte")]
        marks.append(_text(_LEFT - 6, _TOP - 12, "FLOP/s", "end"))
        for tick in x.ticks():
            marks.append(_line("currentColor", 0.2, (x(tick), _TOP), (x(tick), _BOTTOM)))
            marks.append(_text(x(tick), _BOTTOM + 16, f"{tick:g}"))
        for tick in y.ticks():
            marks.append(_line("currentColor", 0.2, (_LEFT, y(tick)), (_RIGHT, y(tick))))
            marks.append(_text(_LEFT - 6, y(tick) + 4, format_si(tick), "end"))
        for dtype, (knee, rate) in zip(roofs, corners, strict=True):
            first = max(10.0**x.low, 10.0**y.low * knee / rate)
            start = x(first), y(first * rate / knee)
            marks.append(_line("#d9730d", 1, start, (x(knee), y(rate)), (_RIGHT, y(rate))))
            marks.append(_text(_RIGHT - 4, y(rate) - 5, f"{dtype}: {format_si(rate)}", "end"))
        for row, (intensity, speed) in zip(rows, points, strict=True):
            radius = 2.5 + 14 * math.sqrt(row.seconds / run.seconds)
            tip = escape(f"{row.kernel}: {1e3 * row.seconds:.3f} ms, {format_si(speed, 'FLOP/s')}")
            circle = f'cx="{x(intensity)}" cy="{y(speed)}" r="{radius:.1f}" fill="#2f81f7"'
            marks.append(f'<circle {circle} opacity=".6"><title>{tip}</title></circle>')
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="320" viewBox="0 0 640 320"'
            ' role="img" aria-label="Roofline" fill="currentColor" font-family="sans-serif"'
            f' font-size="11">{"".join(marks)}</svg>'
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plot as an SVG file."""
        write_text(path, self._repr_html_())
