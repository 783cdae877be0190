"""Emits the results of a node, and checks them against the types that the file declares."""

from collections.abc import Mapping, Sequence

import onnx
from tvm import ir

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.initializers import check_size
from tessera_tvm.frontends.onnx.loading import invalid_model
from tessera_tvm.frontends.onnx.values import OnnxValue, is_tensor
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import emit, shape


def emit_results(names: Sequence[str], results: Sequence[OnnxValue]) -> list[OnnxValue]:
    """Emits the results that have names. Equal tensors of sizes become one and the same value."""
    if len(results) == 1 and isinstance(results[0], ir.Expr):
        results = _fields(emit(results[0]))
    if any(names[len(results) :]):
        raise Unsupported(f"with {len(names)} outputs")
    finished = []
    for name, result in zip(names, results, strict=False):
        if name and is_tensor(result):
            if not isinstance(result, narrow.Narrow):
                result = sizes.shape_values().shared(emit(result))
            check_size(name, [n if isinstance(n, int) else 1 for n in shape(narrow.stored(result))])
        finished.append(result)
    return finished


def _fields(value: ir.Expr) -> list[ir.Expr]:
    """Takes apart the value of a Relax call that has several results."""
    if not isinstance(value.ty, ir.TupleType):
        return [value]
    return [emit(ir.TupleGetItem(value, n)) for n in range(len(value.ty.fields))]


def check_declared(
    names: Sequence[str], results: Sequence[OnnxValue], declared: Mapping[str, onnx.TypeProto]
) -> list[str]:
    """Refuses a dtype that is not the declared one, and describes each stale declared shape.

    Tools that edit a model often leave the old shapes in it, and other runtimes accept that.
    """
    stale = []
    for name, result in zip(names, results, strict=False):
        if name and name in declared and is_tensor(result):
            _check_dtype(name, result, declared[name].tensor_type)
            stale += _shape_conflict(name, result, declared[name].tensor_type)
    return stale


def _check_dtype(name: str, value: narrow.Tensor, declared: onnx.TypeProto.Tensor) -> None:
    found = narrow.element_type(value)
    if declared.elem_type and dtype_name(declared.elem_type) != found:
        message = f"'{name}' is {found}, but the file declares {dtype_name(declared.elem_type)}"
        raise invalid_model(message)


def _shape_conflict(name: str, value: narrow.Tensor, declared: onnx.TypeProto.Tensor) -> list[str]:
    actual = shape(narrow.stored(value))
    stated = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in declared.shape.dim]
    conflicts = len(stated) != len(actual) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(actual, stated, strict=True)
    )
    if conflicts and declared.HasField("shape"):
        return [f"'{name}' has shape {actual}, but the file declares {tuple(stated)}"]
    return []
