"""The CPU kernel of the `quantized_matmul` family.

It first quantizes all rows. Then each task multiplies a block of them by a range of panels, and
runs the epilogue on the sums. The tasks are cut at run time, to suit the number of rows.
"""

from contextlib import AbstractContextManager, nullcontext

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.runtime.quantized_panels import BLOCK_LINES, PANEL
from tessera_tvm.schedules.common import Index, ix, vec
from tessera_tvm.schedules.cpu import amx
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.panel_sweep import epilogue_results
from tessera_tvm.schedules.cpu.routines import call_routine
from tessera_tvm.schedules.families.weight_only import amx_tiles, plans, stages
from tessera_tvm.schedules.families.weight_only.activations import ROW_WORDS, QuantizedRows
from tessera_tvm.schedules.families.weight_only.operators import QuantizedGemm
from tessera_tvm.schedules.families.weight_only.plans import QuantizedPlan
from tessera_tvm.schedules.families.weight_only.task import STREAMS, Block, Panels
from tessera_tvm.schedules.families.weight_only.tiles import multiply_block
from tessera_tvm.schedules.family import Implementation

_FEW_ROWS = 8  # memory is the limit for so few, so tasks take longer streams and equal shares
_LONG_STREAMS = 8  # times as many panels as with more rows
_TASK_PRODUCTS = 1 << 16  # fewer are not worth another thread


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: QuantizedPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.gemm = QuantizedGemm(kernel.call)
        self.m = self.opaque(self.gemm.m, "m")
        self.has_amx = plan.amx and not (isinstance(self.m, int) and self.m <= plan.rows)
        self.height = amx_tiles.MOST_ROWS if self.has_amx else plan.rows  # tasks take multiples

    def opaque(self, value: Dim, name: str) -> Dim:
        """Binds a size that TVM's simplifier would be slow to substitute into every index."""
        return value if isinstance(value, int) else self.e.let(self.e.keep(value), name)

    def emit(self) -> None:
        e, height = self.e, self.height
        words = ix.mul(ix.ceil_div(self.m, height), height * self.gemm.blocks * ROW_WORDS)
        strip = self._by_rows(
            self.plan.rows, amx_tiles.STRIP if self.has_amx else height, self.plan.rows
        )
        with (
            e.scratch("terms", "int32", words) as terms,
            e.scratch("units", "float32", self.m) as units,
            e.scratch("corrections", "int32", self.m) as corrections,
        ):
            self.rows = QuantizedRows(terms, units, corrections, as_expr(strip))
            stages.quantize_rows(self.kernel, self.plan, self.m, self.rows)
            self.multiply()

    def _by_rows(self, few: int, many: int, limit: int = _FEW_ROWS) -> Dim:
        if isinstance(self.m, int) or few == many:
            return few if few == many or self.m <= limit else many
        return vec.select(self.m <= limit, as_expr(few), as_expr(many))

    def _ranges(self, blocks: Dim, bundles: Dim) -> Dim:
        """Returns into how many ranges the panels are cut, given the number of blocks of rows."""
        gemm, plan = self.gemm, self.plan
        longest = _LONG_STREAMS * plan.panels, plan.panels
        needed = self._by_rows(*(ix.ceil_div(gemm.panels, n) for n in longest))
        worthwhile = ix.ceil_div(ix.mul(self.m, gemm.k * gemm.panels * PANEL), _TASK_PRODUCTS)
        wanted = ix.ceil_div(ix.clamp(worthwhile - 1, plan.tasks) + 1, ix.max(blocks, 1))
        return ix.min(ix.mul(ix.ceil_div(needed, wanted), wanted), bundles)

    def multiply(self) -> None:
        e, plan, gemm = self.e, self.plan, self.gemm
        strips = self.opaque(ix.ceil_div(self.m, self.height), "strips")
        blocks = self.opaque(ix.ceil_div(strips, plan.strips), "blocks")
        granule = self.opaque(
            self._by_rows(gemm.matrices, STREAMS), "granule"
        )  # of a range, in panels
        granules = self.opaque(ix.ceil_div(gemm.panels, granule), "granules")
        ranges = self.opaque(self._ranges(blocks, granules), "ranges")
        with e.range(ix.mul(blocks, ranges), "task", parallel=plan.tasks > 1) as task:
            block, part = (e.let(x) for x in ix.unravel(task, (blocks, ranges)))
            top, rows = self._share(strips, block, blocks, self.height, self.m)
            first, count = self._share(granules, part, ranges, granule, gemm.panels)
            words = self.kernel.memory[self.kernel.call.args[1]]
            panels = Panels(words, gemm.bits, *map(as_expr, (gemm.blocks, first, count)))
            stages.prefetch_scales(self.kernel, panels)
            (self._task_with_amx if self.has_amx else self._task)(panels, top, rows)

    def _expanded(self, words: Dim) -> AbstractContextManager[tirx.Buffer | None]:
        """Allocates room for 4-bit weights that are expanded to 8 bits."""
        return self.e.scratch("expanded", "int32", words) if self.gemm.bits == 4 else nullcontext()

    def _with_vectors(self, panels: Panels, block: Block, copy: tirx.Buffer | None) -> None:
        plan = self.plan
        call_routine(
            self.e, multiply_block, plan.machine, plan.rows, self.rows, panels, block, copy
        )

    def _task(self, panels: Panels, top: Dim, rows: Dim) -> None:
        with (
            self.e.scratch("sums", "int32", rows * panels.count * PANEL) as sums,
            self._expanded(STREAMS * self.gemm.blocks * BLOCK_LINES[8] * PANEL) as copy,
        ):
            self._with_vectors(panels, block := Block(as_expr(top), as_expr(rows), sums), copy)
            stages.write_results(self.kernel, self.plan, self.rows, panels, block)

    def _task_with_amx(self, panels: Panels, top: Dim, rows: Dim) -> None:
        """Runs the epilogue after each pair of strips, while their sums are in L1."""
        e, height, columns = self.e, self.height, PANEL // self.gemm.matrices
        takes_tiles, pairs = as_expr(self.m) > self.plan.rows, e.let(ix.ceil_div(rows, height))
        with (
            e.scratch("sums", "int32", height * panels.count * PANEL) as sums,
            self._expanded(amx_tiles.expanded_size(panels)) as copy,
            amx.configured(self.kernel, takes_tiles),
        ):
            source = panels
            if copy is not None:
                source = panels._replace(words=copy, bits=8, first=as_expr(0))
                with e.when(takes_tiles):
                    call_routine(e, amx_tiles.expand, panels, copy)
            with e.rolled([pairs], "pair") as (pair,):
                start = self.opaque(top + pair * height, "start")
                live = self.opaque(ix.min(rows - pair * height, height), "live")
                block = Block(as_expr(start), as_expr(live), sums)
                with e.when(takes_tiles):
                    corner = Index.in_row(self.kernel.shape, start, panels.first * columns)
                    results = epilogue_results(self.kernel, corner, as_expr(1))
                    ahead = self._upcoming(panels, pair, pairs, columns), results
                    call_routine(
                        e, amx_tiles.multiply_strips, self.rows.terms, source, block, *ahead
                    )
                if not isinstance(self.m, int):
                    with e.otherwise():
                        self._with_vectors(panels, block, copy)
                stages.write_results(self.kernel, self.plan, self.rows, panels, block)

    def _upcoming(self, panels: Panels, pair: Dim, pairs: Dim, columns: int) -> amx_tiles.Upcoming:
        """Returns a pair's share of the next task's weights. Few pairs leave no time for any."""
        after = panels.first + panels.count
        start = vec.select(after < self.gemm.panels, after, 0) * panels.size
        start += ix.div(pair * panels.count * panels.size, pairs)
        pace = ix.ceil_div(2 * BLOCK_LINES[panels.bits] * PANEL, pairs)
        pace = vec.select(as_expr(pairs) > 2, as_expr(pace), 0)
        sizes = self.e.let(start), self.e.let(pace), columns
        return amx_tiles.Upcoming(panels.words, *map(as_expr, sizes))

    def _share(self, count: Dim, part: Dim, parts: Dim, size: Dim, total: Dim) -> tuple[Dim, Dim]:
        """Cuts `total`, as `count` items of `size`, into parts. Returns one's start and length."""
        first, items = self.e.share(count, part, parts)
        start = self.opaque(ix.mul(first, size), "start")
        return start, self.opaque(ix.min(ix.mul(items, size), total - start), "length")


IMPLEMENTATION = Implementation(
    QuantizedPlan, plans.choose, lambda kernel, plan: _Emitter(kernel, plan).emit(), plans.space
)
