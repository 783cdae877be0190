"""The plans of the `factorization` family."""

from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.types import is_static, type_shape
from tessera_tvm.schedules.cpu.loops import task_grain
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two, typical

_SMALL = 16  # the most rows or columns with which a vector of matrices stays well within L1


@dataclass(frozen=True)
class FactorPlan(Plan):
    across: bool  # whether each lane holds a matrix of its own, rather than a column
    lanes: int
    rows: int  # of a register tile; they divide its width
    vectors: int  # of a register tile, and so of a panel
    grain: int  # elements per parallel task; 0 keeps the kernel on one thread

    PLAIN: ClassVar = {"across": False, "lanes": 1, "rows": 1, "vectors": 1, "grain": 0}


def _is_small(call: ir.Call) -> bool:
    sides = [side for x in call.args for side in type_shape(x.ty)[1:]]
    return is_static(sides) and max(sides) <= _SMALL


def choose(call: ir.Call, target: CpuTarget) -> FactorPlan:
    lanes, count = target.lanes(ops.result_dtype(call)), type_shape(call.args[0].ty)[0]
    # Half of the registers hide the latency of an FMA, and a panel should fill a cache line.
    vectors = 4 if target.vector_bytes == 16 and target.registers > 16 else 2
    rows = min(target.registers // 2 // vectors, lanes * vectors)
    across = _is_small(call) and 2 * typical(count) >= lanes
    reason = "a small matrix in each lane" if across else "panels that are a register tile wide"
    return FactorPlan(reason, across, lanes, rows, vectors, task_grain(target))


def space(default: FactorPlan, call: ir.Call, target: CpuTarget) -> Space[FactorPlan]:
    knobs: Knobs = {"grain": [0, *powers_of_two(1024, 1 << 18)]}
    if _is_small(call):
        knobs["across"] = (False, True)
    if not default.across:
        knobs |= {"rows": (2, 4, 8), "vectors": (1, 2, 3, 4)}
    return Space(default, knobs, lambda x: x.lanes * x.vectors % x.rows == 0)
