"""The two transforms around Winograd's products, a tile and a register of channels at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tessera_tvm.ir import winograd
from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Dim, type_shape
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.cpu.emitter import CpuEmitter, CpuKernel
from tessera_tvm.schedules.cpu.pointwise import LoopPlan, choose
from tessera_tvm.schedules.family import Family


def _mixed(e: CpuEmitter, matrix: np.ndarray, values: Sequence[Vector]) -> list[Vector]:
    results = []
    for row in matrix:
        # Starting from a factor of one saves a multiplication.
        terms = sorted(
            ((float(f), x) for f, x in zip(row, values, strict=True) if f), key=lambda t: t[0] != 1
        )
        total = None
        for factor, value in terms:
            term = value if factor == 1 else value * vec.like(factor, value)
            total = e.keep(term if total is None else term + total)
        results.append(total)
    return results


def _transform(
    e: CpuEmitter,
    matrix: np.ndarray,
    lanes: int,
    read: Callable[[Dim, int], Vector],
    write: Callable[[Dim, list[Vector]], None],
    columns: Dim,
) -> None:
    """`matrix @ tile @ matrix.T`. `write` takes each of the first `columns` of that."""
    outputs, inputs = matrix.shape
    half = e.local("half", "float32", inputs * outputs * lanes)

    def slot(row: Dim, column: Dim) -> Coord:
        return ix.lanes_at(ix.mul(ix.add(ix.mul(row, outputs), column), lanes), lanes)

    with e.range(inputs, "y") as y:
        for x, value in enumerate(_mixed(e, matrix, [read(y, x) for x in range(inputs)])):
            e.put(half, slot(y, x), value)
    with e.range(columns, "x") as x:
        write(x, _mixed(e, matrix, [e.keep(e.get(half, slot(y, x))) for y in range(inputs)]))


def _spread(kernel: CpuKernel, number: Dim, channels: Coord) -> None:
    e, call, lanes = kernel.e, kernel.call, ix.lane_count(channels)
    tile, (batch, height, width, _) = int(call.attrs["tile"]), type_shape(call.args[0].ty)
    item, *corner = ix.unravel(number, (batch, *dims(call.attrs["counts"])))
    top, left = (
        e.let(ix.mul(c, tile) - n) for c, n in zip(corner, dims(call.attrs["before"]), strict=True)
    )

    def read(y: Dim, x: int) -> Vector:
        row, column = ix.add(top, y), ix.add(left, x)
        place = item, ix.clamp(row, height), ix.clamp(column, width), channels
        inside = vec.both(ix.inside(row, height), ix.inside(column, width))
        return e.keep(vec.select(inside, vec.splat(kernel.read(call.args[0], place), lanes), 0))

    def write(x: Dim, values: list[Vector]) -> None:
        for y, value in enumerate(values):
            kernel.write(Index(kernel.shape, (ix.add(x, y * (tile + 2)), number, channels)), value)

    _transform(e, winograd.matrices(tile)[0], lanes, read, write, tile + 2)


def _gather(kernel: CpuKernel, number: Dim, channels: Coord) -> None:
    e, call, lanes = kernel.e, kernel.call, ix.lane_count(channels)
    tile, (batch, height, width, _) = int(call.attrs["tile"]), kernel.shape
    item, *corner = ix.unravel(number, (batch, ix.ceil_div(height, tile), ix.ceil_div(width, tile)))
    top, left = (e.let(ix.mul(c, tile)) for c in corner)

    def read(y: Dim, x: int) -> Vector:
        return kernel.read(call.args[0], (ix.add(ix.mul(y, tile + 2), x), number, channels))

    def write(x: Dim, values: list[Vector]) -> None:
        column = e.local("column", "float32", tile * lanes)  # so that fused operators appear once
        for y, value in enumerate(values):
            e.put(column, ix.lanes_at(y * lanes, lanes), value)
        with e.range(ix.least(height - top, tile) if height % tile else tile, "y") as y:
            at = Index(kernel.shape, (item, ix.add(top, y), ix.add(left, x), channels))
            kernel.write(at, e.get(column, ix.lanes_at(ix.mul(y, lanes), lanes)))

    _transform(
        e,
        winograd.matrices(tile)[2],
        lanes,
        read,
        write,
        ix.least(width - left, tile) if width % tile else tile,
    )


def emit(kernel: CpuKernel, plan: LoopPlan) -> None:
    spreads = op_name(kernel.call) == "tessera.winograd_input"
    stacked: Any = kernel.call if spreads else kernel.call.args[0]
    places, tiles, channels = type_shape(stacked.ty)
    with kernel.e.tasks(tiles, places * channels, plan.grain) as number:
        kernel.e.for_lanes(
            channels, plan.lanes, partial(_spread if spreads else _gather, kernel, number)
        )


_ANCHORS = ("tessera.winograd_input", "tessera.winograd_output")
WINOGRAD = Family("winograd", _ANCHORS, LoopPlan, choose, emit, inlined=())
