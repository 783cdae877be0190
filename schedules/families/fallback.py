"""The family of kernels that arrive as TIR: TVM's definitions, `custom_kernel`s and the user's.

On a CPU, the outer spatial loops go to the thread pool, and LLVM vectorizes the innermost. On a
GPU, an outermost parallel loop becomes a launch with a thread per iteration. Loops that are already
bound to threads keep their shape, and anything else runs on one thread. A tuned plan replaces all
that with a MetaSchedule trace.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import tvm_ffi
from tvm import ir, s_tir, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir.loops import arrays_of
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import as_dim, as_expr, numel, same_dim
from tessera_tvm.schedules.common import blocks, ix, traces
from tessera_tvm.schedules.cpu.loops import task_grain
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tessera_tvm.schedules.gpu.launches import array_bytes
from tessera_tvm.schedules.plan import Knobs, P, Plan, Space, powers_of_two

_EXTENT = "thread_extent"


@dataclass(frozen=True)
class CpuPlan(Plan):
    parallel: bool
    trace: str = ""  # replaces the default schedule; see `common/traces.py`

    PLAIN: ClassVar = {"parallel": False, "trace": ""}


def _with_traces(space: Space[P], function: tirx.PrimFunc) -> Space[P]:
    """Lets tuning try MetaSchedule's traces too, if it can schedule the function."""
    if not blocks.accepts_traces(function):
        return space
    return replace(
        space, fits=lambda x: traces.applies(function, vars(x)["trace"]), takes_traces=True
    )


def _choose_cpu(function: tirx.PrimFunc, target: CpuTarget) -> CpuPlan:
    if not blocks.has_blocks(function):
        return CpuPlan("its loops are given explicitly", False)
    sizes = [numel(map(as_dim, p.shape)) for p in arrays_of(function)]
    if all(isinstance(size, int) and size <= task_grain(target) for size in sizes):
        return CpuPlan("too small to share between threads", False)
    return CpuPlan("outer spatial loops are shared between threads", True)


def _cpu_space(default: CpuPlan, function: tirx.PrimFunc, target: CpuTarget) -> Space[CpuPlan]:
    knobs: Knobs = {"parallel": (False, True)} if blocks.accepts_traces(function) else {}
    return _with_traces(Space(default, knobs), function)


def _emit_cpu(function: tirx.PrimFunc, plan: CpuPlan, target: CpuTarget) -> tirx.PrimFunc:
    def default(plain: tirx.PrimFunc) -> tirx.PrimFunc:
        return blocks.parallelize(plain, keep_innermost=True) if plan.parallel else plain

    # This is for TVM's own pipeline. Ours does it again, once allocations have their places.
    return blocks.with_safe_vectors(traces.scheduled(function, plan.trace, default))


@dataclass(frozen=True)
class GpuPlan(Plan):
    threads: int
    parallel: bool  # whether to parallelize the spatial loops of a function with blocks
    trace: str = ""  # replaces the default schedule; see `common/traces.py`

    PLAIN: ClassVar = {"trace": ""}


def _thread_axes(statement: tirx.Stmt) -> list[tirx.AttrStmt]:
    return [x for x in nodes_in(statement, tirx.AttrStmt) if x.attr_key == _EXTENT]


def _choose_gpu(function: tirx.PrimFunc, target: GpuTarget) -> GpuPlan:
    loops = nodes_in(function.body, tirx.For)
    if _thread_axes(function.body) or any(loop.thread_binding is not None for loop in loops):
        return GpuPlan("it is bound to threads already", 0, False)
    if not blocks.has_blocks(function):
        return GpuPlan("a thread for each iteration of its parallel loops", target.warp, False)
    return GpuPlan("a thread for each element of each stage", 128, True)


def _gpu_space(default: GpuPlan, function: tirx.PrimFunc, target: GpuTarget) -> Space[GpuPlan]:
    if not default.threads:
        return Space(default, {})
    return _with_traces(Space(default, {"threads": powers_of_two(target.warp, 512)}), function)


def _lower_blocks(function: tirx.PrimFunc) -> tirx.PrimFunc:
    passes = s_tir.transform
    return blocks.apply(
        function,
        passes.CanonicalizeLoop(),
        passes.LowerCrossThreadReduction(),  # so that it is refused by name, not miscompiled
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LiftThreadBinding(),
        passes.CompactBufferAllocation(),
        passes.UnifyThreadBinding(),
        passes.LowerMatchBuffer(),
        passes.LowerOpaqueBlock(),
    )


def _statements(body: tirx.Stmt) -> list[tirx.Stmt]:
    if isinstance(body, tirx.SeqStmt):
        return [x for part in body.seq for x in _statements(part)]
    return [body]


def _is_parallel(statement: tirx.Stmt) -> bool:
    is_parallel = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL
    return is_parallel or bool(_thread_axes(statement))


def _is_declaration(statement: tirx.Stmt) -> bool:
    if isinstance(statement, tirx.Bind):
        return not nodes_in(statement.value, ir.TensorLoad)
    return isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer)


def _merge_serial(statements: list[tirx.Stmt]) -> Iterator[tirx.Stmt]:
    """Merges adjacent serial statements, so that they share one launch."""
    groups = itertools.groupby(statements, lambda x: _is_parallel(x) or _is_declaration(x))
    for apart, group in groups:
        run = list(group)
        yield from run if apart or len(run) == 1 else [tirx.SeqStmt(run)]


def _unless_failed(e: GpuEmitter) -> AbstractContextManager[None]:
    """Skips the kernel after a failed check, since it may trust an index that was rejected."""
    return e.when(tirx.call_extern("bool", "call.is_sound"))


def _error(what: str) -> CompileError:
    hint = "bind the outermost loops to blockIdx and threadIdx, or leave all of them unbound"
    return CompileError(f"a TIR function {what}", code="E_TILE_LOWERING", hints=hint)


def _launch_bound(e: GpuEmitter, statement: tirx.Stmt) -> None:
    """Emits a launch for a statement whose loops are bound to blocks and threads already."""
    if not (isinstance(statement, tirx.AttrStmt) and statement.attr_key == _EXTENT):
        raise _error("binds threads inside another statement")
    axes = _thread_axes(statement)
    extents = {str(x.node.thread_tag): as_dim(x.value.astype("int64")) for x in axes}
    if any(not same_dim(extents[str(x.node.thread_tag)], x.value.astype("int64")) for x in axes):
        raise _error("binds loops of different lengths to one thread axis")
    tags = [[f"{kind}Idx.{axis}" for axis in "zyx"] for kind in ("block", "thread")]
    if unknown := set(extents).difference(*tags):
        raise _error(f"binds a loop to {min(unknown)}")
    grid, block_shape = ([extents.get(tag, 1) for tag in group] for group in tags)
    if not isinstance(numel(block_shape), int):
        raise _error("has a symbolic number of threads")

    def unbound(node: tirx.AttrStmt) -> tirx.Stmt:
        return node.body if node.attr_key == _EXTENT else node

    def allocate(node: tirx.AllocBuffer) -> tirx.Stmt:
        if not node.buffer.scope().startswith("shared"):
            return node
        if not isinstance(nbytes := array_bytes(node.buffer), int):
            raise _error("has a shared array of symbolic size")
        return e.allocate_shared(node.buffer, nbytes)

    with e.launch(numel(grid), numel(block_shape)) as block, _unless_failed(e):
        coords = (*ix.unravel(block, grid), *ix.unravel(e.thread, block_shape))
        values = dict(zip(itertools.chain(*tags), coords, strict=True))
        for var, tag in {x.node.var: str(x.node.thread_tag) for x in axes}.items():
            e.add(tirx.Bind(var, as_expr(values[tag]).astype(str(var.ty))))
        body = tvm_ffi.structural_map(statement, (tirx.AttrStmt, unbound))
        e.add(tvm_ffi.structural_map(body, (tirx.AllocBuffer, allocate)))


def _emit_gpu(function: tirx.PrimFunc, plan: GpuPlan, target: GpuTarget) -> tirx.PrimFunc:
    finish = partial(_with_launches, plan=plan, target=target)

    def default(plain: tirx.PrimFunc) -> tirx.PrimFunc:
        return finish(blocks.parallelize(plain, keep_innermost=False) if plan.parallel else plain)

    return traces.scheduled(function, plan.trace, default, finish)


def _with_launches(function: tirx.PrimFunc, plan: GpuPlan, target: GpuTarget) -> tirx.PrimFunc:
    if function.attrs.get("s_tir", False):
        function = _lower_blocks(function)
    attributes = {x.attr_key for x in nodes_in(function.body, tirx.AttrStmt)}
    if "virtual_thread" in attributes or (plan.trace and _EXTENT in attributes):
        loops = tirx.transform
        virtual = s_tir.transform.InjectVirtualThread()
        function = blocks.with_safe_vectors(function)
        function = blocks.apply(
            function, loops.FlattenBuffer(), loops.VectorizeLoop(), virtual, loops.UnrollLoop()
        )
    if _thread_axes(function.body):
        function = blocks.apply(
            function, *map(s_tir.transform.ThreadSync, ("shared", "shared.dyn"))
        )
    e, statements = GpuEmitter(target), _statements(function.body)
    if any(isinstance(x, tirx.Bind) and not _is_declaration(x) for x in statements):
        # A value that is loaded here exists in only one thread, so all later code runs there.
        first = next(n for n, x in enumerate(statements) if not _is_declaration(x))
        if _thread_axes(function.body):
            raise _error("reads memory before it binds threads")
        statements[first:] = [tirx.SeqStmt([*statements[first:], tirx.Evaluate(0)])]
    for statement in _merge_serial(statements):
        if _is_declaration(statement):
            e.add(statement)
        elif _thread_axes(statement):
            _launch_bound(e, statement)
        elif _is_parallel(statement):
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
