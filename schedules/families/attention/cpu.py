"""The CPU implementation of attention, which divides the queries among its three emitters."""

from collections.abc import Sequence

from tvm import ir

from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.types import Dim, is_static, numel, type_shape
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.attention import cpu_plans, operator
from tessera_tvm.schedules.families.attention.cpu_bf16 import Bf16FlashAttention
from tessera_tvm.schedules.families.attention.cpu_decode import Decoder
from tessera_tvm.schedules.families.attention.cpu_flash import FlashAttention
from tessera_tvm.schedules.families.attention.cpu_plans import AttentionPlan
from tessera_tvm.schedules.families.attention.cpu_staging import Task
from tessera_tvm.schedules.family import Implementation, Tiling
from tessera_tvm.schedules.plan import Space, fields_of, typical

_MAX_HEAD_SIZE = 512  # a head's state lives on the stack


def _fit_tile(tile: Sequence[int], space: Space[AttentionPlan], call: ir.Call) -> Fields:
    """Finds a plan for the tile (queries, keys, unused). Keys count only if sums may reorder."""
    default, queries = space.default, min(tile[0], typical(type_shape(call.ty)[1]))
    fields = fields_of(default) | {"panels": ix.ceil_div(queries, default.vectors * default.lanes)}
    if "keys" in space.knobs:
        fields["keys"] = max(tile[1] // default.key_rows, 1) * default.key_rows
    return fields


def _emit(kernel: CpuKernel, plan: AttentionPlan) -> None:
    e, (batch, queries, heads, _) = kernel.e, kernel.shape
    flash = (Bf16FlashAttention if plan.dot else FlashAttention)(kernel, plan)
    singles, panels = e.let(cpu_plans.single_queries(queries), "singles"), plan.panels
    together = e.let(queries - singles, "together")
    if plan.tasks:
        share = ix.div(numel((batch, heads, ix.ceil_div(together, flash.width))), plan.tasks)
        panels = e.keep(ix.expr(ix.max(ix.min(share, panels), 1)))
    span = e.let(ix.mul(panels, flash.width), "span")
    blocks = e.let(ix.ceil_div(together, span), "blocks")
    decoder = Decoder(kernel, plan.lanes, together)
    parts = e.let(ix.mul(singles, decoder.splits), "parts")
    grid = (batch, heads, ix.add(blocks, parts))

    def flash_task(item: Dim, head: Dim, part: Dim) -> Task:
        """Under a causal mask the last queries take longest, so they start first."""
        first = e.let(ix.mul(blocks - 1 - part, span), "first_query")
        return Task(item, head, first, e.let(ix.min(together, first + span), "end"))

    with e.range(numel(grid), "task", parallel=True) as task:
        item, head, part = (e.let(c) for c in ix.unravel(task, grid))
        if not isinstance(blocks, int) or blocks:
            with e.when(ix.expr(part) < blocks):
                is_last = ix.expr(part) + 1 >= blocks
                after = ix.unravel(task + vec.select(is_last, ix.expr(parts + 1), 1), grid)
                flash.attend(flash_task(item, head, part), flash_task(*map(e.let, after)))
        if not isinstance(singles, int) or singles:
            with e.when(ix.expr(part) >= blocks):
                row, split = map(e.let, ix.unravel(part - blocks, (singles, decoder.splits)))
                decoder.attend(item, head, e.let(together + row), split)
    decoder.merge()


def accepts(call: ir.Call) -> bool:
    sizes = [type_shape(operand.ty)[-1] for operand in call.args[1:3]]
    return is_static(sizes) and all(0 < n <= _MAX_HEAD_SIZE for n in sizes)


IMPLEMENTATION = Implementation(
    AttentionPlan,
    cpu_plans.choose,
    _emit,
    cpu_plans.space,
    key=operator.tuning_key,
    tiling=Tiling(
        _fit_tile, lambda x, call: operator.elements_read(call, x.panels * x.vectors * x.lanes)
    ),
)
