"""The key under which a kernel's tuning is stored.

A product's or an attention's key leaves out what is fused with it and how its weights are packed.
So equal layers share a record, and packing can ask for the record before the kernel exists.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir.graph import Graph, dims, op_name
from tessera_tvm.ir.loops import MEANING
from tessera_tvm.ir.plan import PLAN
from tessera_tvm.ir.types import Dim, Shape, as_dim, type_shape
from tessera_tvm.schedules.cpu import products as cpu_products
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu import products as gpu_products


def arch_of(target: Target) -> str:
    if isinstance(target, CpuTarget):
        return f"cpu:{target.cpu}/{8 * target.vector_bytes}-bit/{target.cores}-threads"
    switches = "/tf32" * target.tf32 + "/no-mma" * (not target.mmas)
    return f"{target.vendor}:{target.arch}{switches}" + "/no-pipeline" * (not target.pipeline)


def _text(*shapes: Iterable[Dim]) -> str:
    sizes = ((as_dim(n) for n in shape) for shape in shapes)
    return ",".join(
        "x".join(str(n) if isinstance(n, int) else "?" for n in x) or "()" for x in sizes
    )


def matmul_key(sizes: Shape, dtype: str, target: Target, op: str = "matmul") -> Key:
    """`sizes` are the batch, rows, columns and depth."""
    return Key(op, _text(sizes), dtype, arch_of(target))


def convolution_key(
    image: Shape, result: Shape, groups: int, steps: Mapping[str, Any], dtype: str, target: Target
) -> Key:
    window = _text(*(dims(steps[name]) for name in ("window", "strides", "dilation")))
    return Key(f"convolution({window},{groups})", _text(image, result), dtype, arch_of(target))


def key_of(function: Any, family: Family, subject: Any, target: Target) -> Key:
    if isinstance(function, tirx.PrimFunc):
        arrays = [x for x in function.params if tirx.is_buffer_var(x)]
        name = str(function.attrs.get(MEANING, family.name))
        shapes, dtype = [x.shape for x in arrays], str(arrays[-1].dtype)
    else:
        tensors = [x for x in (*subject.args, subject) if isinstance(x.ty, relax.TensorType)]
        shapes, dtype = [type_shape(x.ty) for x in tensors], str(subject.ty.dtype)
        if key := _of_anchor(family, subject, shapes, target):
            return key
        name = "+".join(dict.fromkeys(map(op_name, Graph(function).values.values())))
        name = name.replace("nn.", "").replace("tessera.", "")
    digest = tvm_ffi.structural_hash(function.without_attr(PLAN), map_free_vars=True) % (1 << 32)
    return Key(f"{name}#{digest:08x}", _text(*shapes), dtype, arch_of(target))


def _of_anchor(family: Family, call: ir.Call, shapes: Any, target: Target) -> Key | None:
    if family.name not in ("matmul", "convolution", "attention"):
        return None
    on_cpu, dtype = isinstance(target, CpuTarget), str(call.args[1].ty.dtype)
    if family.name == "matmul":
        product: Any = (cpu_products if on_cpu else gpu_products).describe(call)
        op = "matmul" if on_cpu or product.transposed else "matmul(row-major)"
        sizes = product.batch, product.rows, product.columns, product.depth
        return matmul_key(sizes, dtype, target, op)
    if family.name == "convolution":
        groups = shapes[1][0] if on_cpu else int(call.attrs["groups"])
        return convolution_key(shapes[0], shapes[-1], groups, call.attrs, dtype, target)
    op = "attention(causal)" if call.attrs["causal"] else "attention"
    return Key(op, _text(*shapes[:-1]), dtype, arch_of(target))
