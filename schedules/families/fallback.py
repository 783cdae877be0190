"""Kernels that arrive as TIR: TVM's own definitions, the front ends' loops, and the user's.

An outermost parallel loop becomes a launch with a thread for each iteration, loops that are bound
to threads already keep their shape, and anything else runs on one thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import tvm_ffi
from tvm import ir, s_tir, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir.loops import arrays_of
from tessera_tvm.ir.types import as_dim, as_expr, numel, same_dim
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.blocks import (
    accepts_traces,
    apply,
    apply_trace,
    parallelize,
    trace_applies,
)
from tessera_tvm.schedules.cpu.loops import task_grain
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tessera_tvm.schedules.gpu.launches import array_bytes, nodes_in
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two

_EXTENT = "thread_extent"


@dataclass(frozen=True)
class CpuPlan(Plan):
    parallel: bool
    trace: str = ""  # of MetaSchedule's rules, in place of our own schedule

    PLAIN: ClassVar = {"parallel": False, "trace": ""}


def _choose_cpu(function: Any, target: CpuTarget) -> CpuPlan:
    if not function.attrs.get("s_tir", False):
        return CpuPlan("its loops were written by hand", False)
    sizes = [numel(map(as_dim, p.shape)) for p in arrays_of(function)]
    if all(isinstance(size, int) and size <= task_grain(target) for size in sizes):
        return CpuPlan("too small to share between threads", False)
    return CpuPlan("outer spatial loops are shared between threads", True)


def _cpu_space(default: CpuPlan, function: tirx.PrimFunc, target: CpuTarget) -> Space[CpuPlan]:
    if not accepts_traces(function):
        return Space(default, {})
    knobs: Knobs = {"parallel": (False, True)}
    return Space(default, knobs, lambda x: trace_applies(function, x.trace), takes_traces=True)


def _emit_cpu(function: Any, plan: CpuPlan, target: CpuTarget) -> Any:
    if plan.trace:
        return apply_trace(function, plan.trace)
    return parallelize(function, keep_innermost=True) if plan.parallel else function


@dataclass(frozen=True)
class GpuPlan(Plan):
    threads: int
    parallel: bool  # find the parallel loops of a function that has blocks
    trace: str = ""  # of MetaSchedule's rules, in place of our own schedule

    PLAIN: ClassVar = {"trace": ""}


def _axes(statement: Any) -> list[Any]:
    return [x for x in nodes_in(statement, tirx.AttrStmt) if x.attr_key == _EXTENT]


def _choose_gpu(function: Any, target: GpuTarget) -> GpuPlan:
    loops = nodes_in(function.body, tirx.For)
    if _axes(function.body) or any(loop.thread_binding is not None for loop in loops):
        return GpuPlan("it is bound to threads already", 0, False)
    if not function.attrs.get("s_tir", False):
        return GpuPlan("a thread for each iteration of its parallel loops", target.warp, False)
    return GpuPlan("a thread for each element of each stage", 128, True)


def _gpu_space(default: GpuPlan, function: tirx.PrimFunc, target: GpuTarget) -> Space[GpuPlan]:
    knobs: Knobs = {"threads": powers_of_two(target.warp, 512)} if default.threads else {}
    if not default.threads or not accepts_traces(function):
        return Space(default, knobs)
    return Space(default, knobs, lambda x: trace_applies(function, x.trace), takes_traces=True)


def _lower_blocks(function: Any) -> Any:
    blocks = s_tir.transform
    return apply(
        function,
        blocks.CanonicalizeLoop(),
        blocks.LowerCrossThreadReduction(),  # so that one is refused by name, and not miscompiled
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.LiftThreadBinding(),
        blocks.CompactBufferAllocation(),
        blocks.UnifyThreadBinding(),
        blocks.LowerMatchBuffer(),
        blocks.LowerOpaqueBlock(),
    )


def _statements(body: Any) -> Iterator[Any]:
    for part in body.seq if isinstance(body, tirx.SeqStmt) else ():
        yield from _statements(part)
    if not isinstance(body, tirx.SeqStmt):
        yield body


def _is_spread(statement: Any) -> bool:
    is_parallel = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL
    return is_parallel or bool(_axes(statement))


def _is_declaration(statement: Any) -> bool:
    if isinstance(statement, tirx.Bind):
        return not nodes_in(statement.value, ir.TensorLoad)
    return isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer)


def _joined(statements: list[Any]) -> Iterator[Any]:
    """Neighbours that run on one thread share a launch."""
    for apart, group in itertools.groupby(
        statements, lambda x: _is_spread(x) or _is_declaration(x)
    ):
        run = list(group)
        yield from run if apart or len(run) == 1 else [tirx.SeqStmt(run)]


def _unless_failed(e: GpuEmitter) -> Any:
    """Such a kernel may trust an index that an earlier kernel's guard has refused."""
    return e.when(tirx.call_extern("bool", "call.is_sound"))


def _refusal(what: str) -> CompileError:
    hint = "bind the outermost loops to blockIdx and threadIdx, or leave all of them unbound"
    return CompileError(f"a TIR function {what}", code="E_TILE_LOWERING", hints=hint)


def _launch_bound(e: GpuEmitter, statement: Any) -> None:
    if not (isinstance(statement, tirx.AttrStmt) and statement.attr_key == _EXTENT):
        raise _refusal("binds threads inside another statement")
    axes = _axes(statement)
    extents = {str(x.node.thread_tag): as_dim(x.value.astype("int64")) for x in axes}
    if any(not same_dim(extents[str(x.node.thread_tag)], x.value.astype("int64")) for x in axes):
        raise _refusal("binds loops of different lengths to one thread axis")
    tags = [[f"{kind}Idx.{axis}" for axis in "zyx"] for kind in ("block", "thread")]
    if unknown := set(extents).difference(*tags):
        raise _refusal(f"binds a loop to {min(unknown)}")
    grid, block_shape = ([extents.get(tag, 1) for tag in group] for group in tags)
    if not isinstance(numel(block_shape), int):
        raise _refusal("has a symbolic number of threads")

    def unbound(node: Any) -> Any:
        return node.body if node.attr_key == _EXTENT else node

    def placed(node: Any) -> Any:
        if not node.buffer.scope().startswith("shared"):
            return node
        if not isinstance(nbytes := array_bytes(node.buffer), int):
            raise _refusal("has a shared array of symbolic size")
        return e.allocate_shared(node.buffer, nbytes)

    with e.launch(numel(grid), numel(block_shape)) as block, _unless_failed(e):
        coords = (*ix.unravel(block, grid), *ix.unravel(e.thread, block_shape))
        values = dict(zip(itertools.chain(*tags), coords, strict=True))
        for var, tag in {x.node.var: str(x.node.thread_tag) for x in axes}.items():
            e.add(tirx.Bind(var, as_expr(values[tag]).astype(str(var.ty))))
        body = tvm_ffi.structural_map(statement, (tirx.AttrStmt, unbound))
        e.add(tvm_ffi.structural_map(body, (tirx.AllocBuffer, placed)))


def _emit_gpu(function: Any, plan: GpuPlan, target: GpuTarget) -> Any:
    if function.attrs.get("s_tir", False):
        if plan.trace:
            function = apply_trace(function, plan.trace)
        elif plan.parallel:
            function = parallelize(function, keep_innermost=False)
        function = _lower_blocks(function)
    if _axes(function.body):
        function = apply(function, *map(s_tir.transform.ThreadSync, ("shared", "shared.dyn")))
    e, statements = GpuEmitter(target), list(_statements(function.body))
    if any(isinstance(x, tirx.Bind) and not _is_declaration(x) for x in statements):
        # A value that is read from memory lives in one thread, and so must all that follows it.
        first = next(n for n, x in enumerate(statements) if not _is_declaration(x))
        if _axes(function.body):
            raise _refusal("reads memory before it binds threads")
        statements[first:] = [tirx.SeqStmt([*statements[first:], tirx.Evaluate(0)])]
    for statement in _joined(statements):
        if _is_declaration(statement):
            e.add(statement)
        elif _axes(statement):
            _launch_bound(e, statement)
        elif _is_spread(statement):
            count = as_dim(statement.extent.astype("int64"))
            with e.for_each(count, plan.threads) as item, _unless_failed(e):
                var = statement.loop_var
                e.add(tirx.Bind(var, item.astype(str(var.ty)) + statement.min))
                e.add(statement.body)
        else:
            with e.launch(1, 1), _unless_failed(e):
                e.add(statement)
    return function.with_body(e.body())


FALLBACK = Family(
    "fallback",
    cpu=Implementation(CpuPlan, _choose_cpu, _emit_cpu, _cpu_space),
    gpu=Implementation(GpuPlan, _choose_gpu, _emit_gpu, _gpu_space),
)
