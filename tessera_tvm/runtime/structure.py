"""Flattens a call's nested arguments and rebuilds its nested result, by the signature's trees."""

from __future__ import annotations

import dataclasses
import reprlib
import sys
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import as_complex, as_pairs
from tessera_tvm.runtime.signature import IN_ORDER, Parameter, Signature, Tree, format_shape

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "np.ndarray | torch.Tensor"  # an output is a torch tensor only on a GPU
Convert = Callable[[Any], Any]  # turns an output into the type that the caller gets
Rebuild = Callable[[Sequence[Array], Convert], Any]
_Path = tuple[str | int, ...]

_KEY_VALUE_CACHE = "transformers.cache_utils:DynamicCache"


class ClassName(str):
    """The value of an "object" tree: "module:qualname", which also remembers the class itself.

    A name alone cannot find a class that was defined inside a function.
    """

    cls: type

    @classmethod
    def of(cls, named: type) -> ClassName:
        name = cls(f"{named.__module__}:{named.__qualname__}")
        name.cls = named
        return name


class Record(dict[Hashable, object]):
    """Stands in for a result whose class is not imported: `r.logits`, `r["logits"]` or `r[0]`."""

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(f"the result has no {name!r}, only {list(self)}")
        return self[name]

    def __getitem__(self, key: Hashable | slice) -> object:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        return super().__getitem__(key)


def leaves(tree: Tree) -> Iterator[Tree]:
    """Yields the tensors and numbers of a tree, in order."""
    if tree.kind in ("tensor", "number", "complex"):
        yield tree
    for child in tree.children:
        yield from leaves(child)


def with_output_names(signature: Signature) -> Signature:
    """Names each output by the keys and fields that lead to it, such as `hidden_states.0`.

    An output that only positions lead to keeps its name, as does one whose name would be taken.
    """
    outputs, renamed = list(signature.outputs), set()
    for path, leaf in _leaves_with_paths(signature.result, ()):
        name = ".".join(map(str, path))
        is_new = leaf.value not in renamed and all(x.name != name for x in outputs)
        if is_new and any(isinstance(key, str) and key for key in path):
            outputs[leaf.value] = dataclasses.replace(outputs[leaf.value], name=name)
            renamed.add(leaf.value)
    return dataclasses.replace(signature, outputs=tuple(outputs))


def _leaves_with_paths(tree: Tree, path: _Path) -> Iterator[tuple[_Path, Tree]]:
    if not tree.children:
        yield from ((path, leaf) for leaf in leaves(tree))
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        is_cache = tree.kind == "object" and tree.value == _KEY_VALUE_CACHE  # one unnamed field
        yield from _leaves_with_paths(child, path if is_cache else (*path, key))


def describe_interface(signature: Signature) -> list[tuple[str, str]]:
    """Formats the inputs that a caller gives and the outputs that it gets, each with a label."""
    inputs = (signature.inputs[x.value] for p in signature.parameters for x in leaves(p.tree))
    outputs = (signature.outputs[x.value] for x in leaves(signature.result))
    return [
        (label, ", ".join(f"{x.name}: {x.dtype}{format_shape(x.shape)}" for x in specs))
        for label, specs in (("inputs", inputs), ("outputs", outputs))
    ]


def flatten_arguments(
    parameters: Sequence[Parameter],
    args: Sequence[object],
    named: Mapping[str, object],
    flat: list[Any],
) -> dict[str, object]:
    """Puts each tensor of a call at its index in `flat`, and returns the arguments by name."""
    if len(args) == 1 and isinstance(args[0], UserDict) and _starts_with_tensor(parameters):
        named = {**args[0], **named}  # a tokenizer's result holds keyword arguments
        args = ()
    positional = [parameter.name for parameter in parameters if parameter.positional]
    if len(args) > len(positional):
        problem = f"expected {len(positional)} positional inputs, but got {len(args)}"
        raise _wrong_call(problem, parameters)
    given = dict(zip(positional, args, strict=False))
    for name, value in named.items():
        if name in given:
            raise _wrong_call(f"input '{name}' was given twice", parameters)
        given[name] = value
    names = [parameter.name for parameter in parameters]
    if unknown := [name for name in given if name not in names]:
        raise _wrong_call(f"there is no input named {_quoted(unknown)}", parameters)
    if missing := [name for name in names if name not in given]:
        problem = f"expected {len(names)} inputs, but got {len(given)}: missing {_quoted(missing)}"
        raise _wrong_call(problem, parameters)
    for parameter in parameters:
        _flatten(parameter.tree, given[parameter.name], parameter.name, flat)
    return given


def _starts_with_tensor(parameters: Sequence[Parameter]) -> bool:
    return bool(parameters) and parameters[0].tree.kind in ("tensor", "constant")


def _flatten(tree: Tree, value: object, path: str, flat: list[object]) -> None:
    if tree.kind in ("tensor", "number"):
        flat[tree.value] = value
    elif tree.kind == "complex":
        if not hasattr(value, "dtype") or "complex" not in str(value.dtype):
            found = getattr(value, "dtype", type(value).__name__)
            message, hint = f"input '{path}' must be complex, but it is {found}", "convert it"
            raise LaunchError(message, code="E_LAUNCH_INVALID_DTYPE", hints=hint)
        flat[tree.value] = as_pairs(value)
    elif tree.kind == "constant":
        if not _is_same_constant(tree.value, value):
            raise LaunchError(
                f"input '{path}' was fixed at {tree.value!r} when the model was compiled, "
                f"but it is {reprlib.repr(value)}",
                code="E_LAUNCH_INVALID_ARGUMENT",
                hints="compile the model again for this value, or make the input a tensor",
            )
    else:
        keys = tree.keys or range(len(tree.children))
        for key, child, item in zip(keys, tree.children, parts(tree, value, path), strict=True):
            _flatten(child, item, f"{path}[{key!r}]", flat)


def _is_same_constant(fixed: object, value: object) -> bool:
    if isinstance(value, np.generic):
        value = value.item()
    # 1, 1.0 and True promote differently. Floats compare as text for the sake of NaN and -0.0.
    if isinstance(fixed, float):
        return isinstance(value, float) and repr(fixed) == repr(value)
    kinds = (bool, int, str, type(None))
    return all(isinstance(fixed, k) == isinstance(value, k) for k in kinds) and fixed == value


def parts(tree: Tree, value: object, path: str) -> Sequence[object]:
    """Returns a container's items in the order of the tree's children, or raises if they differ."""
    found = f"a {type(value).__name__}"
    if tree.kind in ("tuple", "list"):
        wanted = f"a {tree.kind} of {len(tree.children)} items"
        if isinstance(value, tuple | list):
            if len(value) == len(tree.children):
                return value
            found += f" of {len(value)}"
    else:
        kind = "dict" if tree.kind == "dict" else tree.value.partition(":")[2]
        wanted = f"a {kind} with {_quoted(tree.keys)}"
        if isinstance(value, Mapping):
            if tree.value == IN_ORDER and tuple(value) != tree.keys:
                wanted += " in that order, which the model's results depend on"
            elif set(value) == set(tree.keys):
                return [value[key] for key in tree.keys]
            found += f" with {_quoted(list(value))}"
        elif (
            tree.value == _KEY_VALUE_CACHE
            and tree.keys == ("layers",)
            and (other := _unsupported_layer(value))
        ):
            wanted, found = "a DynamicCache of plain layers", f"one with a {other}"
        elif tree.value == _KEY_VALUE_CACHE and hasattr(value, "layers"):
            filled = [layer for layer in value.layers if layer.keys is not None]
            is_result = tree.keys != ("layers",)
            return [[(x.keys, x.values) for x in filled] if is_result else filled]
        elif tree.kind == "object" and all(hasattr(value, str(key)) for key in tree.keys):
            return [getattr(value, str(key)) for key in tree.keys]
    raise LaunchError(
        f"input '{path}' must be {wanted}, but it is {found}", code="E_LAUNCH_INVALID_ARGUMENT"
    )


def _unsupported_layer(cache: object) -> str | None:
    """Names the class of a cache layer that does more than append, such as a sliding window."""
    kinds = (type(layer) for layer in getattr(cache, "layers", ()) if hasattr(layer, "update"))
    return next((kind.__name__ for kind in kinds if kind.__name__ != "DynamicLayer"), None)


def _wrong_call(problem: str, parameters: Sequence[Parameter]) -> LaunchError:
    names = [p.name if p.positional else f"{p.name}=..." for p in parameters]
    hint = f"call it as model({', '.join(names)})"
    return LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", hints=hint)


def _quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "nothing"


def rebuilder(tree: Tree, used: set[int] | None = None) -> Rebuild:
    """Returns a function that builds the model's result from the flat outputs and a conversion.

    `used` collects the outputs that the result holds. Any further use of one gets a copy.
    """
    used = set() if used is None else used
    value, keys = tree.value, tree.keys
    if tree.kind == "constant":
        return lambda flat, convert: value
    if tree.kind == "number":
        return lambda flat, convert: flat[value].item()
    if tree.kind == "complex":
        return lambda flat, convert: as_complex(convert(flat[value]))
    if tree.kind == "tensor":
        if value in used:  # results never alias each other
            return lambda flat, convert: convert(_copy(flat[value]))
        used.add(value)
        return lambda flat, convert: convert(flat[value])
    children = [rebuilder(child, used) for child in tree.children]
    makers: dict[str, Callable[[list[object]], object]] = {
        "tuple": tuple,
        "list": list,
        "dict": lambda items: dict(zip(keys, items, strict=True)),
        "object": lambda items: _construct(_find_class(value), dict(zip(keys, items, strict=True))),
    }
    make = makers[tree.kind]
    return lambda flat, convert: make([part(flat, convert) for part in children])


def _copy(array: Array) -> Array:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def _construct(cls: type, fields: dict[Any, object]) -> object:
    if hasattr(cls, "n_sequence_fields"):  # a struct sequence, such as torch.max returns
        return cls(fields.values())
    if issubclass(cls, dict | UserDict) and not dataclasses.is_dataclass(cls):
        return cls(fields)
    try:
        return cls(**fields)
    except (TypeError, AttributeError):  # the class needs torch tensors, or has changed
        return Record(fields)


def _find_class(name: str) -> type:
    """Returns the named class if it only holds fields and is already imported, or else `Record`."""
    if isinstance(name, ClassName):
        return name.cls
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr could import lazily
    if not isinstance(found, type):
        return Record
    is_named_tuple = issubclass(found, tuple) and hasattr(found, "__match_args__")
    is_dict = issubclass(found, dict | UserDict)
    holds_fields = is_named_tuple or is_dict or dataclasses.is_dataclass(found)
    return found if holds_fields or name == _KEY_VALUE_CACHE else Record
