"""The `nonzero` family, which lists the coordinates of a mask's true elements in two kernels.

The first packs the mask into words and counts their bits. A cumulative sum of the counts sizes the
result, and tells the second kernel where each word's coordinates go, so both are parallel.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tvm import ir, tirx

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Shape, as_expr, numel, simplify, tensor_type, type_shape
from tessera_tvm.schedules.common import Coord, Emitter, Index, Vector, ix, vec
from tessera_tvm.schedules.common.kernel import E, Kernel
from tessera_tvm.schedules.cpu import bits
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, with_loop_plan
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import ThreadPlan, with_thread_plan
from tessera_tvm.schedules.plan import typical

_WORD = 64  # bits


class _Words:
    """Cuts a mask into rows, each of whole words, so that no vector crosses a long last axis."""

    def __init__(self, shape: Shape) -> None:
        long = (n for n in range(1, len(shape)) if typical(numel(shape[-n:])) >= 4 * _WORD)
        self.shape, self.axes = shape, next(long, len(shape))
        self.length = numel(shape[-self.axes :])
        self.rows, self.per_row = numel(shape[: -self.axes]), (self.length + _WORD - 1) // _WORD
        self.count = simplify(self.rows * self.per_row)

    def locate(self, e: Emitter, word: Dim) -> tuple[Dim, Dim]:
        """Returns the row and the column of a word's first element."""
        row, column = ix.unravel(word, (self.rows, self.per_row))
        return e.let(row, "row"), e.let(ix.mul(column, _WORD), "column")


def _packed_types(call: ir.Call) -> ir.TupleType:
    count = _Words(type_shape(call.args[0].ty)).count
    return ir.TupleType([tensor_type([count], "int64")] * 2)


# Takes a bool tensor of at least one axis, and gives its words and the number of bits set in each.
PACK_MASK = Operator("pack_mask", _packed_types)
# Takes those words, the inclusive cumulative sum of those numbers, and as shape operands the mask's
# shape and that of the result, which is (true elements, axes).
SET_BITS = Operator("set_bits", lambda call: tensor_type(dims(call.args[3].values), "int64"))

_EachBit = Callable[[Emitter, ir.Expr], AbstractContextManager[Dim]]


def _write_word(kernel: Kernel[E], number: Dim, word: Vector, count: Vector) -> None:
    for result, value in enumerate((word, count)):
        kernel.write(Index(kernel.shape, [number]), value, result)


def _list_bits(kernel: Kernel[E], words: _Words, number: Dim, each_bit: _EachBit) -> None:
    """Writes the coordinates of one word's set bits."""
    e, (packed, ends), shape = kernel.e, kernel.call.args[:2], words.shape
    word = kernel.read(packed, [number])
    with e.when(tirx.Not(vec.equal(word, 0))):
        before = kernel.read(ends, [ix.max(number - 1, 0)])
        place = e.register(vec.select(ix.expr(number) > 0, before, 0), "place")
        row, column = words.locate(e, number)
        first = e.let(ix.add(ix.mul(row, words.length), column), "first")
        # The leading coordinates take divisions, so they are kept until the last axis wraps around.
        leading = [e.register(as_expr(0), "coordinate") for _ in shape[:-1]]
        line = e.register(as_expr(0 - shape[-1] if leading else 0), "line")
        with each_bit(e, word) as bit, e.when(_inside(place.get(), kernel.shape[0])):
            if leading:
                with e.when(first + bit - line.get() >= shape[-1]):
                    coords = ix.unravel(first + bit, shape)
                    for held, coordinate in zip(leading, coords, strict=False):
                        held.set(ix.expr(coordinate))
                    line.set(first + bit - ix.expr(coords[-1]))
            for axis, value in enumerate([*(x.get() for x in leading), first + bit - line.get()]):
                kernel.write(Index(kernel.shape, (place.get(), axis)), value)
            place.set(place.get() + 1)


def _inside(place: ir.Expr, count: Dim) -> ir.Expr:
    """Tests a place that was read from an operand, which tuning fills with arbitrary numbers."""
    return place.astype("uint64") < as_expr(count).astype("uint64")


def _words_of(call: ir.Call) -> _Words:
    is_packing = op_name(call) == PACK_MASK.name
    return _Words(type_shape(call.args[0].ty) if is_packing else dims(call.args[2].values))


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    e, words = kernel.e, _words_of(kernel.call)
    with e.tasks(words.count, _WORD, plan.grain) as number:
        if op_name(kernel.call) == SET_BITS.name:
            _list_bits(kernel, words, number, bits.each_set_bit)
            return
        (row, start), word = words.locate(e, number), e.register(as_expr(0), "word")

        def pack(column: Coord) -> None:
            at = Index.in_row(words.shape, row, column, words.axes)
            mask = vec.splat(kernel.read(kernel.call.args[0], at), ix.lane_count(column))
            word.set(word.get() | (bits.bit_mask(e, mask) << ix.expr(ix.first(column) - start)))

        lanes = min(8 * plan.lanes, _WORD // 2)
        with e.when(ix.expr(start + _WORD) <= words.length):
            e.for_lanes(_WORD, lanes, pack, start)
        with e.otherwise():
            e.for_lanes(ix.mod(words.length, _WORD), lanes, pack, start)
        _write_word(kernel, number, word.get(), bits.population(word.get()))


@contextmanager
def _each_bit_in_turn(e: Emitter, word: ir.Expr) -> Iterator[Dim]:
    with e.range(_WORD, "bit") as bit, e.when(((word >> bit) & as_expr(1)) > 0):
        yield bit


def _emit_gpu(kernel: GpuKernel, plan: ThreadPlan) -> None:
    e, words = kernel.e, _words_of(kernel.call)
    with e.for_each(words.count, plan.threads) as number:
        if op_name(kernel.call) == SET_BITS.name:
            _list_bits(kernel, words, number, _each_bit_in_turn)
            return
        row, start = words.locate(e, number)
        word, count = e.register(vec.number(0, "uint64"), "word"), e.register(as_expr(0), "count")
        with e.range(ix.min(words.length - start, _WORD), "bit") as bit:
            at = Index.in_row(words.shape, row, ix.add(start, bit), words.axes)
            with e.when(kernel.read(kernel.call.args[0], at)):
                word.set(word.get() | (vec.number(1, "uint64") << as_expr(bit).astype("uint64")))
                count.set(count.get() + 1)
        _write_word(kernel, number, vec.cast(word.get(), "int64"), count.get())


NONZERO = Family(
    "nonzero",
    [PACK_MASK.name, SET_BITS.name],
    cpu=with_loop_plan(_emit_cpu),
    gpu=with_thread_plan(_emit_gpu),
    inlined=(0,),
    epilogue=False,
    flops=lambda call, shape_of: 0,
)
