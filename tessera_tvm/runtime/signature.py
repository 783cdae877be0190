"""How a model is called: its tensors, their symbolic sizes, and how they nest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

IN_ORDER = "in order"  # the value of a dict argument whose keys must come as in the example


@dataclass(frozen=True)
class Symbol:
    """A size that is chosen anew at each call, within inclusive bounds."""

    name: str
    low: int = 0
    high: int | None = None


@dataclass(frozen=True)
class SymbolicDim:
    """A dimension of `scale * symbol + offset`."""

    symbol: str
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class TensorSpec:
    """One flat input or output. None is a dimension of an output that compiled code works out."""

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
    """How an input must lie in memory, because the original model could tell.

    `order` has the axes from the outermost in. Each has a step: 1 if its elements follow one
    another, 2 if they have gaps between them, and 0 if they are broadcast.
    """

    input: int
    order: tuple[int, ...]
    steps: tuple[int, ...]
    from_start: bool = False  # whether its storage offset must be 0


@dataclass(frozen=True)
class Share:
    """Says that a program is one rank's part of a sharded module."""

    rank: int
    world: int
    digest: int  # of the plain tensors among its weights, which every rank should have alike
    common: tuple[int, ...]  # the inputs that every rank must give alike


@dataclass(frozen=True)
class Signature:
    """The compiled function's flat `inputs` and `outputs`, and the user's view of them.

    `state` pairs an input that the model keeps between calls with the name of the weight that
    holds its first value. `updates` pairs an output with the input, the caller's or the state's,
    that it overwrites after a call that succeeded. `share` is set only in one rank's program.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parameters: tuple[Parameter, ...]
    result: Tree
    symbols: tuple[Symbol, ...] = ()
    state: tuple[tuple[int, str], ...] = ()
    updates: tuple[tuple[int, int], ...] = ()
    framework: Literal["torch", "numpy"] = "numpy"  # of the results, when no input says
    share: Share | None = None
    assignments: tuple[Assignment, ...] = ()
    layouts: tuple[Layout, ...] = ()

    @property
    def resizable(self) -> frozenset[int]:
        """The inputs that are state, and whose shapes can change from one call to the next."""
        shapes = ((n, self.inputs[n].shape) for n, _ in self.state)
        return frozenset(n for n, shape in shapes if not all(isinstance(x, int) for x in shape))
