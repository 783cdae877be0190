"""Matmul and convolution, each described as a batch of matrix products over packed panels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.packed import group_of
from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.index import Coord, Index


@dataclass(frozen=True)
class Product:
    """A row's terms lie in `segments` contiguous stretches of the left operand, `run` long."""

    batch: Dim
    rows: Dim
    columns: Dim
    segments: Dim
    run: Dim
    row_offset: Callable[[Dim, Dim], Dim]  # of (batch, row), in the left operand
    segment_offset: Callable[[Dim], Dim]
    matrix: Callable[[Dim], Dim]  # which packed matrix a batch uses
    place: Callable[[Dim, Dim, Coord], Index]  # of (batch, row, column), in the result

    @property
    def depth(self) -> Dim:
        return ix.mul(self.segments, self.run)


def _in_steps(call: Any, shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """The left operand's shape, if a step of the depth takes a group of terms."""
    return (*shape[:-1], ix.div(shape[-1], group_of(call)))


def _matmul(call: Any) -> Product:
    left, right, shape = (type_shape(x.ty) for x in (call.args[0], call.args[1], call))
    left = _in_steps(call, left)
    shared = is_one(numel(right[:-3]))  # then the whole batch is one tall matrix
    batch = () if shared else shape[:-2]
    rows, depth = numel(shape[:-1]) if shared else shape[-2], left[-1]

    def within(item: Dim, sizes: tuple[Dim, ...]) -> Dim:
        return 0 if shared else Index(batch, flat=item).broadcast_from(sizes).flat

    return Product(
        numel(batch),
        rows,
        shape[-1],
        segments=1,
        run=depth,
        row_offset=lambda item, row: ix.mul(
            ix.add(ix.mul(within(item, left[:-2]), rows), row), depth
        ),
        segment_offset=lambda _: 0,
        matrix=lambda item: within(item, right[:-3]),
        place=lambda item, row, column: Index.in_row(
            shape, ix.add(ix.mul(item, rows), row), column
        ),
    )


def _convolution(call: Any) -> Product:
    """Rows are output pixels, and the batch is the groups. No patch is ever copied."""
    image, panels, shape = (type_shape(x.ty) for x in (call.args[0], call.args[1], call))
    image = _in_steps(call, image)
    window, strides, dilation = (dims(call.attrs[key]) for key in ("window", "strides", "dilation"))
    groups = panels[0]
    channels, columns = image[-1] // groups, shape[-1] // groups
    # Without groups or dilation, the taps along the last axis are contiguous too.
    merged = groups == 1 and dilation[-1] == 1
    taps = (*window[:-1], 1) if merged else window

    def row_offset(group: Dim, row: Dim) -> Dim:
        item, *pixel = ix.unravel(row, shape[:-1])
        corner = [ix.mul(c, stride) for c, stride in zip(pixel, strides, strict=True)]
        return ix.ravel((item, *corner, ix.mul(group, channels)), image)

    def segment_offset(segment: Dim) -> Dim:
        tap = [ix.mul(c, step) for c, step in zip(ix.unravel(segment, taps), dilation, strict=True)]
        return ix.ravel((0, *tap, 0), image)

    return Product(
        groups,
        numel(shape[:-1]),
        columns,
        segments=numel(taps),
        run=channels * (window[-1] if merged else 1),
        row_offset=row_offset,
        segment_offset=segment_offset,
        matrix=lambda group: group,
        place=lambda group, row, c: Index.in_row(shape, row, ix.add(c, ix.mul(group, columns))),
    )


def describe(call: Any) -> Product:
    return (_matmul if op_name(call) == "tessera.packed_matmul" else _convolution)(call)
