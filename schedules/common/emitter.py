"""The base class of the CPU and GPU emitters, which adds registers and vectors to `Loops`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

from tvm import ir, tirx

from tessera_tvm.ir.loops import Loops, Variable, load
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.vector import Vector

Combine = Callable[[Vector, Vector], Vector]


class Register(Variable):
    """A mutable scalar or vector. The code generator keeps it in a machine register."""

    def __init__(self, loops: Loops, value: Vector, name: str) -> None:
        self._count = ix.lane_count(value)
        super().__init__(loops, name, value)

    def set(self, value: Vector) -> None:
        super().set(vec.splat(value, self._count))


class Emitter(Loops):
    simt = False  # on a GPU, a vector's lanes are separate scalars, and exp2 is an instruction
    strict = False  # whether the target has strict numerics
    fma = False  # whether `a * b + c` is rounded only once

    def register(self, value: Vector, name: str = "acc") -> Register:
        return Register(self, value, name)

    @contextmanager
    def ranges(self, extents: Sequence[Dim], name: str = "i") -> Iterator[list[Dim]]:
        """Opens one loop for each extent, outermost first, and yields their variables."""
        with ExitStack() as stack:
            yield [stack.enter_context(self.range(extent, name)) for extent in extents]

    def keep(self, value: Vector, name: str = "v") -> Vector:
        """Computes a value once, at this point, and returns an expression that reads it.

        It uses a register, not a TIR binding, to hide the value from TVM's simplifier, which treats
        floats as real numbers and fails on vector comparisons.
        """
        if isinstance(value, ir.Constant):
            return value
        if vec.element(value) == "bool":
            return tirx.Not(vec.equal(self.keep(vec.cast(value, "int8"), name), 0))
        return self.register(value, name).get()

    def get(self, array: tirx.Buffer, at: Coord) -> Vector:
        return load(array, ix.expr(at))

    def put(self, array: tirx.Buffer, at: Coord, value: Vector) -> None:
        self.store(array, vec.splat(value, ix.lane_count(at)), ix.expr(at))

    def any_lane(self, condition: Vector) -> Vector:
        """Tells whether a condition holds in some lane. It emits nothing, so a loop may test it."""
        count = ix.lane_count(condition)
        if count == 1:
            return condition
        if self.simt:
            return reduce(tirx.Or, (vec.shuffle([condition], [lane]) for lane in range(count)))
        return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", condition)

    def reduce_lanes(self, value: Vector, combine: Combine) -> Vector:
        """Reduces a vector's lanes to a scalar, by combining halves."""
        count = ix.lane_count(value)
        if count == 1:
            return value
        half, lanes = count // 2, list(range(count))
        low, high = vec.shuffle([value], lanes[:half]), vec.shuffle([value], lanes[half : 2 * half])
        total = self.reduce_lanes(self.keep(combine(low, high)), combine)
        return self.keep(combine(total, vec.shuffle([value], lanes[-1:]))) if count % 2 else total
