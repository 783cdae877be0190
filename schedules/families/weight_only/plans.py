"""The plans of the `quantized_matmul` family. Its sums are exact, so all give the same bits."""

from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.runtime.quantized_panels import BLOCK
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.families.weight_only.amx_tiles import MOST_ROWS
from tessera_tvm.schedules.families.weight_only.operators import QuantizedGemm
from tessera_tvm.schedules.families.weight_only.task import STREAMS, Machine
from tessera_tvm.schedules.plan import Plan, Space, powers_of_two

_MAX_TILE_ROWS = 6  # every smaller tile is compiled too
_BLOCK_ROWS = 24, 96  # the least and the most that a task multiplies
_AMX_BLOCK_ROWS = 48, 128


@dataclass(frozen=True)
class QuantizedPlan(Plan):
    dot: str  # the name of the micro-kernel
    lanes: int
    registers: int
    rows: int  # the height of the tallest register tile, and of a strip
    strips: int  # per task, at most
    panels: int  # per task, at most, unless there are only a few rows
    tasks: int  # a small GEMM is cut until it has so many; 1 keeps any on one thread
    amx: bool = False  # whether AMX takes more than `rows` rows; `strips` then counts its pairs

    PLAIN: ClassVar = {"rows": 1, "strips": 1, "panels": STREAMS, "tasks": 1, "amx": False}

    @property
    def machine(self) -> Machine:
        return Machine(self.dot, self.lanes, self.registers)


def _tile_rows(machine: Machine) -> int:
    """Prefers a tile that reads a whole bundle, unless that leaves it very few rows."""
    heights = range(_MAX_TILE_ROWS, 0, -1)
    wide = (rows for rows in heights if rows >= 3 and machine.fits(rows, STREAMS))
    return next(wide, None) or next((rows for rows in heights if machine.fits(rows, 1)), 1)


def choose(call: ir.Call, target: CpuTarget) -> QuantizedPlan:
    machine = Machine(microkernels.for_int16(target).name, target.lanes(), target.registers)
    rows, row_bytes = _tile_rows(machine), 2 * BLOCK * QuantizedGemm(call).blocks
    amx = target.has_amx and machine.dot == "vpdpbusd"
    (least, most), height = (_AMX_BLOCK_ROWS, MOST_ROWS) if amx else (_BLOCK_ROWS, rows)
    return QuantizedPlan(
        "weights are read as four streams, while a block of 16-bit activations stays in L2",
        *machine,
        rows,
        strips=min(max(target.l2_bytes // 4 // row_bytes, least), most) // height,
        panels=4 * STREAMS,
        tasks=target.cores,
        amx=amx,
    )


def space(default: QuantizedPlan, call: ir.Call, target: CpuTarget) -> Space[QuantizedPlan]:
    heights = [n for n in range(1, _MAX_TILE_ROWS + 1) if default.machine.fits(n, 1)]
    knobs = {"strips": powers_of_two(2, 64), "panels": powers_of_two(STREAMS, 64)}
    return Space(default, {"rows": heights, **knobs, "tasks": [target.cores, 4 * target.cores]})
