"""Represents a complex tensor inside a graph as its real part and its imaginary part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.fx import GraphModule, Node

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.torch.decompose import ON_COMPLEX, try_pure_graph
from tessera_tvm.frontends.torch.fx.programs import apply_to_inputs
from tessera_tvm.frontends.torch.internals import OpOverload
from tessera_tvm.frontends.torch.table import Function, registers
from tessera_tvm.ir.builder import rank
from tessera_tvm.ir.types import Value

ON_PARTS: dict[OpOverload, Callable[..., object]] = {}
TAKES_COMPLEX: set[OpOverload] = set()  # their converters take and return a `Complex`


@dataclass(frozen=True)
class Complex:
    """The parts are Relax values in a converter, and tensors or numbers under `on_parts`."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Value], object]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def from_pairs(pairs: Value) -> Complex:
    """Splits a tensor whose last axis holds the two parts, as PyTorch's memory does."""
    return Complex(shapes.select(pairs, -1, 0), shapes.select(pairs, -1, 1))


def to_pairs(x: Complex) -> Value:
    return shapes.stack([x.real, x.imag], rank(x.real))


def on_parts(*operators: object) -> Callable[[Function], Function]:
    """Registers PyTorch code that computes operators, given a `Complex` for each complex tensor.

    The code returns one result, which is then cast and broadcast to the operator's.
    """
    return registers(ON_PARTS, lambda function: function, operators)


def on_complex(*operators: object) -> Callable[[Function], Function]:
    """Registers PyTorch code that computes operators on complex tensors, with other operators."""
    return registers(ON_COMPLEX, lambda function: function, operators)


def is_complex(example: object) -> TypeGuard[torch.Tensor]:
    return isinstance(example, torch.Tensor) and example.is_complex()


def part_like(example: torch.Tensor) -> torch.Tensor:
    """Returns a real fake tensor with the shape and precision of a complex one."""
    return example.new_empty(example.shape, dtype=example.dtype.to_real())


def flat_parts(values: Sequence[object]) -> list[object]:
    return [p for x in values for p in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def decomposed_on_parts(op: OpOverload, node: Node) -> GraphModule | None:
    """Returns a graph from the `flat_parts` of a node's inputs to those of its result, or None."""
    examples = [x.meta["val"] for x in node.all_input_nodes]

    def run(*flat: object) -> list[object]:
        rest = iter(flat)
        given = [Complex(next(rest), next(rest)) if is_complex(x) else next(rest) for x in examples]
        return flat_parts([apply_to_inputs(ON_PARTS[op], node, *given)])

    split = [Complex(x, x).map(part_like) if is_complex(x) else x for x in examples]
    return try_pure_graph(run, flat_parts(split)) if op in ON_PARTS else None
