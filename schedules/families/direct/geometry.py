"""Describes which inputs each result of a direct convolution reads, one axis at a time.

Results are counted in *positions*. An ordinary axis has one result at each position. A transposed
axis has one for each *phase* of its stride, and each phase uses only some of the taps. A dilated
axis may be split into *residues*: interleaved subsequences, within which there is no dilation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import ir

from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Dim, Shape, type_shape
from tessera_tvm.schedules.common import ix

STEPS = ("window", "strides", "dilation", "before", "phases")  # the attributes, in `Axis`'s order


@dataclass(frozen=True)
class Axis:
    size: Dim  # of the image
    extent: Dim  # of the result
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the padding at the start, or on a transposed axis the results cropped there
    phases: int = 1
    residues: int = 1

    @property
    def step(self) -> int:
        """The distance between the results of two neighbouring positions."""
        return self.phases * self.residues

    @property
    def positions(self) -> Dim:
        return ix.ceil_div(self.extent, self.step)

    def window(self, phase: Dim) -> tuple[Dim, Dim]:
        """Returns the first input that a phase reads at position 0, and its number of taps."""
        if self.phases == 1:
            return -self.before, self.taps
        uncropped = ix.add(phase, self.before)
        count = ix.ceil_div(self.taps - ix.mod(uncropped, self.phases), self.phases)
        return ix.div(uncropped, self.phases) - count + 1, count

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The first and the last input that any phase reads at position 0."""
        windows = [x for x in map(self.window, range(self.phases)) if x[1]]
        last = max(first + (count - 1) * self.dilation for first, count in windows)
        return min(first for first, _ in windows), last

    def reach(self, positions: Dim) -> Dim:
        """Counts the inputs that some neighbouring positions span."""
        first, last = self.bounds
        return ix.add(ix.mul(positions - 1, self.stride), last - first + 1)

    @property
    def span(self) -> int:
        """The taps of an ordinary window that would cover every phase's."""
        return self.taps if self.phases == 1 else self.reach(1)

    def transposed_taps(self, phase: int) -> Sequence[int]:
        """Returns the taps of a transposed filter that a phase uses, in the order of its inputs."""
        return range((phase + self.before) % self.phases, self.taps, self.phases)[::-1]


class Geometry:
    """The axes of a channels-last convolution. The first is the batch, which has one tap."""

    def __init__(self, image: Shape, result: Shape, steps: Sequence[Shape], groups: int) -> None:
        *outer, last = itertools.starmap(Axis, zip(image[1:-1], result[1:-1], *steps, strict=True))
        self.axes = [Axis(image[0], result[0]), *map(_without_dilation, outer), last]
        self.groups = groups
        self.inputs: int = image[-1] // groups  # the channels of one group
        self.outputs: int = result[-1] // groups

    @staticmethod
    def of(call: ir.Call) -> Geometry:
        steps = [dims(call.attrs[name]) for name in STEPS]
        shapes = type_shape(call.args[0].ty), type_shape(call.ty)
        return Geometry(*shapes, steps, int(call.attrs["groups"]))

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def phases(self) -> int:
        return math.prod(axis.phases for axis in self.axes)

    @cached_property
    def typical_positions(self) -> list[int]:
        """The positions on each axis. For symbolic sizes, more channels suggest a smaller image."""
        rank = len(self.axes) - 1
        side = round((2 ** (13 + 3 * rank) / (self.groups * self.inputs)) ** (1 / rank))
        guesses = [1, *[min(max(side, 8), 4096 if rank == 1 else 256)] * rank]
        pairs = zip((axis.positions for axis in self.axes), guesses, strict=True)
        return [max(count, 1) if isinstance(count, int) else guess for count, guess in pairs]


def _without_dilation(axis: Axis) -> Axis:
    return replace(axis, dilation=1, residues=axis.dilation) if axis.stride == 1 else axis
