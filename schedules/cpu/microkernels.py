"""The multiply-accumulate steps from which CPU GEMMs are built.

Beside the plain multiply-add, a micro-kernel can take a dot product within each 32-bit lane, or
multiply two small matrices. Those are written as LLVM functions, which get inlined, because TIR
cannot express a bfloat16 vector.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tvm import tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import is_float
from tessera_tvm.schedules.common import Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter

MultiplyAdd = Callable[[Vector, Vector, Vector], Vector]  # (left scalar, right vector, accumulator)

_LLVM_TYPES = {"int32": "i32", "float32": "float"}


@dataclass(frozen=True)
class MatrixMultiplyAdd:
    """Adds a product of two rows and two columns to a 2x2 accumulator, which is row-major."""

    multiply: MultiplyAdd  # takes a word of each row and a word of each column


@dataclass(frozen=True)
class MicroKernel:
    """Adds `k` products to each lane of an accumulator. A plan's `dot` field holds its name.

    The `k` elements of a row or a column are loaded together, as one integer *word*.
    """

    name: str
    k: int = 1
    dtypes: tuple[str, ...] = ()  # of the left and the right operand
    accumulator: str = "float32"
    # Returns LLVM IR that computes %r from the accumulator %c and the words %a and %b. The macros
    # ACC, LEFT and RIGHT stand for their types.
    instructions: Callable[[int], list[str]] | None = None
    # The CPU must have one of these features. Each maps to the widest vector it allows, in bytes.
    features: Mapping[str, int] = field(default_factory=dict)
    # Given a tile's width in vectors, returns the registers needed beyond those of the operands.
    spare_registers: Callable[[int], int] = lambda vectors: 0
    is_matrix: bool = False  # whether it is a `MatrixMultiplyAdd`
    largest_weight: int | None = None  # with a larger magnitude on the right, it could saturate

    def runs_on(self, target: CpuTarget) -> bool:
        usable = (name for name, width in self.features.items() if target.vector_bytes <= width)
        return not self.features or any(name in target.features for name in usable)

    def import_into(self, e: CpuEmitter, lanes: int) -> MultiplyAdd | MatrixMultiplyAdd:
        """Defines the micro-kernel in the current kernel, and returns a function that calls it."""
        if self.instructions is None:
            return _multiply_add
        name, lines = f"tessera_{self.name}_{lanes}", self.instructions(lanes)
        declarations = [line for line in lines if line.startswith("declare")]
        head = f"define ACC @{name}(ACC %c, LEFT %a, RIGHT %b) {{"
        text = "\n".join([*declarations, head, *lines[len(declarations) :], "ret ACC %r", "}"])
        words = 2 if self.is_matrix else lanes
        for macro, dtype in zip(("LEFT", "RIGHT"), self.dtypes, strict=True):
            text = text.replace(macro, f"<{words} x i{word_bits(dtype, self.k)}>")
        text = text.replace("ACC", f"<{lanes} x {_LLVM_TYPES[self.accumulator]}>")
        e.import_llvm(text)

        def multiply(left: Vector, right: Vector, acc: Vector) -> Vector:
            return tirx.call_pure_extern(str(acc.ty), name, acc, vec.splat(left, words), right)

        return MatrixMultiplyAdd(multiply) if self.is_matrix else multiply


def word_bits(dtype: str, k: int) -> int:
    return 8 * numpy_dtype(dtype).itemsize * k


def _multiply_add(left: Vector, right: Vector, acc: Vector) -> Vector:
    if is_float(vec.element(acc)):
        return right * left + acc
    return vec.add(vec.multiply(right, vec.splat(left, ix.lane_count(right))), acc)


def _intrinsic(name: str, parts: str) -> list[str]:
    """Calls an instruction that takes the accumulator and both operands as vectors of `parts`."""
    return [
        f"declare ACC @{name}(ACC, {parts}, {parts})",
        f"%x = bitcast LEFT %a to {parts}",
        f"%y = bitcast RIGHT %b to {parts}",
        f"%r = call ACC @{name}(ACC %c, {parts} %x, {parts} %y)",
    ]


def _avx512(family: str, k: int, element: str) -> Callable[[int], list[str]]:
    return lambda lanes: _intrinsic(f"llvm.x86.{family}.{32 * lanes}", f"<{k * lanes} x {element}>")


def _neon(name: str, parts: str) -> Callable[[int], list[str]]:
    return lambda lanes: _intrinsic(f"llvm.aarch64.neon.{name}", parts)


# The names of two x86 instructions, by the accumulator's lanes.
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
# Adds %p. The empty assembly stops LLVM from reassociating the sums of unrolled steps, which would
# keep so many products alive that the accumulators spill.
_ACCUMULATE = ("%s = add ACC %c, %p", '%r = call ACC asm sideeffect "", "=v,0"(ACC %s)')


def _pmaddwd(lanes: int) -> list[str]:
    """Multiplies pairs of int16 by pairs of int8, which are widened as they are loaded."""
    name, halves, weights = _PMADDWD[lanes], f"<{2 * lanes} x i16>", f"<{2 * lanes} x i8>"
    return [
        f"declare ACC @llvm.x86.{name}({halves}, {halves})",
        f"%x = bitcast LEFT %a to {halves}",
        f"%narrow = bitcast RIGHT %b to {weights}",
        f"%y = sext {weights} %narrow to {halves}",
        f"%p = call ACC @llvm.x86.{name}({halves} %x, {halves} %y)",
        *_ACCUMULATE,
    ]


def _pmaddwd_int16(lanes: int) -> list[str]:
    """Multiplies pairs of int16 by pairs of int16."""
    name, halves = _PMADDWD[lanes], f"<{2 * lanes} x i16>"
    return [
        f"declare ACC @llvm.x86.{name}({halves}, {halves})",
        f"%x = bitcast LEFT %a to {halves}",
        f"%y = bitcast RIGHT %b to {halves}",
        f"%p = call ACC @llvm.x86.{name}({halves} %x, {halves} %y)",
        *_ACCUMULATE,
    ]


def _widening_pairs(lanes: int) -> list[str]:
    """Multiplies pairs of int16 by pairs of int16, for a CPU without a dot product."""
    halves, wide = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    lines = [f"%h{word} = bitcast LEFT %{word} to {halves}" for word in "ab"]
    lines += [f"%w{word} = sext {halves} %h{word} to {wide}" for word in "ab"]
    lines.append(f"%p = mul {wide} %wa, %wb")
    for side in (0, 1):
        picks = ", ".join(f"i32 {2 * lane + side}" for lane in range(lanes))
        lines.append(f"%p{side} = shufflevector {wide} %p, {wide} poison, ACC <{picks}>")
    return [*lines, "%s = add ACC %p0, %p1", "%r = add ACC %c, %s"]


def _pmaddubsw(lanes: int) -> list[str]:
    """Sums pairs of products in saturating int16, and then pairs of those in int32."""
    halves, parts = f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    first, second = (f"@llvm.x86.{names[lanes]}" for names in (_PMADDUBSW, _PMADDWD))
    return [
        f"declare {halves} {first}({parts}, {parts})",
        f"declare ACC {second}({halves}, {halves})",
        f"%x = bitcast LEFT %a to {parts}",
        f"%y = bitcast RIGHT %b to {parts}",
        f"%h = call {halves} {first}({parts} %x, {parts} %y)",
        f"%p = call ACC {second}({halves} %h, {halves} splat (i16 1))",
        *_ACCUMULATE,
    ]


def _pmaddubsw_int16(lanes: int) -> list[str]:
    """Adds pairs of products to the two int16 halves of each lane, which the caller keeps small."""
    name, halves, parts = _PMADDUBSW[lanes], f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    return [
        f"declare {halves} @llvm.x86.{name}({parts}, {parts})",
        f"%x = bitcast LEFT %a to {parts}",
        f"%y = bitcast RIGHT %b to {parts}",
        f"%p = call {halves} @llvm.x86.{name}({parts} %x, {parts} %y)",
        f"%h = bitcast ACC %c to {halves}",
        f"%s = add {halves} %h, %p",
        f"%r = bitcast {halves} %s to ACC",
    ]


def _int16_pairs(lanes: int) -> list[str]:
    """Splits even and odd bytes into 16-bit numbers, for a CPU without a dot product."""
    halves, wide = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    lines = [
        f"%x = bitcast LEFT %a to {halves}",
        f"%y = bitcast RIGHT %b to {halves}",
        f"%x0 = and {halves} %x, splat (i16 255)",
        f"%x1 = lshr {halves} %x, splat (i16 8)",
        f"%up = shl {halves} %y, splat (i16 8)",
        f"%y0 = ashr {halves} %up, splat (i16 8)",
        f"%y1 = ashr {halves} %y, splat (i16 8)",
    ]
    for n in (0, 1):
        lines += [f"%w{name}{n} = sext {halves} %{name}{n} to {wide}" for name in "xy"]
        lines.append(f"%p{n} = mul {wide} %wx{n}, %wy{n}")
        for side in (0, 1):
            picks = ", ".join(f"i32 {2 * lane + side}" for lane in range(lanes))
            lines.append(f"%h{n}{side} = shufflevector {wide} %p{n}, {wide} poison, ACC <{picks}>")
        lines.append(f"%s{n} = add ACC %h{n}0, %h{n}1")
    return [*lines, "%s = add ACC %s0, %s1", "%r = add ACC %c, %s"]


def _bfloat16_pairs(lanes: int) -> list[str]:
    """Widens each half of a word to float32, for a CPU without a bfloat16 dot product."""
    lines = []
    for word in "ab":
        lines.append(f"%{word}0 = shl LEFT %{word}, splat (i32 16)")
        lines.append(f"%{word}1 = and LEFT %{word}, splat (i32 -65536)")
        lines += [f"%f{word}{n} = bitcast LEFT %{word}{n} to ACC" for n in (0, 1)]
    for n, total, result in ((1, "c", "high"), (0, "high", "r")):
        lines.append(f"%p{n} = fmul contract ACC %fa{n}, %fb{n}")
        lines.append(f"%{result} = fadd contract ACC %{total}, %p{n}")
    return lines


_INT8, _BF16 = ("uint8", "int8"), ("bfloat16", "bfloat16")
_X86 = {"ssse3": 16, "avx2": 32, "avx512bw": 64}
_VNNI = {"avx512vnni": 64, "avxvnni": 32}
_VPDPBUSD = _avx512("avx512.vpdpbusd", 4, "i8")
_DPBF16PS = _avx512("avx512bf16.dpbf16ps", 2, "bfloat")
_BYTES, _HALVES = "<16 x i8>", "<8 x bfloat>"  # a NEON register

# A matrix instruction takes each vector of the right operand in two registers.
_matrix = partial(MicroKernel, spare_registers=lambda vectors: vectors, is_matrix=True)
_portable = partial(MicroKernel, spare_registers=lambda vectors: vectors + 2)

FMA = MicroKernel("")
_BEST_FIRST = (
    MicroKernel("vpdpbusd", 4, _INT8, "int32", _VPDPBUSD, _VNNI),
    MicroKernel("pmaddubsw", 4, _INT8, "int32", _pmaddubsw, _X86, lambda _: 2, largest_weight=64),
    MicroKernel("pmaddwd", 2, ("int16", "int8"), "int32", _pmaddwd, _X86, lambda _: 1),
    _matrix("usmmla", 8, _INT8, "int32", _neon("usmmla.v4i32.v16i8", _BYTES), {"i8mm": 16}),
    MicroKernel(
        "sdot", 4, ("int8", "int8"), "int32", _neon("sdot.v4i32.v16i8", _BYTES), {"dotprod": 16}
    ),
    _portable("int16_pairs", 4, _INT8, "int32", _int16_pairs),
    MicroKernel(
        "dpbf16ps",
        2,
        _BF16,
        "float32",
        _DPBF16PS,
        {"avx512bf16": 64},
    ),
    _matrix("bfmmla", 4, _BF16, "float32", _neon("bfmmla", _HALVES), {"bf16": 16}),
    MicroKernel("bfdot", 2, _BF16, "float32", _neon("bfdot.v4f32.v8bf16", _HALVES), {"bf16": 16}),
    _portable("bfloat16_pairs", 2, _BF16, "float32", _bfloat16_pairs),
)
_INT16 = (
    MicroKernel("pmaddwd_int16", 2, ("int16", "int16"), "int32", _pmaddwd_int16, _X86),
    MicroKernel("widening_pairs", 2, ("int16", "int16"), "int32", _widening_pairs),
)
PMADDUBSW_INT16 = MicroKernel("pmaddubsw_int16", 4, _INT8, "int32", _pmaddubsw_int16, _X86)
BY_NAME = {kernel.name: kernel for kernel in (FMA, *_BEST_FIRST, *_INT16, PMADDUBSW_INT16)}


def available(target: CpuTarget) -> list[MicroKernel]:
    """Returns the dot-product micro-kernels that a target may use, the fastest first."""
    allowed = (x for x in _BEST_FIRST if x.dtypes != _BF16 or target.bfloat16_dot)
    return [x for x in allowed if x.runs_on(target)]


def for_pairs(target: CpuTarget, dtype: str) -> MicroKernel:
    """Returns the fastest micro-kernel whose words are pairs of `dtype`, or else `FMA`."""
    return next((x for x in available(target) if x.k == 2 and x.dtypes == (dtype, dtype)), FMA)


def for_int16(target: CpuTarget) -> MicroKernel:
    """Returns the fastest micro-kernel for int16 times int8. One for bytes takes two steps."""
    return next(x for x in (BY_NAME["vpdpbusd"], BY_NAME["sdot"], *_INT16) if x.runs_on(target))
