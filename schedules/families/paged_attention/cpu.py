"""The CPU implementation of paged attention, which cuts a ragged batch into tasks.

A sequence with many queries is cut along those, and one with few along its keys. What orders a sum
depends only on the sequence's own sizes, so neither threads nor other sequences change its bits.
"""

from typing import NamedTuple

from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.attention.cpu_staging import Task
from tessera_tvm.schedules.families.paged_attention import cpu_plans
from tessera_tvm.schedules.families.paged_attention.cpu_decode import Decoder
from tessera_tvm.schedules.families.paged_attention.cpu_pages import Sequence
from tessera_tvm.schedules.families.paged_attention.cpu_plans import PagedPlan
from tessera_tvm.schedules.families.paged_attention.cpu_prompt import PromptAttention
from tessera_tvm.schedules.families.paged_attention.cpu_states import (
    States,
    most_queries,
    state_size,
)
from tessera_tvm.schedules.families.paged_attention.operator import Layer
from tessera_tvm.schedules.family import Implementation

_TASKS, _SHORTEST_SPLIT = 24, 8  # for one sequence that decodes, at most; in pages
_TOKEN, _TASK, _STATE = _STARTS = range(3)  # what is counted over the sequences before each


class _Cut(NamedTuple):
    """How the work of one sequence and one head of the keys is cut."""

    decodes: ir.Expr
    parts: Dim
    first_page: Dim  # the first that some query sees
    pages: Dim

    @property
    def is_split(self) -> ir.Expr:
        return vec.both(self.decodes, self.parts > 1)


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: PagedPlan) -> None:
        self.kernel, self.e, self.plan, self.layer = kernel, kernel.e, plan, Layer(kernel.call)
        width = plan.vectors * plan.lanes
        share = ix.div(self.layer.tokens * self.layer.heads, width * plan.tasks)
        self.span = self.e.let(ix.max(ix.min(share, plan.panels), 1) * width, "span")

    def emit(self) -> None:
        e, rows = self.e, self.layer.sequences
        with e.scratch("starts", "int64", len(_STARTS) * (rows + 1)) as self.starts:
            self._count()
            tasks, states = (self._start(rows, kind) for kind in (_TASK, _STATE))
            size = ix.max(states, 1) * state_size(self.layer)
            with e.scratch("saved", self.kernel.dtype, size) as saved:
                with e.range(tasks, "task", parallel=True) as task:
                    self._attend(task, saved)
                with e.when(states > 0), e.range(rows, "row", parallel=True) as row:
                    self._merge(row, saved)

    def _start(self, row: Dim, kind: int) -> Dim:
        return self.e.let(self.e.get(self.starts, row * len(_STARTS) + kind), "start")

    def _sequence(self, row: Dim) -> tuple[Sequence, _Cut]:
        e, layer = self.e, self.layer
        sequence = Sequence(self.kernel, row, self._start(row, _TOKEN))
        first = e.let(ix.div(layer.first_seen(sequence.length), layer.slots), "first_page")
        end = layer.end_seen(sequence.length + sequence.count - 1, sequence.keys)
        pages = e.let(ix.max(ix.ceil_div(end, layer.slots) - first, 0), "pages")
        splits = ix.min(ix.div(pages, _SHORTEST_SPLIT), ix.ceil_div(_TASKS, layer.kv_heads))
        decodes = vec.both(sequence.queries > 0, sequence.queries <= most_queries(layer))
        parts = vec.select(decodes, ix.max(splits, 1), ix.ceil_div(sequence.queries, self.span))
        return sequence, _Cut(decodes, e.let(parts, "parts"), first, pages)

    def _count(self) -> None:
        """Finds each sequence's first token, first task and first saved state."""
        e = self.e
        for kind in _STARTS:
            e.put(self.starts, kind, as_expr(0))
        with e.rolled([self.layer.sequences], "row") as (row,):
            sequence, cut = self._sequence(row)
            tasks = cut.parts * self.layer.kv_heads
            own = sequence.count, tasks, vec.select(cut.is_split, tasks * sequence.queries, 0)
            for kind, count in zip(_STARTS, own, strict=True):
                e.put(self.starts, (row + 1) * len(_STARTS) + kind, self._start(row, kind) + count)

    def _row_of(self, task: Dim) -> Dim:
        e = self.e
        low, high = e.register(as_expr(0), "low"), e.register(as_expr(self.layer.sequences), "high")
        with e.loop_while(low.get() + 1 < high.get()):
            middle = e.let(ix.div(low.get() + high.get(), 2), "middle")
            with e.when(self._start(middle, _TASK) <= task):
                low.set(middle)
            with e.otherwise():
                high.set(middle)
        return e.let(low.get(), "row")

    def _attend(self, task: Dim, saved: tirx.Buffer) -> None:
        e, row = self.e, self._row_of(task)
        sequence, cut = self._sequence(row)
        number = e.let(task - self._start(row, _TASK), "number")
        head, part = e.let(ix.div(number, cut.parts), "head"), e.let(ix.mod(number, cut.parts))
        with e.when(cut.decodes), e.outlined("decode"):
            first, pages = e.share(cut.pages, part, cut.parts)
            first = e.let(cut.first_page + first, "first_page")
            states = Decoder(sequence, self.plan, head).attend(first, first + pages)
            with e.rolled([sequence.queries], "query") as (query,):
                with e.when(cut.is_split):
                    states.save(
                        query, saved, self._start(row, _STATE) + number * sequence.queries + query
                    )
                with e.otherwise():
                    states.finish(query, sequence.place(head, query))
        with (
            e.otherwise()
        ):  # under a causal mask the last queries take longest, so they start first
            first = e.let((cut.parts - 1 - part) * self.span, "first_query")
            own = Task(row, head, first, e.let(ix.min(first + self.span, sequence.queries), "end"))
            PromptAttention(sequence, self.plan).attend(own, own)

    def _merge(self, row: Dim, saved: tirx.Buffer) -> None:
        """Combines, in order, the states that the splits of a sequence's keys have saved."""
        e, (sequence, cut) = self.e, self._sequence(row)
        first, states = self._start(row, _STATE), States(sequence, self.plan.lanes, 1)
        with e.when(cut.is_split), e.rolled([self.layer.kv_heads, sequence.queries]) as at:
            head, query = at
            states.reset(0)
            with e.rolled([cut.parts], "part") as (part,):
                states.merge(0, saved, first + (head * cut.parts + part) * sequence.queries + query)
            states.finish(0, sequence.place(head, query))


IMPLEMENTATION = Implementation(
    PagedPlan, cpu_plans.choose, lambda kernel, plan: _Emitter(kernel, plan).emit()
)
