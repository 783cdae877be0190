"""Operator definitions, their specializations to operand types, and tapes of those.

Most operators are defined in PyTorch and traced on tensors that hold no data. Tracing checks the
operands, gives the result's type, and yields a graph for the PyTorch front end to convert.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import sympy
import torch

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.decompose import pure_graph
from tessera_tvm.frontends.torch.internals import FakeTensorMode, ShapeEnv, sympy_expr
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK
from tessera_tvm.ir.hints import Hint
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.errors import dtype_error, shape_error
from tessera_tvm.lang.scope import CallSite
from tessera_tvm.lang.sharded import Mesh, Sharding

# A message from PyTorch with one of these words is reported as a dtype error.
_DTYPE_WORDS = ("dtype", "not implemented for", "not supported", "scalar type", "complex")


class Spec(NamedTuple):
    """The type of a tensor."""

    dtype: str
    shape: dims.Shape

    def __str__(self) -> str:
        return f"{dtypes.NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"

    @property
    def is_static(self) -> bool:
        return all(type(size) is int for size in self.shape)

    @property
    def gradient(self) -> Spec:
        return Spec(dtypes.compute_dtype(self.dtype), self.shape)


class Label(NamedTuple):
    name: Hashable
    scale: int = 1  # how many elements of the axis correspond to one step of the label


Labels = tuple[Label | None, ...]  # one for each axis of a tensor


class Axes(NamedTuple):
    """The labels of an operator's axes, which `axis_rules.py` explains."""

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    reduce_op: str = "sum"  # combines the ranks' partial results
    is_linear: bool = False  # in all the operands at once


@dataclass(eq=False)
class Definition:
    """An operator for any operand types. `function` takes the operands, then keyword parameters."""

    function: Callable[..., Any]
    name: str = ""
    # Infers the result from the operands' specs. If set, `function` takes Relax values.
    infer: Callable[..., Spec] | None = None
    # The VJP in PyTorch, from the result's gradient and the operands. By default, it is derived.
    vjp: Callable[..., Sequence[torch.Tensor]] | None = None
    passes_gradient: bool = False  # unchanged, to the first operand
    stops_gradient: bool = False
    # For an operator that is linear in its first operand, gives its VJP and that one's parameters.
    transpose: Callable[[Op], tuple[Definition, dict[str, Any]]] | None = None
    axes: Callable[[Op], Axes] | None = None  # a rule from `axis_rules.py`
    # For a sharding constraint: takes the spec, the operands' shardings and the parameters.
    constraint: Callable[..., Sharding] | None = None
    communicates: bool = False  # it is a collective that the user wrote
    takes_fp8: bool = False  # otherwise 8-bit floats are widened for it

    def __post_init__(self) -> None:
        self.name = self.name or self.function.__name__.strip("_")

    def define_vjp(self, function: Callable[..., Sequence[torch.Tensor]]) -> None:
        self.vjp = function


def define(**fields: Any) -> Callable[[Callable[..., object]], Definition]:
    """Returns a decorator that makes a function a `Definition` with these fields."""
    return lambda function: Definition(function, **fields)


class TorchTrace(NamedTuple):
    graph: torch.fx.GraphModule  # takes the operands, then the symbols
    symbols: dict[str, sympy.Symbol]  # PyTorch's symbol for each of our names
    environment: ShapeEnv


class VjpOrigin(NamedTuple):
    forward: Op
    wrt: tuple[int, ...]  # the operands that get gradients
    seeded: tuple[int, ...]  # the results whose gradients are given


@dataclass(eq=False)
class Op:
    """A definition with its parameters and operand types. Ops are cached, and compare by id."""

    definition: Definition
    parameters: dict[str, Any]
    operands: tuple[Spec, ...]
    results: tuple[Spec, ...] = ()
    tape: Tape | None = field(default=None, repr=False)  # the body of a composite operator
    vjp_of: VjpOrigin | None = field(default=None, repr=False)

    @cached_property
    def mesh(self) -> Mesh | None:
        """Returns the mesh that this operator, or one nested in it, shards onto."""
        return self.tape.mesh if self.tape else self.parameters.get("mesh")

    @cached_property
    def communicates(self) -> bool:
        """Tells whether this operator is, or contains, a collective that the user wrote."""
        return self.tape.communicates if self.tape else self.definition.communicates

    @cached_property
    def trace(self) -> TorchTrace:
        environment = ShapeEnv(duck_shape=False)
        names = dims.names_in((self.operands, self.results, *self.parameters.values()))
        sizes = {name: _symbolic_size(environment, name) for name in dict.fromkeys(names)}
        count = len(self.operands)

        def run(*values: torch.Tensor | torch.SymInt) -> tuple[torch.Tensor, ...]:
            known = dict(zip(sizes, values[count:], strict=True))
            parameters = {key: dims.substitute(x, known) for key, x in self.parameters.items()}
            results = self.definition.function(*values[:count], **parameters)
            return tuple(results) if isinstance(results, tuple | list) else (results,)

        with _default_torch_modes():
            with FakeTensorMode(shape_env=environment):
                examples = [
                    torch.empty(dims.substitute(x.shape, sizes), dtype=dtypes.torch_dtype(x.dtype))
                    for x in self.operands
                ]
            # PyTorch's C++ dispatcher would specialize symbolic sizes to their examples.
            with internals.enable_python_dispatcher() if sizes else nullcontext():
                graph = pure_graph(run, [*examples, *sizes.values()])
        for name in (name for name, x in sizes.items() if sympy_expr(x).is_Integer):
            raise ValueError(f"it needs a fixed size in place of {name}")
        symbols = {name: internals.original_expr(x) for name, x in sizes.items()}
        return TorchTrace(graph, symbols, environment)


Step = tuple[Op, tuple[int, ...], Hint]  # with the numbers of the values that it reads


class Tape(NamedTuple):
    """An expression as flat, hashable data: the source of a compiled program, and its cache key.

    Values are numbered: first the inputs, then each step's results.
    """

    inputs: tuple[Spec, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    sites: tuple[CallSite, ...]  # one for each step

    @property
    def results(self) -> tuple[Spec, ...]:
        specs = [*self.inputs, *(spec for op, _, _ in self.steps for spec in op.results)]
        return tuple(specs[number] for number in self.outputs)

    @property
    def mesh(self) -> Mesh | None:
        return next((op.mesh for op, _, _ in self.steps if op.mesh), None)

    @property
    def communicates(self) -> bool:
        return any(op.communicates for op, _, _ in self.steps)


def _symbolic_size(environment: ShapeEnv, name: str) -> torch.SymInt:
    """Makes a symbol for tracing. Its example value depends on its name, and has many divisors."""
    example = 5040 * (1000 + zlib.crc32(name.encode()) % 100_000)
    return internals.new_symbolic_size(environment, name, example)


@contextmanager
def _default_torch_modes() -> Iterator[None]:
    """Suspends any inference mode, autocast or default device that the user's code has set."""
    with (
        TRACING_LOCK,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        internals.silence_fake_errors(),
        torch.device("cpu"),
    ):
        yield


def _traced_results(op: Op) -> Iterator[Spec]:
    ours = {theirs: dims.symbol(name) for name, theirs in op.trace.symbols.items()}
    for node in internals.pytree.tree_leaves(op.trace.graph.graph.output_node().args):
        example = node.meta["val"]
        shape = tuple(dims.size_of(sympy_expr(n).xreplace(ours)) for n in example.shape)
        yield Spec(dtypes.canonical(example.dtype), shape)


@lru_cache(maxsize=8192)
def specialize(definition: Definition, operands: tuple[Spec, ...], /, **parameters: object) -> Op:
    """Checks the operand types and infers the results, or raises an error at the user's line."""
    op, infer = Op(definition, parameters, operands), definition.infer
    try:
        op.results = (infer(*operands, **parameters),) if infer else tuple(_traced_results(op))
    except TesseraError:
        raise
    except Exception as error:  # PyTorch rejects operands with exceptions of many classes
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        given = " and ".join(map(str, operands)) or "these arguments"
        message = f"{definition.name} cannot take {given}: {reason}"
        if any(word in reason.lower() for word in _DTYPE_WORDS):
            raise dtype_error(message, "convert the operands with .astype") from None
        hint = "print each operand's .shape, or state it with op.assert_shape"
        raise shape_error(message, hint) from None
    return op
