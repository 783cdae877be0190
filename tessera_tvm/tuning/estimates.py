"""Estimates what a kernel costs, for targets on which nothing can be measured."""

from tvm import ir, relax, s_tir, tirx

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.ir.ops import result_types
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import as_dim, nbytes
from tessera_tvm.schedules import costs
from tessera_tvm.schedules.common import traces
from tessera_tvm.schedules.plan import TYPICAL_SIZE, typical
from tessera_tvm.tuning.tasks import Task, shape_at, size_at

_HERTZ = 2e9  # a nominal clock rate, since only ratios of times matter to a search
_LAUNCH_SECONDS = 2e-6


def bandwidth(target: Target) -> float:
    """Returns a typical memory bandwidth for the target, in bytes per second."""
    return 10e9 * min(target.cores, 16) if isinstance(target, CpuTarget) else target.bandwidth


def tensor_bytes(task: Task) -> int:
    """Returns the size of a kernel's operands and results, at the task's first set of sizes."""
    types = [*(x.ty for x in task.tensors), *result_types(task.call)]
    return sum(nbytes(shape_at(x, task.sizes[0]), str(x.dtype)) for x in types)


def symbol_values(task: Task) -> traces.Values:
    """Returns the values of a TIR kernel's own symbols, at the task's first set of sizes."""
    sizes, values = task.sizes[0], dict[ir.Var, int]()
    operands = [x.ty if isinstance(x.ty, relax.TensorType) else x for x in task.call.args[1].fields]
    for parameter, given in zip(
        task.function.params, [*operands, *result_types(task.call)], strict=False
    ):
        if tirx.is_buffer_var(parameter):
            values |= zip(parameter.shape, shape_at(given, sizes), strict=False)
        elif "int" in str(parameter.ty):
            values[parameter] = size_at(as_dim(given), sizes)
    return tuple(values.get(x, TYPICAL_SIZE) for x in traces.symbols_of(task.function))


def _operations(statement: tirx.Stmt | None) -> float:
    """Counts the arithmetic on loaded values in a function's body, taking every branch."""
    if isinstance(statement, tirx.For):
        return typical(as_dim(statement.extent)) * _operations(statement.body)
    if isinstance(statement, tirx.SeqStmt):
        return sum(map(_operations, statement.seq))
    if isinstance(statement, s_tir.SBlockRealize):
        return _operations(statement.block.body)
    if isinstance(statement, tirx.IfThenElse):
        return _operations(statement.then_case) + _operations(statement.else_case)
    if isinstance(statement, tirx.While | tirx.AttrStmt):
        return _operations(statement.body)
    is_store = isinstance(statement, tirx.BufferStore)
    return max(len(nodes_in(statement, ir.TensorLoad)) - 1, 1) if is_store else 0


def flops(task: Task) -> float:
    if isinstance(task.function, tirx.PrimFunc):
        return _operations(traces.specialized(task.function, symbol_values(task)).body)
    return float(costs.flops(task.anchor, lambda ty: tuple(shape_at(ty, task.sizes[0]))))


def seconds(task: Task) -> float:
    """Returns a roofline estimate of one call of the kernel."""
    target = task.options.target
    if isinstance(target, CpuTarget):
        is_scalar = task.family.name == "fallback"  # its default schedule has no register tiles
        flops_per_cycle = target.cores * (1 if is_scalar else target.vector_bytes)
    else:
        flops_per_cycle = target.sms * (2048 if task.key.dtype.endswith("16") else 256)
    compute, memory = flops(task) / flops_per_cycle / _HERTZ, tensor_bytes(task) / bandwidth(target)
    return max(compute, memory) + _LAUNCH_SECONDS
