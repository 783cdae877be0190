"""Checks a module's arguments against annotations of the form `tensor[shape, dtype]`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from tessera_tvm.lang import dims
from tessera_tvm.lang.errors import dtype_error, option_error, shape_error
from tessera_tvm.lang.tensors import Tensor


class DeclaredTypes:
    """The tensor types among a function's annotations."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    @cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self._function)
        except ValueError:  # a function that is written in C may have none
            return inspect.Signature()

    @cached_property
    def _types(self) -> dict[str, Tensor]:
        found = {
            name: self._evaluated(x.annotation) for name, x in self._signature.parameters.items()
        }
        return {name: x for name, x in found.items() if isinstance(x, Tensor)}

    def _evaluated(self, annotation: object) -> object:
        """Evaluates a tensor type that `from __future__ import annotations` has left as text."""
        if not isinstance(annotation, str):
            return annotation
        names = getattr(inspect.unwrap(self._function), "__globals__", {})
        if not annotation.startswith("tensor[") and ".tensor[" not in annotation:
            return names.get(annotation)  # it may be an alias of one
        try:
            return eval(annotation, names)
        except NameError as error:
            hint = 'use only global names in it, and write a symbolic size as a string: "B"'
            raise option_error(f"cannot evaluate {annotation}: {error}", hint) from None

    def as_arguments(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """Returns the types as the positional and keyword arguments of an example call."""
        example = self._signature.bind_partial()
        example.arguments.update(self._types)
        return example.args, example.kwargs

    def check(self, args: Sequence[object], named: Mapping[str, object]) -> None:
        """Refuses arguments of other types. A symbolic size must be the same throughout."""
        if not self._types:
            return
        given, sizes = self._signature.bind_partial(*args, **named).arguments, dict[str, object]()
        tensors = {n: x for n in self._types if isinstance(x := given.get(n), Tensor)}
        for name, x in tensors.items():
            for size, actual in zip(self._types[name].shape, x.shape, strict=False):
                if isinstance(size, dims.Dim) and size.expr.is_Symbol:
                    sizes.setdefault(size.expr.name, actual)
        for name, x in tensors.items():
            declared = self._types[name]
            is_known = sizes.keys() >= set(dims.names_in(declared.shape))
            shape = dims.substitute(declared.shape, sizes) if is_known else declared.shape
            message = f"{name} is declared as {declared._node.spec}, but is {x._node.spec}"
            if x.dtype != declared.dtype:
                raise dtype_error(message, "cast it with astype, or change the annotation")
            if x.ndim != declared.ndim or (is_known and shape != x.shape):
                here = f"it should have the shape {shape}"
                raise shape_error(message, f"{here}; a name stands for one size in all parameters")
