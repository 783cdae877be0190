"""An operator as a small model, and a user's tile as one of its kernel's plans."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import tensor_type
from tessera_tvm.schedules.families.attention import fused_attention
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.operators.requests import Signature
from tessera_tvm.tuning.tasks import Task, shape_at


def model_of(signature: Signature, with_bias: bool) -> ImportedModel:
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
        result = fused_attention(*given, scale=width**-0.5)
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


def result_bytes(task: Task) -> int:
    return math.prod(shape_at(task.anchor.ty, {})) * numpy_dtype(task.key.dtype).itemsize


def bytes_moved(task: Task, plan: Fields) -> int:
    """What its tiles fetch from beyond a core's or a processor's own memory, and its result."""
    if (tiling := task.implementation.tiling) is None:
        return estimates.least_bytes(task)
    elements = tiling.elements_read(task.implementation.plan(reason="", **plan), task.anchor)
    return elements * numpy_dtype(task.key.dtype).itemsize + result_bytes(task)
