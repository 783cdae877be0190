"""The parallel loops and vector idioms with which CPU kernels are written.

Vectors are explicit, because TVM's loop vectorizer miscompiles a binding that it has to scalarize,
and predicates a tail where a narrower vector or a clamped row would cost nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.loops import buffer, load
from tessera_tvm.ir.types import Dim, as_expr, nbytes
from tessera_tvm.schedules.common import Combine, Coord, Emitter, Kernel, Vector, ix, vec

LINE_BYTES = 64  # of a cache line
MAX_SHUFFLED_STRIDE = 4  # up to this stride, loading whole vectors and shuffling beats a gather
OFFENDING_VALUE = "tessera.offending_value"  # wraps an assertion with the value to report

# LLVM copies no loop that holds a `noduplicate` call. This one leaves no trace in the machine code.
_KEEP_ROLLED = """declare void @llvm.sideeffect()
define void @tessera_keep_rolled() {
call void @llvm.sideeffect() noduplicate
ret void
}"""


class CpuEmitter(Emitter):
    def __init__(self, calls_routines: bool = False) -> None:
        super().__init__()
        self.calls_routines = calls_routines  # otherwise their code is emitted in place
        self.routines: dict[str, tirx.PrimFunc] = {}  # those that the code calls, by symbol
        self._imported: dict[str, None] = {}

    def import_llvm(self, text: str) -> None:
        """Defines functions in LLVM IR, which are inlined wherever they are called."""
        self._imported[text] = None

    def body(self) -> tirx.Stmt:
        body = super().body()
        for text in self._imported:
            body = tirx.AttrStmt(as_expr(0), "pragma_import_llvm", ir.StringImm(text), body)
        return body

    def get(self, array: tirx.Buffer, at: Coord) -> Vector:
        """Loads elements. A small stride takes whole vectors, from the first lane to the last."""
        if not (isinstance(at, ix.Lanes) and isinstance(at.stride, int) and at.count >= 4):
            return super().get(array, at)
        count, gap = at.count, abs(at.stride)
        if at.stride in (0, 1) or gap > MAX_SHUFFLED_STRIDE:
            return super().get(array, at)
        low = ix.add(at.base, min(at.stride, 0) * (count - 1))
        starts = [min(n * count, (gap - 1) * (count - 1)) for n in range(gap)]
        vectors = [self.get(array, ix.Lanes(ix.add(low, start), count)) for start in starts]
        loaded = [start + lane for start in starts for lane in range(count)]
        lanes = [loaded.index(lane * gap) for lane in range(count)]
        return vec.shuffle(vectors, lanes if at.stride > 0 else lanes[::-1])

    def prefetch(self, array: tirx.Buffer, at: Dim, level: int = 2) -> None:
        """Prefetches a cache line into L2, or into L1 if `level` is 1. Any address is safe."""
        address, locality = tirx.address_of(load(array, at)), 4 - level
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, locality, 1)
        self.add(tirx.Evaluate(call))

    def opaque_one(self) -> ir.Expr:
        """Returns the number 1 in a form that LLVM cannot fold."""
        one = tirx.const(1, "float32")
        fenced = tirx.call_llvm_pure_intrin("float32", "llvm.arithmetic.fence", one)
        return self.let(fenced.astype("int64"), "one")

    @contextmanager
    def rolled(self, extents: Sequence[Dim], name: str = "i") -> Iterator[list[Dim]]:
        """Opens loops as `ranges` does, but LLVM neither unrolls nor vectorizes them.

        The same then holds for the loops around them. Use it where unrolling would gain nothing,
        or run out of registers: its copies are most of the time that LLVM takes.
        """
        with self.ranges(extents, name) as variables:
            if not all(isinstance(variable, int) for variable in variables):
                self.import_llvm(_KEEP_ROLLED)
                self.add(tirx.Evaluate(tirx.call_extern("void", "tessera_keep_rolled")))
            yield variables

    @contextmanager
    def scratch(self, name: str, dtype: str, size: Dim) -> Iterator[tirx.Buffer]:
        """Allocates an array of any size on the current thread's heap, for the `with` block.

        It is aligned to a cache line. If there is no memory, the model's call fails.
        """
        device = tirx.const(1, "int32"), tirx.const(0, "int32")  # TVM's name for the CPU
        length, hint = as_expr(nbytes([size], dtype)).astype("uint64"), tirx.const(8, "int32")
        data = tirx.Var(f"{name}_data", ir.PointerType(ir.PrimType(dtype), "global"))
        allocate = tirx.call_extern(
            data.ty, "TVMBackendAllocWorkspace", *device, length, hint, hint
        )
        self.add(tirx.Bind(data, allocate))
        with self.when(tirx.isnullptr(data)):
            self.add(tirx.Evaluate(tirx.tvm_throw_last_error()))
        self.add(tirx.DeclBuffer(array := buffer(name, (size,), dtype), data=data))
        yield array
        self.add(tirx.Evaluate(tirx.call_extern("int32", "TVMBackendFreeWorkspace", *device, data)))

    @contextmanager
    def outlined(self, name: str) -> Iterator[None]:
        """Compiles a block as a function of its own, so that no other code takes its registers.

        The block must have no parallel loop. Any register that it shares is kept in memory.
        """
        scope = ir.StringImm(name)
        with self.nested(lambda body: tirx.AttrStmt(as_expr(0), "compute_scope", scope, body)):
            yield
        # Until its next statement, TVM gives instructions a debug location in the inner function.
        self.add(tirx.Bind(tirx.Var("returned", "int64"), as_expr(0)))

    def share(self, count: Dim, part: Dim, parts: Dim) -> tuple[Dim, Dim]:
        """Cuts `count` items into nearly equal `parts`, and returns one's start and length."""
        start = self.let(ix.div(ix.mul(part, count), parts), "start")
        return start, self.let(ix.div(ix.mul(part + 1, count), parts) - start, "length")

    @contextmanager
    def tasks(self, count: Dim, cost: Dim, grain: int) -> Iterator[Dim]:
        """Loops in parallel over `count` units of work, each of `cost` elements.

        A task gets about `grain` elements. A grain of 0 keeps the loop on one thread.
        """
        size = self.let(ix.max(ix.div(grain, ix.max(cost, 1)), 1), "per_task") if grain else count
        if not grain or (isinstance(count, int) and isinstance(size, int) and count <= size):
            with self.range(count, "unit") as unit:
                yield unit
            return
        with self.range(ix.ceil_div(count, size), "task", parallel=True) as task:
            start = self.let(ix.mul(task, size), "start")
            even = isinstance(size, int) and (
                size == 1 or (isinstance(count, int) and not count % size)
            )
            with self.range(size if even else ix.min(size, count - start), "unit") as offset:
                yield self.let(ix.add(start, offset), "unit")

    def for_lanes(
        self,
        count: Dim,
        width: int,
        body: Callable[[Coord], None],
        start: Dim = 0,
        *,
        rolled: bool = False,
    ) -> None:
        """Runs `body` on vectors that cover `count` elements from `start`, a multiple of `width`.

        A static tail is one narrower vector. A symbolic tail goes one element at a time.
        """
        loop, is_even = self.rolled if rolled else self.ranges, ix.is_multiple(count, width)
        count = self.let(count, "count")
        whole, rest = ix.div(count, width), 0 if is_even else ix.mod(count, width)
        if not isinstance(whole, int) or whole:
            with loop([whole], "j") as (j,):
                body(ix.lanes_at(ix.add(start, ix.mul(j, width)), width, aligned=True))
        tail = ix.add(start, ix.mul(whole, width))
        if not isinstance(rest, int):
            with loop([rest], "j") as (j,):
                body(ix.add(tail, j))
        elif rest:
            body(ix.lanes_at(tail, rest))

    def reduce(
        self,
        count: Dim,
        width: int,
        identity: Vector,
        combine: Combine,
        term: Callable[[Coord], Vector],
        *,
        rolled: bool = False,
    ) -> Vector:
        """Reduces `term` over `count` elements to a scalar, with vectors of `width` lanes."""
        chains = 4 if width > 1 and (not isinstance(count, int) or count >= 8 * width) else 1
        partials = [self.register(vec.splat(identity, width)) for _ in range(chains)]
        rest = self.register(identity)
        step = chains * width
        done: Dim = 0
        if chains > 1:  # independent chains hide the latency of `combine`
            with (self.rolled if rolled else self.ranges)([ix.div(count, step)], "j") as (j,):
                for n, partial in enumerate(partials):
                    at = ix.Lanes(ix.add(ix.mul(j, step), n * width), width, aligned=True)
                    partial.set(combine(partial.get(), self.keep(term(at))))
            done = self.let(ix.mul(ix.div(count, step), step), "done")

        def finish(at: Coord) -> None:
            value = self.keep(vec.splat(term(at), ix.lane_count(at)))
            if ix.lane_count(at) == width:
                partials[0].set(combine(partials[0].get(), value))
            else:
                rest.set(combine(rest.get(), self.reduce_lanes(value, combine)))

        self.for_lanes(count - done, width, finish, done, rolled=rolled)
        total = partials[0].get()
        for partial in partials[1:]:
            total = self.keep(combine(total, partial.get()))
        return self.keep(combine(rest.get(), self.reduce_lanes(total, combine)))

    def transpose(self, rows: list[Vector]) -> list[Vector]:
        """Transposes a square of vectors, a power of two wide.

        Ever smaller blocks are swapped, down to 16 bytes. Within those, every CPU can interleave.
        """
        count, rows = len(rows), list(rows)
        block, group = count // 2, min(count, 16 // numpy_dtype(vec.element(rows[0])).itemsize)
        while block >= group:
            upper = [n + count - block if n & block else n for n in range(count)]
            for r in (r for r in range(count) if not r & block):
                pair = [rows[r], rows[r + block]]
                rows[r] = self.keep(vec.shuffle(pair, upper))
                rows[r + block] = self.keep(vec.shuffle(pair, [n + block for n in upper]))
            block //= 2
        half = group // 2
        low = [n - n % group + n % group // 2 + n % 2 * count for n in range(count)]
        for _ in range(group.bit_length() - 1):
            pairs = [[rows[r], rows[r + half]] for r in range(count) if r % group < half]
            rows = [
                self.keep(vec.shuffle(x, [n + h for n in low])) for x in pairs for h in (0, half)
            ]
        return rows

    def fail_unless(self, condition: Vector, value: Vector) -> None:
        """Stops the model's call and reports `value`. It has no effect inside a parallel loop."""
        with self.when(tirx.Not(condition)):
            kind, message = ir.StringImm("RuntimeError"), ir.StringImm("a run-time check failed")
            stop = tirx.AssertStmt(condition, kind, [message])
            self.add(tirx.AttrStmt(as_expr(0), OFFENDING_VALUE, value, stop))


CpuKernel = Kernel[CpuEmitter]
