"""A product with weights of four bits, which no dtype of Relax can hold."""

from __future__ import annotations

from typing import Any

from tessera_tvm.ir.ops import define
from tessera_tvm.ir.types import Value, tensor_type, type_shape

INT4_GROUP = 32  # rows that share a scale


def _type(call: Any) -> Any:
    left, codes, _ = (x.ty for x in call.args)
    return tensor_type((*type_shape(left)[:-1], type_shape(codes)[1]), str(left.dtype))


_int4_matmul = define("int4_matmul", _type)


def int4_matmul(left: Value, codes: Value, scales: Value) -> Value:
    """`left @ weights`, where `weights[k] = (code - 8) * scales[k // INT4_GROUP]`.

    The code of row k is the low half of the uint8 `codes[k // 2]` if k is even, else the high half.
    """
    return _int4_matmul(left, codes, scales)
