"""Builds a model of one operator, and counts the bytes that its kernel moves."""

import math

from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import tensor_type
from tessera_tvm.schedules.families.attention import fused_attention
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.operators.specs import Signature
from tessera_tvm.tuning.tasks import Task, shape_at
from tessera_tvm.verify.values import random_array


def model_of(signature: Signature, with_bias: bool) -> ImportedModel:
    dtype, sizes, blocks = signature.computed_dtype, signature.shard, relax.BlockBuilder()

    def inputs(*shapes: tuple[int, ...]) -> list[ir.Var]:
        return [relax.Var(f"x{n}", tensor_type(shape, dtype)) for n, shape in enumerate(shapes)]

    def weight(*shape: int) -> ir.Expr:
        values = random_array(shape, "float32", 0) / math.sqrt(math.prod(shape[:-1]))
        return relax.const(values.astype(numpy_dtype(dtype)), dtype)

    if signature.op == "matmul":
        m, features, k = sizes
        given = inputs((m, k))
        result = R.matmul(*given, weight(k, features))
    elif signature.op == "flash_attention":
        batch, heads, length, features = sizes
        given = inputs(*[(batch, length, heads, features)] * 3)
        result = fused_attention(*given, scale=features**-0.5)
    elif signature.op == "conv2d":
        batch, channels, height, width, features, window = sizes
        given = inputs((batch, height, width, channels))
        filters = weight(window, window, channels, features)
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        result = R.nn.conv2d(*given, filters, padding=window // 2, **layouts)
    elif signature.op == "softmax":
        given, features = inputs(sizes), sizes[1]
        result = R.nn.softmax(*given)
    else:
        given, features = inputs(sizes), sizes[1]
        result = R.nn.layer_norm(*given, weight(features), weight(features), -1)
    with blocks.function("main", given):
        blocks.emit_func_output(R.add(result, weight(features)) if with_bias else result)
    return import_relax(blocks.get())


def result_bytes(task: Task) -> int:
    return math.prod(shape_at(task.anchor.ty, {})) * numpy_dtype(task.key.dtype).itemsize


def bytes_moved(task: Task, plan: Fields) -> int:
    """Returns the bytes that a kernel's tiles load into cache or shared memory, plus its result."""
    if (tiling := task.implementation.tiling) is None:
        return estimates.tensor_bytes(task)
    elements = tiling.elements_read(task.implementation.plan(reason="", **plan), task.anchor)
    return elements * numpy_dtype(task.key.dtype).itemsize + result_bytes(task)
