"""An operator as a small model, and a user's tile as one of its kernel's plans."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from tessera_tvm.autotune.requests import Signature
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.ir import ops
from tessera_tvm.ir.imported import Imported
from tessera_tvm.ir.types import numpy_dtype, tensor_type
from tessera_tvm.runtime.tuning.records import Fields
from tessera_tvm.schedules.tuning.spaces import fields_of
from tessera_tvm.target import CpuTarget
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.tasks import Task, shape_at

TILED = ("matmul", "convolution", "attention")


def model_of(signature: Signature, with_bias: bool) -> Imported:
    dtype, sizes, blocks = signature.computed_dtype, signature.shard, relax.BlockBuilder()

    def inputs(*shapes: tuple[int, ...]) -> list[Any]:
        return [relax.Var(f"x{n}", tensor_type(shape, dtype)) for n, shape in enumerate(shapes)]

    def weight(*shape: int) -> Any:
        noise = np.random.default_rng(0).standard_normal(shape, np.float32) / math.sqrt(
            math.prod(shape[:-1])
        )
        return relax.const(noise.astype(numpy_dtype(dtype)), dtype)

    if signature.op == "matmul":
        given = inputs((sizes[0], sizes[2]))
        result, width = R.matmul(*given, weight(sizes[2], sizes[1])), sizes[1]
    elif signature.op == "flash_attention":
        batch, heads, length, width = sizes
        given = inputs(*[(batch, length, heads, width)] * 3)
        result = ops.attention(*given, scale=width**-0.5)
    elif signature.op == "conv2d":
        batch, channels, height, breadth, width, window = sizes
        given, filters = (
            inputs((batch, height, breadth, channels)),
            weight(window, window, channels, width),
        )
        result = R.nn.conv2d(
            *given, filters, padding=window // 2, data_layout="NHWC", kernel_layout="HWIO"
        )
    else:
        given, width = inputs(sizes), sizes[1]
        affine = weight(width), weight(width), -1
        result = (
            R.nn.softmax(*given) if signature.op == "softmax" else R.nn.layer_norm(*given, *affine)
        )
    with blocks.function("main", given):
        blocks.emit_func_output(R.add(result, weight(width)) if with_bias else result)
    return import_relax(blocks.get())


def with_tile(task: Task, tile: tuple[int, int, int]) -> Fields | None:
    """The plan that works on (rows, columns, depth) at a time, if there is one.

    Attention's rows are queries and its columns keys. It takes a head's whole depth at once, and
    where the order of sums must stay, so does its number of keys.
    """
    (rows, columns, depth), space, usual = tile, task.space, fields_of(task.space.default)
    knobs, is_attention = space.knobs, task.family.name == "attention"
    keys = {"keys": columns} if is_attention and "keys" in knobs else {}
    if isinstance(task.options.target, CpuTarget):
        width, (_, height, breadth, length) = usual["vectors"] * usual["lanes"], _extents(task)
        if is_attention:
            keys = {
                name: max(n - n % usual["key_rows"], usual["key_rows"]) for name, n in keys.items()
            }
            return usual | keys | {"panels": -(-min(rows, height) // width)}
        counts = {
            "tiles": -(-min(rows, height) // usual["rows"]),
            "panels": -(-min(columns, breadth) // width),
        }
        passes = [n for n in knobs["passes"] if n <= -(-length // depth)][::-1]
        return next((x for n in passes if space.plan(x := usual | counts | {"passes": n})), None)
    if is_attention:
        options = [
            keys | {"queries": n, "warps": rows // n} for n in knobs["queries"] if not rows % n
        ]
    else:
        block = {"rows": rows, "columns": columns, "depth": depth}
        options = [
            block | {"warps_down": a, "warps_across": b}
            for a in knobs["warps_down"]
            for b in knobs["warps_across"]
        ]
    plans = (usual | x | {"stages": n} for x in options for n in knobs["stages"])
    return min(filter(space.plan, plans), key=space.estimate, default=None)


def _extents(task: Task) -> tuple[int, int, int, int]:
    """The batch, rows, columns and depth of a product; for attention, the columns are keys."""
    result = shape_at(task.anchor.ty, {})
    if task.family.name == "attention":
        return result[0] * result[2], result[1], result[1], result[3]
    return (
        1,
        math.prod(result[:-1]),
        result[-1],
        int(estimates.flops(task)) // 2 // math.prod(result),
    )


def result_bytes(task: Task) -> int:
    return math.prod(shape_at(task.anchor.ty, {})) * numpy_dtype(task.key.dtype).itemsize


def bytes_moved(task: Task, plan: Fields) -> int:
    """What its tiles fetch from beyond a core's or a processor's own memory, and its result."""
    if task.family.name not in TILED:
        return estimates.least_bytes(task)
    (batch, rows, columns, depth), width = (
        _extents(task),
        plan.get("vectors", 0) * plan.get("lanes", 0),
    )
    if task.family.name == "attention":
        span = plan["panels"] * width if width else plan["queries"] * plan["warps"]
        elements = rows * depth + -(-rows // span) * 2 * columns * depth
    else:
        down, across = (
            (plan["tiles"] * plan["rows"], plan["panels"] * width)
            if width
            else (plan["rows"], plan["columns"])
        )
        elements = depth * (rows * -(-columns // across) + columns * -(-rows // down))
    return batch * elements * numpy_dtype(task.key.dtype).itemsize + result_bytes(task)
