"""Describes how a model is called: its tensors, their symbolic sizes, and how they nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

IN_ORDER = "in order"  # marks a dict argument whose keys must be in the example's order


@dataclass(frozen=True)
class Symbol:
    """A size that can differ from call to call, within inclusive bounds."""

    name: str
    low: int = 0
    high: int | None = None


@dataclass(frozen=True)
class SymbolicDim:
    """A dimension of `scale * symbol + offset`."""

    symbol: str
    scale: int = 1
    offset: int = 0

    def __str__(self) -> str:
        scale = f"{self.scale}*" if self.scale != 1 else ""
        return f"{scale}{self.symbol}{self.offset:+}" if self.offset else f"{scale}{self.symbol}"


def format_shape(shape: Sequence[int | SymbolicDim | None]) -> str:
    """Formats a shape as [batch, 2*length+1, 3], with ? for a size that the model computes."""
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


@dataclass(frozen=True)
class TensorSpec:
    """One flat input or output. A dimension is None if the compiled code computes it."""

    name: str
    dtype: str
    shape: tuple[int | SymbolicDim | None, ...]


@dataclass(frozen=True)
class Tree:
    """The nesting of arguments or results, as plain data.

    | kind         | holds                                                                  |
    |--------------|------------------------------------------------------------------------|
    | `tensor`     | `value`: an index into the flat inputs or outputs                      |
    | `number`     | as `tensor`, for a 0-d tensor that the user sees as a Python number    |
    | `complex`    | as `tensor`, for one whose last axis holds a real and an imaginary part |
    | `constant`   | `value`: None, a bool, a number or a string that was fixed at export   |
    | `tuple`      | `children`                                                             |
    | `list`       | `children`                                                             |
    | `dict`       | `children`, one for each of `keys`; `value` may be `IN_ORDER`          |
    | `object`     | as `dict`; `value` is "module:qualname" of a class that takes the keys |
    |              | as keyword arguments (named tuples, dataclasses, Hugging Face outputs) |
    | `argument`   | only in an assignment; `keys`: the path of something that was passed in |
    """

    kind: Literal[
        "tensor", "number", "complex", "constant", "tuple", "list", "dict", "object", "argument"
    ]
    value: Any = None
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class Parameter:
    """An argument of the call. It can be given by name, and by position if `positional`."""

    name: str
    tree: Tree
    positional: bool = True


@dataclass(frozen=True)
class Assignment:
    """New contents for a container among the arguments: a list, a dict or a key-value cache.

    Its `path` is the name of a parameter, followed by the keys that lead to the container.
    """

    path: tuple[str | int, ...]
    contents: Tree


@dataclass(frozen=True)
class Layout:
    """The memory layout that an input must have, because the original model's results depend on it.

    `order` lists the axes from the outermost to the innermost. `steps` says of each whether it is
    broadcast (0), dense (1), or has gaps between its elements (2).
    """

    input: int
    order: tuple[int, ...]
    steps: tuple[int, ...]
    from_start: bool = False  # whether its storage offset must be 0


@dataclass(frozen=True)
class Share:
    """Marks a program as one rank's part of a sharded module."""

    rank: int
    world: int  # the number of ranks
    digest: int  # a hash of the unsharded weights, which should be equal on every rank
    common: tuple[int, ...]  # the inputs that must be equal on every rank


@dataclass(frozen=True)
class Signature:
    """The compiled function's flat `inputs` and `outputs`, and the user's view of them.

    `state` pairs an input that the model keeps between calls with the name of the weight that
    holds its initial value. `updates` pairs an output with the input that it overwrites after a
    successful call, which is either state or the caller's tensor.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parameters: tuple[Parameter, ...]
    result: Tree
    symbols: tuple[Symbol, ...] = ()
    state: tuple[tuple[int, str], ...] = ()
    updates: tuple[tuple[int, int], ...] = ()
    framework: Literal["torch", "numpy"] = "numpy"  # the results' type, if no input decides it
    share: Share | None = None  # set only in one rank's program
    assignments: tuple[Assignment, ...] = ()
    layouts: tuple[Layout, ...] = ()

    @property
    def resizable(self) -> frozenset[int]:
        """The indices of the state inputs whose shapes can change from one call to the next."""
        shapes = ((n, self.inputs[n].shape) for n, _ in self.state)
        return frozenset(n for n, shape in shapes if not all(isinstance(x, int) for x in shape))


def flat_signature(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], result: Tree, symbols: list[str]
) -> Signature:
    """Returns the signature of a model that takes only tensors, as ONNX and Relax models do."""
    parameters = tuple(Parameter(spec.name, Tree("tensor", i)) for i, spec in enumerate(inputs))
    return Signature(tuple(inputs), tuple(outputs), parameters, result, tuple(map(Symbol, symbols)))


# An artifact's header stores these by class name, with their fields in order. Neither may change.
STORED_CLASSES = (
    Symbol,
    SymbolicDim,
    TensorSpec,
    Tree,
    Parameter,
    Assignment,
    Layout,
    Share,
    Signature,
)
