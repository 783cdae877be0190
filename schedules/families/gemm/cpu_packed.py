"""The CPU GEMM whose right operand was packed beforehand, as weights are.

Each row tile prefetches its share of the next panels, so that loading the weights overlaps with
arithmetic. The left operand is read in place.
"""

from functools import partial

from tessera_tvm.ir.types import Dim, is_one
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.register_tile import UNROLL, Tile
from tessera_tvm.schedules.families.gemm.cpu_blocked import BlockedGemm
from tessera_tvm.schedules.families.gemm.cpu_operands import operands_of, step_bytes
from tessera_tvm.schedules.families.gemm.cpu_plans import FEW_TILES, NEAR_BYTES, GemmPlan
from tessera_tvm.schedules.families.gemm.problem import PackedGemm


class PackedEmitter(BlockedGemm):
    def __init__(self, kernel: CpuKernel, plan: GemmPlan) -> None:
        self.gemm = PackedGemm(kernel.call)
        super().__init__(kernel, plan, self.gemm, plan.passes)
        self.operands = operands_of(kernel, self.width)
        self.panel_size = ix.mul(self.gemm.k, self.width)

    def narrowed(self, group: Dim) -> Dim:
        """With few rows, single panels keep the prefetches close ahead."""
        if isinstance(self.tiles.count, int) or is_one(group):
            return group
        return vec.select(self.tiles.count <= FEW_TILES, ix.expr(1), ix.expr(group))

    def row_offset(self, row: int) -> Dim:
        return self.gemm.row_offset(self.item, self.row_number(row))

    def sweep(self, tile: Tile, offsets: list[Dim], p: Dim) -> None:
        e, plan, gemm, k_pass = self.e, self.plan, self.gemm, self.k_pass
        number = ix.add(ix.mul(gemm.right_matrix(self.item), self.panel_count), self.first_panel)
        panel = e.let(ix.mul(ix.add(number, p), self.panel_size), "panel")
        run, cut = gemm.run, plan.passes > 1 and is_one(gemm.segments)
        if cut:
            run = ix.mul(ix.ceil_div(gemm.run, plan.passes * UNROLL), UNROLL)
        with e.range(gemm.segments if plan.passes == 1 else 1, "segment") as inner:
            segment = ix.add(k_pass, inner)
            start = e.let(ix.mul(segment, run), "start")
            shift = start if cut else e.let(gemm.segment_offset(segment), "shift")
            source = e.let(ix.add(panel, ix.mul(start, self.width)), "source")

            # Prefetch what is read after this: the panel's next pass, or else the next group.
            ahead = ix.add(source, ix.mul(self.panel_size, self.group))
            if plan.passes > 1:
                later = ix.expr(ix.add(source, ix.mul(run, self.width)))
                next_group = ix.expr(ix.add(panel, ix.mul(self.panel_size, self.group)))
                ahead = vec.select(k_pass + 1 < plan.passes, later, next_group)
            if not isinstance(self.tiles.count, int) or self.tiles.count == 1:
                near = ix.add(source, int(NEAR_BYTES / step_bytes(self.kernel.call)))
                ahead = vec.select(ix.expr(self.tiles.count) <= 1, ix.expr(near), ix.expr(ahead))
            pace = e.let(ix.ceil_div(UNROLL * self.width, self.count), "pace")
            ahead = e.let(
                ix.add(ahead, ix.mul(ix.mul(self.nth, pace), ix.div(run, UNROLL))), "ahead"
            )
            gap = e.let(ix.div(pace, max(plan.prefetches, 1)), "gap")

            line, operands = int(LINE_BYTES / step_bytes(self.kernel.call)), self.operands

            def prefetch(block: Dim) -> None:
                first = ix.add(ahead, ix.mul(block, pace))
                if plan.prefetches:
                    operands.prefetch(first)
                if plan.prefetches == 2:  # this costs less than a branch
                    operands.prefetch(ix.add(first, gap))
                elif plan.prefetches > 2:
                    with e.when(ix.expr(pace) > line):  # with many tiles, a line each is enough
                        for n in range(1, plan.prefetches):
                            operands.prefetch(ix.add(first, ix.mul(n, gap)))

            tile.accumulate(
                e.let(ix.max(ix.min(run, gemm.run - start), 0), "run") if cut else run,
                lambda row, k: operands.left(ix.add(ix.add(offsets[row], shift), k)),
                partial(operands.right, source),
                self.multiply_add,
                prefetch,
            )
