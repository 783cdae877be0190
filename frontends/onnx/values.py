"""The Python types that stand for ONNX's values while a graph is converted."""

from dataclasses import dataclass
from typing import TypeAlias

from tessera_tvm.frontends.onnx.dynamic_sequences import DynamicSequence, EmptySequence
from tessera_tvm.frontends.ops.narrow import Tensor
from tessera_tvm.ir.types import Value


@dataclass(frozen=True)
class AnyRank:
    """An output whose rank is known only at run time, as its flat `data` and its `dims`."""

    data: Value
    dims: Value


@dataclass(frozen=True)
class RowMaps:
    """An output that is a sequence of maps: from `keys` to the numbers in each of the `rows`."""

    rows: Value
    keys: tuple[int | str, ...]


TensorSequence: TypeAlias = list[Value] | EmptySequence | DynamicSequence
OnnxValue: TypeAlias = (
    Tensor | TensorSequence | AnyRank | RowMaps | None
)  # None is an absent optional


def is_tensor(value: OnnxValue) -> bool:
    others = list, EmptySequence, DynamicSequence, AnyRank, RowMaps
    return value is not None and not isinstance(value, others)
