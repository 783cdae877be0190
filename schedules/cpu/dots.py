"""Dot products within a 32-bit lane: four pairs of 8-bit integers, or two of bfloat16.

They are LLVM functions, which are inlined, since TVM cannot spell a bfloat16 vector. Where the CPU
lacks the instruction, the same sum is made from narrower ones.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import as_expr
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector

GROUPS = {"int8": 4, "bfloat16": 2}  # by the weights' dtype: the terms in a lane


def best_dot(target: CpuTarget, dtype: str) -> str:
    if dtype == "bfloat16":
        return "dpbf16ps" if "avx512bf16" in target.features else "bfloat16_pairs"
    wide, narrow = "avx512vnni" in target.features, "avxvnni" in target.features
    return "vpdpbusd" if wide or (narrow and target.vector_bytes < 64) else "int16_pairs"


def spare_registers(dot: str, vectors: int) -> int:
    """What it needs beyond one register for each operand."""
    return vectors + 2 if dot.endswith("pairs") else 0


def _instruction(name: str, sums: str, parts: str) -> tuple[str, list[str]]:
    operands = f"{sums} %c, {parts} %x, {parts} %y"
    casts = [f"%{to} = bitcast WORDS %{word} to {parts}" for to, word in ("xa", "yb")]
    declaration = f"declare {sums} @{name}({sums}, {parts}, {parts})"
    return declaration, [*casts, f"%r = call {sums} @{name}({operands})"]


def _int16_pairs(lanes: int) -> list[str]:
    """Even and odd bytes apart, as 16-bit numbers. LLVM makes each half one pmaddwd."""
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


def _bfloat16_pairs(sums: str) -> list[str]:
    lines = []
    for word in "ab":
        lines.append(f"%{word}0 = shl WORDS %{word}, splat (i32 16)")
        lines.append(f"%{word}1 = and WORDS %{word}, splat (i32 -65536)")
        lines += [f"%f{word}{n} = bitcast WORDS %{word}{n} to {sums}" for n in (0, 1)]
    for n, total, result in ((1, "c", "high"), (0, "high", "r")):
        lines.append(f"%p{n} = fmul contract {sums} %fa{n}, %fb{n}")
        lines.append(f"%{result} = fadd contract {sums} %{total}, %p{n}")
    return lines


def _definition(dot: str, lanes: int) -> tuple[str, str]:
    """The name of a function of (sums, left words, right words), and its LLVM IR."""
    sums = f"<{lanes} x {'float' if 'bf' in dot else 'i32'}>"
    declaration = ""
    if dot == "vpdpbusd":
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        declaration, body = _instruction(name, sums, f"<{4 * lanes} x i8>")
    elif dot == "dpbf16ps":
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
        declaration, body = _instruction(name, sums, f"<{2 * lanes} x bfloat>")
    else:
        body = _int16_pairs(lanes) if dot == "int16_pairs" else _bfloat16_pairs(sums)
    name = f"tessera_{dot}_{lanes}"
    head = f"define {sums} @{name}({sums} %c, WORDS %a, WORDS %b) {{"
    text = "\n".join([declaration, head, *body, f"ret {sums} %r", "}"])
    return name, text.replace("WORDS", f"<{lanes} x i32>")


def imported(e: Emitter, dot: str, lanes: int) -> Callable[[Vector, Vector, Vector], Vector]:
    """Bring a dot product into a kernel. It takes one left word, right words and the sums."""
    name, text = _definition(dot, lanes)
    e.add(tirx.AttrStmt(as_expr(0), "pragma_import_llvm", ir.StringImm(text), tirx.Evaluate(0)))
    return lambda left, right, total: tirx.call_pure_extern(
        str(total.ty), name, total, vec.splat(left, lanes), right
    )
