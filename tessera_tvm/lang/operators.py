"""An operator's definition, and what it is for operands of given types.

Most are defined in PyTorch, which traces them on tensors that hold no data. That checks the
operands, gives the result's type, and yields the graph that the front end converts.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.decompose import pure_graph
from tessera_tvm.frontends.torch.internals import (
    FakeTensorMode,
    ShapeEnv,
    enable_python_dispatcher,
    sympy_expr,
)
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.scope import mistake

_DTYPE_WORDS = ("dtype", "not implemented for", "not supported", "scalar type", "complex")


class Spec(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{dtypes.NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"

    @property
    def is_static(self) -> bool:
        return all(type(size) is int for size in self.shape)

    @property
    def gradient(self) -> Spec:
        return Spec(dtypes.carrier(self.dtype), self.shape)


@dataclass(eq=False)
class Definition:
    """`function` takes the operands, and the parameters by keyword."""

    function: Callable[..., Any]
    name: str
    # If given, it finds the result from the operands' specs, and `function` works on Relax values.
    result: Callable[..., Spec] | None = None
    # From the result's gradient and the operands, in PyTorch. Without it, PyTorch derives one.
    gradients: Callable[..., Any] | None = None
    gradient_passes: bool = False  # unchanged, to the first operand
    is_constant: bool = False  # to differentiation
    # If it is linear in its first operand: the operator, and its parameters, for a gradient.
    transpose: Callable[[Op], tuple[Definition, dict[str, Any]]] | None = None
    axes: Callable[[Op], Any] | None = None  # along which it can be divided between ranks
    placement: Callable[..., Any] | None = None  # the sharding that it asks for
    communicates: bool = False

    def with_gradients(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.gradients = function
        return function


def defined(function: Callable[..., Any], name: str = "", **traits: Any) -> Definition:
    return Definition(function, name or function.__name__.strip("_"), **traits)


def primitive(result: Callable[..., Spec], **traits: Any) -> Callable[[Any], Definition]:
    """Define an operator on Relax values."""
    return lambda function: defined(function, result=result, **traits)


class Trace(NamedTuple):
    graph: Any  # of the operands, then of the symbols
    symbols: dict[str, Any]  # PyTorch's, by our names
    environment: Any


@dataclass(eq=False)
class Op:
    """There is one for each definition, parameters and operand types, so it compares quickly."""

    definition: Definition
    parameters: dict[str, Any]
    operands: tuple[Spec, ...]
    results: tuple[Spec, ...] = ()
    tape: Any = field(default=None, repr=False)  # if it stands for several operators
    # If it is a gradient: of which operator, by which operands, and from which results.
    origin: tuple[Op, tuple[int, ...], tuple[int, ...]] | None = field(default=None, repr=False)

    @cached_property
    def mesh(self) -> Any:
        """That onto which it, or an operator within it, puts a tensor."""
        inner = (op.mesh for op, _, _ in self.tape.steps) if self.tape else ()
        return next(filter(None, inner), self.parameters.get("mesh"))

    @cached_property
    def communicates(self) -> bool:
        """Whether it is, or holds, a collective that the user asked for."""
        inner = self.tape.steps if self.tape else ()
        return self.definition.communicates or any(op.communicates for op, _, _ in inner)

    @cached_property
    def trace(self) -> Trace:
        environment = ShapeEnv(duck_shape=False)
        names = dims.names_in((self.operands, self.results, *self.parameters.values()))
        sizes = {name: _new_size(environment, name) for name in dict.fromkeys(names)}
        count = len(self.operands)

        def run(*values: Any) -> tuple[Any, ...]:
            known = dict(zip(sizes, values[count:], strict=True))
            parameters = {key: dims.resolved(x, known) for key, x in self.parameters.items()}
            results = self.definition.function(*values[:count], **parameters)
            return tuple(results) if isinstance(results, tuple | list) else (results,)

        with _tracing():
            with FakeTensorMode(shape_env=environment):
                examples = [
                    torch.empty(dims.resolved(x.shape, sizes), dtype=torch_dtype(x.dtype))
                    for x in self.operands
                ]
            with enable_python_dispatcher() if sizes else nullcontext():  # or C++ fixes sizes
                graph = pure_graph(run, [*examples, *sizes.values()])
        for name in (name for name, x in sizes.items() if sympy_expr(x).is_Integer):
            raise ValueError(f"it needs a fixed size in place of {name}")
        return Trace(graph, {k: internals.original_expr(x) for k, x in sizes.items()}, environment)


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, dtypes.carrier(name))


def _new_size(environment: ShapeEnv, name: str) -> Any:
    """Tracing needs an example. Each name's is its own, and has many divisors."""
    example = 5040 * (1000 + zlib.crc32(name.encode()) % 100_000)
    return internals.new_symbolic_size(environment, name, example)


@contextmanager
def _tracing() -> Iterator[None]:
    """Whatever modes the user's own PyTorch code has set."""
    with (
        TRACING_LOCK,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        internals.silence_fake_errors(),
        torch.device("cpu"),
    ):
        yield


def _traced_results(op: Op) -> tuple[Spec, ...]:
    ours = {theirs: dims.symbol(name) for name, theirs in op.trace.symbols.items()}
    examples = (node.meta["val"] for node in op.trace.graph.graph.output_node().args[0])
    return tuple(
        Spec(
            dtypes.named(x.dtype),
            tuple(dims.size_of(sympy_expr(n).xreplace(ours)) for n in x.shape),
        )
        for x in examples
    )


@lru_cache(maxsize=8192)
def typed(definition: Definition, operands: tuple[Spec, ...], *parameters: tuple[str, Any]) -> Op:
    op = Op(definition, dict(parameters), operands)
    try:
        infer = definition.result
        op.results = (infer(*operands, **op.parameters),) if infer else _traced_results(op)
    except TesseraError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        given = " and ".join(map(str, operands)) or "these arguments"
        message = f"{definition.name} cannot take {given}: {reason}"
        if any(word in reason.lower() for word in _DTYPE_WORDS):
            raise dtypes.wrong_dtype(message, "convert the operands with .astype") from None
        raise mistake(
            message, "print each operand's .shape, or state it with op.assert_shape"
        ) from None
    return op
