"""The running state of a reduction on a CPU, and how terms and other states are added to it."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_expr, is_float
from tessera_tvm.schedules.common import Combine, Coord, Emitter, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.reduction import terms

State = list[Vector]  # its parts have equally many lanes, and each lane is a state of its own

_IGNORING_NAN: dict[Combine, Combine] = {vec.maximum: vec.larger, vec.minimum: vec.smaller}


class Accumulator(ABC):
    dtypes: tuple[str, ...]  # of a state's parts

    @abstractmethod
    def start(self, lanes: int, first: Callable[[], Vector]) -> State:
        """Returns the state of no terms. `first` reads the first of all the result's terms."""

    @abstractmethod
    def add(self, state: State, bundle: Sequence[Vector]) -> State: ...

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    @abstractmethod
    def results(self, state: State) -> list[Vector]: ...


class Total(Accumulator):
    """A sum, a product, a maximum or a minimum, accumulated in `dtype`.

    A bundle is combined pairwise before it is widened, so a wide total costs next to nothing.
    """

    def __init__(self, kernel: CpuKernel, kind: str, dtype: str, divisor: Dim = 1) -> None:
        self.kernel, self.dtypes, self.divisor = kernel, (dtype,), divisor
        self.combine, self.identity = terms.combiner(kind, dtype)

    def start(self, lanes: int, first: Callable[[], Vector]) -> State:
        return [vec.splat(vec.number(self.identity, self.dtypes[0]), lanes)]

    def add(self, state: State, bundle: Sequence[Vector]) -> State:
        e, (dtype,) = self.kernel.e, self.dtypes
        if not is_float(dtype):
            total = _pairwise(e, self.combine, [vec.cast(x, dtype) for x in bundle])
        elif self.combine in _IGNORING_NAN and len(bundle) > 1:
            has_nan = reduce(vec.either, map(tirx.isnan, bundle))  # one test covers two terms
            extreme = _pairwise(e, _IGNORING_NAN[self.combine], bundle)
            total = vec.select(has_nan, math.nan, extreme)
        else:
            total = _pairwise(e, self.combine, bundle)
        return self.merge(state, [e.keep(vec.cast(total, dtype))])

    def merge(self, a: State, b: State) -> State:
        return [self.kernel.e.keep(self.combine(a[0], b[0]))]

    def results(self, state: State) -> list[Vector]:
        return [terms.divided(self.kernel, state[0], self.divisor)]


class Together(Accumulator):
    """Several totals of the same terms."""

    def __init__(self, totals: Sequence[Total]) -> None:
        self.totals, self.dtypes = totals, tuple(x.dtypes[0] for x in totals)

    def start(self, lanes: int, first: Callable[[], Vector]) -> State:
        return [x.start(lanes, first)[0] for x in self.totals]

    def add(self, state: State, bundle: Sequence[Vector]) -> State:
        return [x.add([state[n]], bundle)[0] for n, x in enumerate(self.totals)]

    def merge(self, a: State, b: State) -> State:
        return [x.merge([a[n]], [b[n]])[0] for n, x in enumerate(self.totals)]

    def results(self, state: State) -> list[Vector]:
        return [x.results([state[n]])[0] for n, x in enumerate(self.totals)]


class Moments(Accumulator):
    """The mean and the variance of `count` float32 terms, in one pass.

    The state is a pivot, and the sums of the terms' distances from it and of their squares. The
    pivot is one of the terms, so a large mean cancels before anything is squared. If it is an
    outlier the variance loses a factor of `count` in precision, which float64 has to spare.
    """

    dtypes = ("float64",) * 3

    def __init__(self, e: Emitter, count: Dim) -> None:
        self.e, self.count = e, count

    def start(self, lanes: int, first: Callable[[], Vector]) -> State:
        zero = vec.splat(vec.number(0, "float64"), lanes)
        pivot = self.e.register(zero, "pivot")
        with self.e.when(as_expr(self.count) > 0):
            term = self.e.keep(first())
            finite = vec.select(tirx.abs(term) < vec.like(math.inf, term), term, 0)
            pivot.set(vec.cast(finite, "float64"))
        return [pivot.get(), zero, zero]

    def add(self, state: State, bundle: Sequence[Vector]) -> State:
        e, pivot = self.e, state[0]
        distances = [e.keep(vec.cast(term, "float64") - pivot) for term in bundle]
        squares = reduce(
            lambda total, x: e.keep(x * x + total), distances[1:], distances[0] * distances[0]
        )
        return self.merge(state, [pivot, _pairwise(e, operator.add, distances), squares])

    def merge(self, a: State, b: State) -> State:
        return [a[0], self.e.keep(a[1] + b[1]), self.e.keep(a[2] + b[2])]

    def results(self, state: State) -> list[Vector]:
        e, (pivot, total, squares) = self.e, state
        count = e.register(vec.cast(as_expr(self.count), "float64")).get()
        share = vec.splat(e.keep(vec.like(1, count) / count), ix.lane_count(total))
        offset = e.keep(total * share)
        variance = vec.larger(vec.like(0, total), e.keep(squares * share - offset * offset))
        return [vec.cast(x, "float32") for x in (pivot + offset, variance)]


def _pairwise(e: Emitter, combine: Combine, values: Sequence[Vector]) -> Vector:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return e.keep(combine(*(_pairwise(e, combine, x) for x in (values[:half], values[half:]))))


class StateRegisters:
    """A mutable state."""

    def __init__(self, e: Emitter, state: State) -> None:
        self._parts = [e.register(part) for part in state]

    def get(self) -> State:
        return [register.get() for register in self._parts]

    def set(self, state: State) -> None:
        for register, part in zip(self._parts, state, strict=True):
            register.set(part)


class StateArray:
    """An array of states, with a buffer for each part."""

    def __init__(self, e: Emitter, buffers: Sequence[tirx.Buffer]) -> None:
        self._e, self._buffers = e, buffers

    def get(self, at: Coord) -> State:
        return [self._e.keep(self._e.get(array, at)) for array in self._buffers]

    def put(self, at: Coord, state: State) -> None:
        for array, part in zip(self._buffers, state, strict=True):
            self._e.put(array, at, part)
