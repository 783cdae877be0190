"""Chooses how a CPU sorts or selects, from the length of the rows and the number of results."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, is_static, numel, same_dim, type_shape
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES
from tessera_tvm.schedules.cpu.loops import task_grain
from tessera_tvm.schedules.families.sort.operators import NTH_ELEMENT
from tessera_tvm.schedules.families.sort.team import BLOCK
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two

_REASONS = {
    "sort": "the rows are short, or much of each is wanted",
    "extract": "a pass for each of a few results is cheapest",
    "bound": "the minima of groups leave a few keys to sort",
    "bracket": "bisection leaves a few keys to sort",
}
_SHORT_VECTORS = 16  # of 32-bit keys; counting beats a radix sort up to about this length
_BISECTION_CYCLES = 700  # the part of bracketing and collecting that no short row avoids


@dataclass(frozen=True)
class SelectionPlan(Plan):
    method: str  # one of `_REASONS`
    extract_below: int  # rows of a symbolic length below this use "extract" instead
    lanes: int
    short: int  # the most keys to sort by counting; more are sorted by radix
    digit_bits: int
    cores: int
    grain: int  # the fewest elements in a piece of a row

    PLAIN: ClassVar = {"method": "sort", "extract_below": 0, "short": 0, "cores": 1}


def row_sizes(call: ir.Call) -> tuple[Dim, Dim, Dim]:
    """Returns the number of rows, their length, and the number of results in each."""
    *leading, length = type_shape(call.args[0].ty)
    return numel(leading), length, type_shape(ops.result_types(call)[0])[-1]


def _cycles(method: str, length: int, count: int, lanes: int) -> int:
    """Estimates the time that a method takes for a short row."""
    vectors = ix.ceil_div(length, lanes)
    if method == "sort":
        return (vectors + 2) * length
    if method == "extract":
        return count * (3 * vectors + 30)
    return _BISECTION_CYCLES + 3 * vectors + 30 * count


def _method(call: ir.Call, lanes: int) -> str:
    _, length, count = row_sizes(call)
    methods = ["bracket"] if op_name(call) == NTH_ELEMENT.name else ["bound", "extract"]
    if not is_static((length, count)):
        return "sort" if same_dim(length, count) else methods[0]
    if 3 * count > length:
        methods = methods[1:]
    return min(["sort", *methods], key=lambda method: _cycles(method, length, count, lanes))


def choose(call: ir.Call, target: CpuTarget) -> SelectionPlan:
    (_, length, count), dtype = row_sizes(call), ops.result_dtype(call)
    method = _method(call, lanes := target.lanes(dtype))
    extracted: Iterable[int] = ()
    if method == "bound" and isinstance(count, int) and not isinstance(length, int):
        extracted = (
            n
            for n in powers_of_two(1, 1 << 12)
            if _cycles("extract", n, count, lanes) < _cycles("bound", n, count, lanes)
        )
    return SelectionPlan(
        _REASONS[method],
        method,
        max(extracted, default=-1) + 1,
        lanes,
        short=_SHORT_VECTORS * target.vector_bytes // 4,
        digit_bits=(target.l1_bytes // LINE_BYTES).bit_length() - 1,  # a bucket for each line
        cores=target.cores,
        # Bisection makes many short passes, each of which is a parallel loop if a row is split.
        grain=task_grain(target) * (4 if method == "bracket" else 1),
    )


def space(default: SelectionPlan, call: ir.Call, target: CpuTarget) -> Space[SelectionPlan]:
    knobs: Knobs = {
        "short": [0, *powers_of_two(16, 512)],
        "digit_bits": range(6, 13),
        "cores": powers_of_two(1, 4 * target.cores),
        "grain": powers_of_two(BLOCK, 1 << 18),
    }
    return Space(default, knobs)
