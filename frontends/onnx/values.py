"""The Python types that stand for ONNX's values while a graph is converted."""

from typing import TypeAlias

from tessera_tvm.frontends.onnx.dynamic_sequences import DynamicSequence, EmptySequence
from tessera_tvm.frontends.ops.narrow import Tensor
from tessera_tvm.ir.types import Value

TensorSequence: TypeAlias = list[Value] | EmptySequence | DynamicSequence
OnnxValue: TypeAlias = Tensor | TensorSequence | None  # None is an absent optional


def is_tensor(value: OnnxValue) -> bool:
    return value is not None and not isinstance(value, list | EmptySequence | DynamicSequence)
