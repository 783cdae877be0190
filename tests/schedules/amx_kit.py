"""Runs kernels that are written for Intel AMX on any x86 CPU, with its instructions in software."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

from tvm import tirx

from tessera_tvm.base import amx as amx_sets
from tessera_tvm.base.target import resolve
from tessera_tvm.schedules.cpu import amx, microkernels, routines


def _copy_rows(name, is_load):
    ends = ("ptr %inside", "ptr %outside") if is_load else ("ptr %outside", "ptr %inside")
    return f"""define void @soft_{name}(i8 %tile, ptr %start, i64 %stride) {{
entry:
  br label %loop
loop:
  %row = phi i64 [0, %entry], [%next, %loop]
  %inside = getelementptr [16 x <16 x i32>], ptr @tiles, i8 %tile, i64 %row
  %offset = mul i64 %row, %stride
  %outside = getelementptr i8, ptr %start, i64 %offset
  %words = load <16 x i32>, {ends[1]}, align 1
  store <16 x i32> %words, {ends[0]}, align 1
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""


# In tdpbsud, a word of the sums gains the products of four signed and four unsigned bytes.
_INSTRUCTIONS = f"""@tiles = internal global [8 x [16 x <16 x i32>]] zeroinitializer, align 64
define void @soft_tilerelease() {{
  ret void
}}
define void @soft_tilezero(i8 %tile) {{
  %at = getelementptr [16 x <16 x i32>], ptr @tiles, i8 %tile
  store <256 x i32> zeroinitializer, ptr %at, align 64
  ret void
}}
{_copy_rows("tileloadd64", True)}
{_copy_rows("tilestored64", False)}
declare i32 @llvm.vector.reduce.add.v4i32(<4 x i32>)
define void @soft_tdpbsud(i8 %c, i8 %a, i8 %b) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %m = lshr i64 %i, 8
  %high = lshr i64 %i, 4
  %k = and i64 %high, 15
  %n = and i64 %i, 15
  %left = getelementptr [16 x [16 x i32]], ptr @tiles, i8 %a, i64 %m, i64 %k
  %right = getelementptr [16 x [16 x i32]], ptr @tiles, i8 %b, i64 %k, i64 %n
  %sum = getelementptr [16 x [16 x i32]], ptr @tiles, i8 %c, i64 %m, i64 %n
  %signed = load <4 x i8>, ptr %left
  %unsigned = load <4 x i8>, ptr %right
  %x = sext <4 x i8> %signed to <4 x i32>
  %y = zext <4 x i8> %unsigned to <4 x i32>
  %products = mul <4 x i32> %x, %y
  %dot = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %products)
  %before = load i32, ptr %sum
  %after = add i32 %before, %dot
  store i32 %after, ptr %sum
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, 4096
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""
_CONFIGURE = "define void @tessera_configure_tiles() {\nret void\n}"


def _instruction(e, name, *operands):
    e.import_llvm(_INSTRUCTIONS)
    arguments = (tirx.const(x, "int8") if isinstance(x, int) else x for x in operands)
    e.add(tirx.Evaluate(tirx.call_extern("void", f"soft_{name}", *arguments)))


@contextmanager
def emulated_amx():
    """Yields a target with AMX and VNNI to compile for. Tiles are global, so it has one thread."""
    portable = microkernels.BY_NAME["int16_pairs"].instructions
    vnni = dataclasses.replace(microkernels.BY_NAME["vpdpbusd"], instructions=portable)
    target = resolve("cpu:x86-64-v3", 1)
    features = *target.features, "avx512vnni", *amx_sets.SETS
    routines._define.cache_clear()
    try:
        with (
            mock.patch.multiple(amx, _instruction=_instruction, _CONFIGURE=_CONFIGURE),
            mock.patch.dict(microkernels.BY_NAME, vpdpbusd=vnni),
        ):
            yield dataclasses.replace(target, vector_bytes=64, registers=32, features=features)
    finally:
        routines._define.cache_clear()
