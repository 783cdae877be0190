"""The multiply-accumulate steps from which CPU GEMMs are built.

Beside the plain multiply-add, a micro-kernel can take a dot product within each 32-bit lane. Those
are written as LLVM functions, which get inlined, because TIR cannot express a bfloat16 vector.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import as_expr, is_float
from tessera_tvm.schedules.common import Emitter, Vector, ix, vec

MultiplyAdd = Callable[[Vector, Vector, Vector], Vector]  # (left scalar, right vector, accumulator)


@dataclass(frozen=True)
class MicroKernel:
    """Adds `k` products to each lane of an accumulator. A plan's `dot` field holds its name."""

    name: str
    k: int = 1
    dtypes: tuple[str, ...] = ()  # of the left and the right operand
    accumulator: str = "float"  # as an LLVM type
    # Returns LLVM IR that computes %r from the accumulator %c and the packed words %a and %b.
    # The macros ACC and WORDS stand for their types.
    instructions: Callable[[int], list[str]] | None = None
    # The CPU must have one of these features. Each maps to the widest vector it allows, in bytes.
    features: Mapping[str, int] = field(default_factory=dict)
    # Given a tile's width in vectors, returns the registers needed beyond those of the operands.
    spare_registers: Callable[[int], int] = lambda vectors: 0

    def runs_on(self, target: CpuTarget) -> bool:
        usable = (name for name, width in self.features.items() if target.vector_bytes <= width)
        return not self.features or any(name in target.features for name in usable)

    def import_into(self, e: Emitter, lanes: int) -> MultiplyAdd:
        """Defines the micro-kernel in the current kernel, and returns a function that calls it."""
        if self.instructions is None:
            return _multiply_add
        name, lines = f"tessera_{self.name}_{lanes}", self.instructions(lanes)
        declarations = [line for line in lines if line.startswith("declare")]
        head = f"define ACC @{name}(ACC %c, WORDS %a, WORDS %b) {{"
        text = "\n".join([*declarations, head, *lines[len(declarations) :], "ret ACC %r", "}"])
        text = text.replace("WORDS", f"<{lanes} x i32>")
        text = text.replace("ACC", f"<{lanes} x {self.accumulator}>")
        e.add(tirx.AttrStmt(as_expr(0), "pragma_import_llvm", ir.StringImm(text), tirx.Evaluate(0)))
        return lambda left, right, acc: tirx.call_pure_extern(
            str(acc.ty), name, acc, vec.splat(left, lanes), right
        )


def _multiply_add(left: Vector, right: Vector, acc: Vector) -> Vector:
    if is_float(vec.element(acc)):
        return right * left + acc
    return vec.add(vec.multiply(right, vec.splat(left, ix.lane_count(right))), acc)


def _intrinsic(family: str, k: int, element: str, lanes: int) -> list[str]:
    name, parts = f"@{family}.{32 * lanes}", f"<{k * lanes} x {element}>"
    return [
        f"declare ACC {name}(ACC, {parts}, {parts})",
        *(f"%{to} = bitcast WORDS %{word} to {parts}" for to, word in ("xa", "yb")),
        f"%r = call ACC {name}(ACC %c, {parts} %x, {parts} %y)",
    ]


def _int16_pairs(lanes: int) -> list[str]:
    """Splits even and odd bytes into 16-bit numbers. LLVM turns each half into one pmaddwd."""
    halves, wide = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    lines = [
        f"%x = bitcast WORDS %a to {halves}",
        f"%y = bitcast WORDS %b to {halves}",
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
            lines.append(
                f"%h{n}{side} = shufflevector {wide} %p{n}, {wide} poison, WORDS <{picks}>"
            )
        lines.append(f"%s{n} = add WORDS %h{n}0, %h{n}1")
    return [*lines, "%s = add WORDS %s0, %s1", "%r = add WORDS %c, %s"]


def _bfloat16_pairs(lanes: int) -> list[str]:
    """Widens each half of a word to float32, for a CPU without a bfloat16 dot product."""
    lines = []
    for word in "ab":
        lines.append(f"%{word}0 = shl WORDS %{word}, splat (i32 16)")
        lines.append(f"%{word}1 = and WORDS %{word}, splat (i32 -65536)")
        lines += [f"%f{word}{n} = bitcast WORDS %{word}{n} to ACC" for n in (0, 1)]
    for n, total, result in ((1, "c", "high"), (0, "high", "r")):
        lines.append(f"%p{n} = fmul contract ACC %fa{n}, %fb{n}")
        lines.append(f"%{result} = fadd contract ACC %{total}, %p{n}")
    return lines


_INT8, _BF16 = ("uint8", "int8"), ("bfloat16", "bfloat16")
_VNNI = partial(_intrinsic, "llvm.x86.avx512.vpdpbusd", 4, "i8")
_DPBF16 = partial(_intrinsic, "llvm.x86.avx512bf16.dpbf16ps", 2, "bfloat")

FMA = MicroKernel("")
_BEST_FIRST = (
    MicroKernel("vpdpbusd", 4, _INT8, "i32", _VNNI, {"avx512vnni": 64, "avxvnni": 32}),
    MicroKernel("int16_pairs", 4, _INT8, "i32", _int16_pairs, spare_registers=lambda n: n + 2),
    MicroKernel("dpbf16ps", 2, _BF16, "float", _DPBF16, {"avx512bf16": 64}),
    MicroKernel(
        "bfloat16_pairs", 2, _BF16, "float", _bfloat16_pairs, spare_registers=lambda n: n + 2
    ),
)
BY_NAME = {kernel.name: kernel for kernel in (FMA, *_BEST_FIRST)}


def best(target: CpuTarget, left: str, right: str) -> MicroKernel:
    """Returns the fastest micro-kernel for operands of these dtypes."""
    if (left, right) == _BF16 and not target.bfloat16_dot:
        return FMA
    return next((x for x in _BEST_FIRST if x.dtypes == (left, right) and x.runs_on(target)), FMA)
