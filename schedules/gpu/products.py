"""Matmul and convolution, each described as a batch of matrix products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.index import Coord, Index


@dataclass(frozen=True)
class Product:
    """Its functions take the number in the batch first."""

    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    run: Dim  # the left operand is contiguous for so much of the depth
    transposed: bool  # the right operand is stored as (columns, depth)
    left: Callable[[Dim, Dim, Coord], tuple[Index, list[Any]]]  # of (row, k), and if it exists
    right: Callable[[Dim, Dim, Coord], Index]  # of its last two axes, as stored
    place: Callable[[Dim, Dim, Coord], Index]  # of (row, column), in the result


def _matmul(call: Any) -> Product:
    left, right, shape = (type_shape(x.ty) for x in (call.args[0], call.args[1], call))
    shared = is_one(numel(right[:-2]))  # then the whole batch is one tall matrix
    batch = () if shared else shape[:-2]
    rows = numel(shape[:-1]) if shared else shape[-2]

    def within(item: Dim, sizes: tuple[Dim, ...], height: Dim, row: Dim, column: Coord) -> Index:
        matrix = 0 if shared else Index(batch, flat=item).broadcast_from(sizes[:-2]).flat
        return Index.in_row(sizes, ix.add(ix.mul(matrix, height), row), column)

    return Product(
        numel(batch),
        rows,
        shape[-1],
        depth=left[-1],
        run=left[-1],
        transposed=bool(call.attrs["transposed"]),
        left=lambda item, row, k: (within(item, left, rows, row, k), []),
        right=lambda item, row, column: within(item, right, right[-2], row, column),
        place=lambda item, row, c: Index.in_row(shape, ix.add(ix.mul(item, rows), row), c),
    )


def _convolution(call: Any) -> Product:
    """Rows are output pixels, and the batch is the groups. Patches exist only in shared memory."""
    image, filters, shape = (type_shape(x.ty) for x in (call.args[0], call.args[1], call))
    keys = "window", "strides", "dilation", "before", "after"
    window, strides, dilation, before, after = (dims(call.attrs[key]) for key in keys)
    groups = int(call.attrs["groups"])
    channels, columns = filters[1] // numel(window), shape[-1] // groups

    def left(group: Dim, row: Dim, k: Coord) -> tuple[Index, list[Any]]:
        item, *pixel = ix.unravel(row, shape[:-1])
        taps = ix.unravel(ix.div(k, channels), window)
        coords = [
            ix.add(ix.add(ix.mul(pixel[n], strides[n]), ix.mul(taps[n], dilation[n])), -before[n])
            for n in range(len(window))
        ]
        padded = (n for n in range(len(window)) if before[n] or after[n])
        channel = ix.add(ix.mod(k, channels), ix.mul(group, channels))
        at = Index(image, (item, *coords, channel))
        return at, [ix.inside(coords[n], image[1 + n]) for n in padded]

    return Product(
        groups,
        numel(shape[:-1]),
        columns,
        depth=filters[1],
        run=channels,
        transposed=True,
        left=left,
        right=lambda group, n, k: Index(filters, (ix.add(ix.mul(group, columns), n), k)),
        place=lambda group, row, c: Index.in_row(shape, row, ix.add(c, ix.mul(group, columns))),
    )


def describe(call: Any) -> Product:
    return (_matmul if op_name(call) == "tessera.tiled_matmul" else _convolution)(call)
