"""Finds the nodes of a kind in TIR."""

from typing import TypeVar

import tvm_ffi
from tvm import tirx

N = TypeVar("N")

DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


def nodes_in(root: object, kinds: type[N] | tuple[type[N], ...]) -> list[N]:
    """Returns every node of these kinds in a statement, an expression or a list of them."""
    found: list[N] = []
    tvm_ffi.structural_walk(tvm_ffi.convert(root), (kinds, found.append))
    return found
