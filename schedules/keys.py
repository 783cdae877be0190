"""Builds the keys under which tuning records are stored. A changed key loses its records.

By default a key hashes the whole kernel. A family may instead describe only its anchor, so that
equal layers share a record whatever is fused with them.
"""

from collections.abc import Iterable

import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir import loops, ops
from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.loops import MEANING
from tessera_tvm.ir.plan import PLAN
from tessera_tvm.ir.types import Dim, as_dim, type_shape
from tessera_tvm.schedules.family import Family, Subject


def _arch(target: Target) -> str:
    if isinstance(target, CpuTarget):
        return f"cpu:{target.cpu}/{8 * target.vector_bytes}-bit/{target.cores}-threads"
    switches = "/tf32" * target.tf32 + "/no-mma" * (not target.mmas)
    return f"{target.vendor}:{target.arch}{switches}" + "/no-pipeline" * (not target.pipeline)


def shapes_text(shapes: Iterable[Iterable[Dim]]) -> str:
    sizes = ((str(n) if isinstance(n, int) else "?" for n in map(as_dim, x)) for x in shapes)
    return ",".join("x".join(x) or "()" for x in sizes)


def make_key(op: str, shapes: Iterable[Iterable[Dim]], dtype: str, target: Target) -> Key:
    return Key(op, shapes_text(shapes), dtype, _arch(target))


def key_of(function: ir.BaseFunc, family: Family, subject: Subject, target: Target) -> Key:
    if own_key := family.on(target).key:
        return own_key(subject, target)
    if isinstance(function, tirx.PrimFunc):
        arrays = loops.arrays_of(function)
        name = str(function.attrs.get(MEANING, family.name))
        shapes, dtype = [x.shape for x in arrays], str(arrays[-1].dtype)
    else:
        types = [*(x.ty for x in subject.args), *ops.result_types(subject)]
        shapes = [type_shape(ty) for ty in types if isinstance(ty, relax.TensorType)]
        name = "+".join(dict.fromkeys(map(op_name, Graph(function).values.values())))
        name, dtype = name.replace("nn.", "").replace("tessera.", ""), ops.result_dtype(subject)
    digest = tvm_ffi.structural_hash(function.without_attr(PLAN), map_free_vars=True) % (1 << 32)
    return make_key(f"{name}#{digest:08x}", shapes, dtype, target)
