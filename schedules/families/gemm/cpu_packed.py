"""The CPU GEMM whose right operand was packed beforehand, as weights are.

Each row tile prefetches its share of the next panels, so that loading the weights overlaps with
arithmetic. The left operand is read in place.
"""

from tvm import tirx

from tessera_tvm.ir import loops
from tessera_tvm.ir.types import Dim, Value, as_expr, is_one
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.microkernels import word_bits
from tessera_tvm.schedules.cpu.panel_sweep import (
    Operand,
    Panels,
    Prefetch,
    Rows,
    Sums,
    TileShape,
    sweep,
)
from tessera_tvm.schedules.cpu.register_tile import UNROLL, RowTiles
from tessera_tvm.schedules.families.gemm.cpu_blocked import BlockedGemm
from tessera_tvm.schedules.families.gemm.cpu_plans import (
    FEW_TILES,
    NEAR_BYTES,
    PAGE_BYTES,
    GemmPlan,
    step_bytes,
)
from tessera_tvm.schedules.families.gemm.operators import group_of
from tessera_tvm.schedules.families.gemm.problem import PackedGemm


class PackedEmitter(BlockedGemm):
    def __init__(self, kernel: CpuKernel, plan: GemmPlan) -> None:
        self.gemm = PackedGemm(kernel.call)
        passes: Dim = plan.passes
        if plan.streams:  # with few rows, a pass reads a page for each stream
            panel_bytes = self.gemm.k * plan.vectors * plan.lanes * step_bytes(kernel.call)
            short = max(int(panel_bytes) // (plan.streams * PAGE_BYTES), plan.passes)
            is_few = RowTiles(self.gemm.m, plan.rows).count <= FEW_TILES
            passes = vec.select(is_few, ix.expr(short), ix.expr(plan.passes))
            passes = kernel.e.let(kernel.e.keep(passes), "passes")
        super().__init__(kernel, plan, self.gemm, passes)
        self.left, self.right = map(self._operand, kernel.call.args[:2])
        self.panel_size = ix.mul(self.gemm.k, self.width)

    def _operand(self, tensor: Value) -> Operand:
        """Returns a stored tensor. A dot product micro-kernel loads it in words."""
        array, group = self.kernel.memory[tensor], group_of(self.kernel.call)
        if group == 1:
            return Operand(array, str(tensor.ty.dtype))
        dtype = f"int{word_bits(str(tensor.ty.dtype), group)}"
        words = loops.buffer(f"{array.name}_words", (ix.div(array.shape[0], group),), dtype)
        self.e.add(tirx.DeclBuffer(words, data=array.data))
        return Operand(words, dtype)

    def narrowed(self, group: Dim) -> Dim:
        """With few rows, single panels keep the prefetches close ahead."""
        if isinstance(self.tiles.count, int) or is_one(group):
            return group
        return vec.select(self.tiles.count <= FEW_TILES, ix.expr(1), ix.expr(group))

    def waiting_tiles(self) -> int:
        if self.plan.streams and self.plan.passes == 1:
            return min(self.plan.tiles, FEW_TILES)
        return super().waiting_tiles()

    def start_pass(self) -> None:
        """Finds the pass's part of K, which is one segment, a part of the only one, or all."""
        e, gemm = self.e, self.gemm
        self.length = self.run = gemm.run
        if not is_one(self.passes) and is_one(gemm.segments):
            self.length = ix.mul(ix.ceil_div(gemm.run, ix.mul(self.passes, UNROLL)), UNROLL)
            if self.plan.streams:
                self.length = self.opaque(self.length, "length")
            self.shift = start = e.let(ix.mul(self.k_pass, self.length), "start")
            self.run = e.let(ix.max(ix.min(self.length, gemm.run - start), 0), "run")
            if ix.is_multiple(gemm.run, UNROLL):
                self.run = ix.mul(ix.div(self.run, UNROLL), UNROLL)
        else:
            self.shift = e.let(gemm.segment_offset(self.k_pass), "shift")
        number = ix.add(ix.mul(gemm.right_matrix(self.item), self.panel_count), self.first_panel)
        self.panel = e.let(ix.mul(number, self.panel_size), "panel")
        self.source = e.let(ix.add(self.panel, ix.mul(self.k_pass, self.length * self.width)))

    def start_tile(self) -> None:
        offsets = (
            self.gemm.row_offset(self.item, self.row_number(n)) for n in range(self.plan.rows)
        )
        self.starts = tuple(as_expr(self.e.let(ix.add(x, self.shift), "row")) for x in offsets)
        self.prefetches = (self._prefetch(),) if self.plan.prefetches else ()

    def _prefetch(self) -> Prefetch:
        """Returns the tile's share of what is read next: the next pass, or else the next group."""
        e, plan, step = self.e, self.plan, step_bytes(self.kernel.call)
        ahead = ix.add(self.panel, ix.mul(self.panel_size, self.group))
        if not is_one(self.passes):
            later = ix.expr(ix.add(self.source, ix.mul(self.length, self.width)))
            ahead = vec.select(self.k_pass + 1 < self.passes, later, ix.expr(ahead))
        if plan.streams:
            return self._prefetch_in_streams(ahead)
        if not isinstance(self.tiles.count, int) or self.tiles.count == 1:
            near = ix.add(self.source, int(NEAR_BYTES / step))
            ahead = vec.select(ix.expr(self.tiles.count) <= 1, ix.expr(near), ix.expr(ahead))
        pace = e.let(ix.ceil_div(UNROLL * self.width, self.count), "pace")
        share = ix.mul(ix.mul(self.nth, pace), ix.div(self.length, UNROLL))
        gap = as_expr(ix.div(pace, plan.prefetches))
        if plan.prefetches > 2:  # with many tiles, a line each is enough
            gap = vec.select(ix.expr(pace) > int(LINE_BYTES / step), gap, 0)
        start, stride = map(as_expr, (e.let(ix.add(ahead, share), "ahead"), self.panel_size))
        pace, gap = as_expr(pace), as_expr(e.let(gap))
        return Prefetch(self.right.array, start, stride, pace, plan.prefetches, gap)

    def _prefetch_in_streams(self, ahead: Dim) -> Prefetch:
        """Cuts what is read next into parts that are prefetched side by side.

        The hardware prefetcher follows a stream in each page, so it then has more loads in flight.
        """
        e, plan = self.e, self.plan
        line, streams = int(LINE_BYTES / step_bytes(self.kernel.call)), plan.streams
        pace = as_expr(e.let(ix.ceil_div(UNROLL * self.width, self.count), "pace"))
        is_cut = ix.expr(self.count) < FEW_TILES  # with more tiles, one stream keeps up
        gap = vec.select(pace > line, ix.div(pace, streams), 0)
        gap = e.let(vec.select(is_cut, ix.div(self.length * self.width, streams), gap), "gap")
        pace = e.let(vec.select(is_cut, ix.ceil_div(pace, streams), pace), "pace")
        start = e.let(ix.add(ahead, ix.mul(ix.mul(self.nth, pace), ix.div(self.length, UNROLL))))
        is_fast = vec.select(is_cut, as_expr(pace - line), 0)
        place = as_expr(start), as_expr(self.panel_size), as_expr(pace)
        return Prefetch(self.right.array, *place, plan.prefetches, gap, streams, is_fast)

    def multiply(self, shape: TileShape, sums: Sums) -> None:
        taps = self.gemm.segment_axes() if self.plan.passes == 1 else []
        counts, strides = (tuple(as_expr(tap[n]) for tap in taps) for n in (0, 1))
        rows = Rows(self.left, self.starts[: shape.rows], counts, strides)
        panels = Panels(self.right, as_expr(self.source), as_expr(self.panel_size))
        sweep(self.e, shape, sums, rows, panels, self.run, self.prefetches, self.shortest_call)
