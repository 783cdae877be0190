"""Complex tensors inside a graph, held as a real and an imaginary part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule, Node, map_arg

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.torch.decompose import traced
from tessera_tvm.frontends.torch.internals import OpOverload, pytree
from tessera_tvm.frontends.torch.table import overloads
from tessera_tvm.ir.builder import rank
from tessera_tvm.ir.types import Value

Function = TypeVar("Function", bound=Callable[..., Any])

ON_PARTS: dict[OpOverload, Callable[..., Any]] = {}
TAKES_COMPLEX: set[OpOverload] = set()  # their converters take and give a `Complex`


@dataclass(frozen=True)
class Complex:
    """Relax values in the walker; tensors or numbers in a definition."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def from_pairs(pairs: Value) -> Complex:
    """From the way that memory holds it, with the two parts along a last axis."""
    return Complex(shapes.select(pairs, -1, 0), shapes.select(pairs, -1, 1))


def to_pairs(x: Complex) -> Value:
    return shapes.stack([x.real, x.imag], rank(x.real))


def on_parts(*operators: Any) -> Callable[[Function], Function]:
    """Register PyTorch code that computes operators with a `Complex` for each complex tensor.

    It returns one result, which is then cast and broadcast to the operator's.
    """

    def register(function: Function) -> Function:
        for operator in operators:
            ON_PARTS.update(dict.fromkeys(overloads(operator), function))
        return function

    return register


def is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def involves_complex(node: Node) -> bool:
    examples = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    return any(map(is_complex, pytree.tree_leaves(examples)))


def part_like(example: torch.Tensor) -> torch.Tensor:
    """An example of one part of a complex example."""
    return example.new_empty(example.shape, dtype=example.dtype.to_real())


def flat_parts(values: list[Any]) -> list[Any]:
    return [p for x in values for p in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def expansion_on_parts(op: OpOverload, node: Node) -> GraphModule | None:
    """A graph from the `flat_parts` of a node's inputs to those of its result."""
    examples = {x: x.meta["val"] for x in node.all_input_nodes}

    def run(*flat: Any) -> list[Any]:
        rest = iter(flat)
        given: dict[Node, Any] = {
            x: Complex(next(rest), next(rest)) if is_complex(example) else next(rest)
            for x, example in examples.items()
        }
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return flat_parts([ON_PARTS[op](*args, **kwargs)])

    split = [Complex(x, x).map(part_like) if is_complex(x) else x for x in examples.values()]
    return traced(run, flat_parts(split)) if op in ON_PARTS else None
