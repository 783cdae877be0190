"""The small rules, mutator and postprocessors that we add to MetaSchedule's own."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator

from tvm import ir, s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import SBlockRV

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.tuning.metaschedule.tiles import vector_count

_STRIP_ROWS = [4, 8, 16, 32, 64]

Nest = tuple[s_tir.SBlockRealize, tuple[tirx.For, ...]]  # a block, and the loops around it


def _is_product(value: ir.Expr) -> bool:
    """Tells whether a float multiplication may give the value, with no rounding after it."""
    if isinstance(value, tirx.Select):
        return _is_product(value.true_value) or _is_product(value.false_value)
    if isinstance(value, ir.Call) and getattr(value.op, "name", "").endswith("if_then_else"):
        return any(map(_is_product, value.args))
    return isinstance(value, tirx.Mul) and "float" in str(value.ty)


@derived_object
class ExactInline(ms.schedule_rule.PyScheduleRule):
    """Applies an `AutoInline` rule, except to a product, which an FMA would then not round."""

    def __init__(self, inline: ms.ScheduleRule, into_producer: bool) -> None:
        self.inline, self.into_producer = inline, into_producer

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def clone(self) -> ExactInline:
        return ExactInline(self.inline, self.into_producer)

    def apply(self, sch: s_tir.Schedule, block: SBlockRV) -> list[s_tir.Schedule]:
        if sch.get(block).name_hint == "root":
            return [sch]
        producers = sch.get_producers(block) if self.into_producer else [block]
        stores = [x for each in producers for x in nodes_in(sch.get(each).body, tirx.BufferStore)]
        return [sch] if any(_is_product(x.value) for x in stores) else self.inline.apply(sch, block)


@derived_object
class Strips(ms.schedule_rule.PyScheduleRule):
    """May cut the last stage of a stencil into strips of rows, in which its producers can run."""

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def clone(self) -> Strips:
        return Strips()

    def apply(self, sch: s_tir.Schedule, block: SBlockRV) -> list[s_tir.Schedule]:
        axes = sch.get(block).iter_vars
        if len(axes) < 2 or any(x.iter_type != tirx.IterVar.DataPar for x in axes):
            return [sch]
        producers, loops = sch.get_producers(block), sch.get_loops(block)
        if sch.get_consumers(block) or not producers or len(loops) != len(axes):
            return [sch]
        if any(sch.get(x).init is not None for x in producers):
            return [sch]
        cut, odds = sch.copy(), [1 / len(_STRIP_ROWS)] * len(_STRIP_ROWS)
        cut.split(loops[-2], [None, cut.sample_categorical(_STRIP_ROWS, odds)])
        return [sch, cut]


@derived_object
class MutateChoice(ms.mutator.PyMutator):
    """Moves a few of a trace's categorical decisions, such as a tile's sizes, to nearby ones."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def clone(self) -> MutateChoice:
        return MutateChoice(self.random.getrandbits(32))

    def apply(self, trace: s_tir.Trace, _: object) -> s_tir.Trace | None:
        samples = [x for x in trace.insts if x.kind.name == "SampleCategorical"]
        if not (samples := [x for x in samples if len(x.attrs[0]) > 1]):
            return None
        for sample in self.random.sample(samples, min(self.random.randint(1, 2), len(samples))):
            old = int(trace.get_decision(sample))
            others = [n for n in range(len(sample.attrs[0])) if n != old]
            odds = [float(getattr(x, "value", x)) for x in sample.attrs[1]]
            (new,) = self.random.choices(others, [odds[n] / abs(n - old) for n in others])
            trace = trace.with_decision(sample, new, remove_postproc=True)
        return trace


@derived_object
class Require(ms.postproc.PyPostproc):
    """Rejects a candidate unless `holds` is true of each of its reductions."""

    def __init__(self, holds: Callable[[Nest], bool]) -> None:
        self.holds = holds

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def clone(self) -> Require:
        return Require(self.holds)

    def apply(self, sch: s_tir.Schedule) -> bool:
        return all(map(self.holds, reductions(sch.mod["main"].body)))


def reductions(statement: tirx.Stmt, loops: tuple[tirx.For, ...] = ()) -> Iterator[Nest]:
    if isinstance(statement, tirx.For):
        yield from reductions(statement.body, (*loops, statement))
    elif isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from reductions(part, loops)
    elif isinstance(statement, s_tir.SBlockRealize):
        if any(x.iter_type == tirx.IterVar.CommReduce for x in statement.block.iter_vars):
            yield statement, loops
        else:
            yield from reductions(statement.block.body, loops)


def reduction_order(nest: Nest) -> list[int]:
    """Lists the reduction axes that a block's loops step through, from the outermost loop in."""
    realize, loops = nest
    axes = {
        var: n
        for n, axis in enumerate(realize.block.iter_vars)
        if axis.iter_type == tirx.IterVar.CommReduce
        for var in symbols_in(realize.iter_values[n])
    }
    moving = (x.loop_var for x in loops if getattr(x.extent, "value", None) != 1)
    return [axis for axis, _ in itertools.groupby(axes[x] for x in moving if x in axes)]


def fits_registers(target: CpuTarget, nest: Nest) -> bool:
    """Tells whether the loops that a rule has unrolled and vectorized leave no spills."""
    realize, loops = nest
    lanes = target.lanes(str(realize.block.writes[0].source.dtype))
    rows = (x.extent.value for x in loops if x.kind == tirx.ForKind.UNROLLED)
    widths = (x.extent.value for x in loops if x.kind == tirx.ForKind.VECTORIZED)
    return math.prod(rows) * math.prod(vector_count(x, lanes) for x in widths) < target.registers
