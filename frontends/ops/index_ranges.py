"""Bounds a tensor of indices by how it was made, so that safe indices need no run-time check."""

import numpy as np
from tvm import ir

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, producer, shape
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Dim, Value, highest, is_integer, is_one
from tessera_tvm.schedules.families.nonzero import SET_BITS

# Each element of their result is an element of their first operand.
_VIEWS = ("reshape", "broadcast_to", "permute_dims", "strided_slice", "flip")


def upper_bound(index: Value) -> Dim | None:
    """Returns a size `n` such that `0 <= index < n`, or None if none is evident."""
    while is_integer(dtype(index)):
        if (known := evaluate.literal(index)) is not None:
            array = known.array()
            bound = int(array.max(initial=0)) + 1
            return bound if array.min(initial=0) >= 0 and bound <= highest("int64") else None
        if _counts_from_zero(index):
            return shape(index)[0]
        call = producer(index, *_VIEWS, *(["astype"] if dtype(index) == "int64" else []))
        if call is None:
            break
        if (size := _size_of_listed_axis(index, call)) is not None:
            return size
        index = call.args[0]
    return None


def is_iota(index: Value) -> bool:
    """Tests whether the elements of `index` are 0, 1, 2 and so on, in row-major order."""
    while (view := producer(index, "reshape")) is not None:
        index = view.args[0]
    if (known := evaluate.literal(index)) is not None:
        array = known.array().ravel()
        return np.array_equal(array, np.arange(array.size))
    return _counts_from_zero(index)


def _counts_from_zero(index: Value) -> bool:
    call = producer(index, "arange")
    if call is None or dtype(index) != "int64":
        return False
    start, _, step = dims(call.args)
    return isinstance(start, int) and start == 0 and is_one(step)


def _size_of_listed_axis(index: Value, view: ir.Call) -> Dim | None:
    """Returns the size of a mask's axis, if `index` lists the true elements' positions along it."""
    listed = producer(view.args[0], SET_BITS.name)
    if listed is None:
        return None
    mask = dims(listed.args[2].values)
    if len(mask) == 1:
        return mask[0]
    if producer(index, "strided_slice") is None or dims(view.args[1]) != (1,):
        return None
    (column,) = dims(view.args[2])
    return mask[column] if isinstance(column, int) and is_one(shape(index)[1]) else None
