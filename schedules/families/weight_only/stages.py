"""The stages of a `quantized_matmul` kernel that run its fused producers and consumers."""

import math

from tessera_tvm.ir.types import Dim, as_expr, type_shape
from tessera_tvm.runtime.quantized_panels import BLOCK, PANEL
from tessera_tvm.schedules.common import Coord, Index, Vector, elementwise, functions, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.routines import call_routine
from tessera_tvm.schedules.families.weight_only.activations import QuantizedRows, quantize_row
from tessera_tvm.schedules.families.weight_only.operators import QuantizedGemm
from tessera_tvm.schedules.families.weight_only.plans import QuantizedPlan
from tessera_tvm.schedules.families.weight_only.task import Block, Panels

_TASK_ELEMENTS = 1 << 13  # of the activations that one task quantizes


def quantize_rows(kernel: CpuKernel, plan: QuantizedPlan, m: Dim, rows: QuantizedRows) -> None:
    e, gemm, left = kernel.e, QuantizedGemm(kernel.call), kernel.call.args[0]
    with e.tasks(m, gemm.k, _TASK_ELEMENTS if plan.tasks > 1 else 0) as row:
        staged = e.local("staged", "float32", gemm.blocks * BLOCK)

        def stage(k: Coord) -> None:
            e.put(staged, k, kernel.read(left, Index.in_row(type_shape(left.ty), row, k)))

        if gemm.k % BLOCK:
            e.put(staged, ix.Lanes(gemm.k - gemm.k % BLOCK, BLOCK), vec.number(0, "float32"))
        e.for_lanes(gemm.k, plan.lanes, stage, rolled=True)
        blocks = as_expr(gemm.blocks)
        call_routine(e, quantize_row, plan.dot, plan.lanes, staged, blocks, rows, as_expr(row))


def prefetch_scales(kernel: CpuKernel, panels: Panels) -> None:
    """Prefetches a task's scales, for which its epilogue would otherwise wait on memory."""
    with kernel.e.rolled([panels.count], "panel") as (panel,):
        kernel.e.prefetch(kernel.memory[kernel.call.args[2]], (panels.first + panel) * PANEL)


def write_results(
    kernel: CpuKernel, plan: QuantizedPlan, rows: QuantizedRows, panels: Panels, block: Block
) -> None:
    """Scales a block's sums, runs the epilogue, and stores the kernel's results."""
    e, gemm, scales = kernel.e, QuantizedGemm(kernel.call), kernel.memory[kernel.call.args[2]]
    start, width = (ix.div(x, gemm.matrices) * PANEL for x in (panels.first, panels.count))
    columns = ix.min(gemm.n - start, width) if gemm.n % PANEL else width
    lanes = math.gcd(PANEL, plan.lanes * max(elementwise.interleaving(kernel.graph), gemm.matrices))
    with e.rolled([block.rows], "row") as (offset,):
        row = e.let(ix.add(block.top, offset), "row")
        base = e.let((offset * panels.count - panels.first) * PANEL, "base")
        unit, correction = (e.keep(e.get(x, row)) for x in (rows.units, rows.corrections))

        def product(column: Coord, matrix: int) -> Vector:
            others = ix.div(ix.first(column), PANEL) + matrix if gemm.gate else 0  # panels before
            place = ix.add(column, e.let(others * PANEL))
            biased = e.get(block.sums, ix.add(place, base))
            total = vec.subtract(biased, vec.splat(correction, ix.lane_count(column)))
            return e.keep(e.keep(vec.cast(total, "float32") * e.get(scales, place)) * unit)

        def store(column: Coord) -> None:
            value = product(column, 0)
            if gemm.gate:
                value = e.keep(functions.libm(e, gemm.gate, value)) * product(column, 1)
            kernel.write(Index.in_row(kernel.shape, row, column), value)

        e.for_lanes(columns, lanes, store, start, rolled=True)
