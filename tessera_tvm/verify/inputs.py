"""The inputs of a call: from files, from shapes, from the model's example, or at random."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tessera_tvm.base.errors import LaunchError, OptionError
from tessera_tvm.base.tensors import numpy_dtype, to_numpy, to_torch
from tessera_tvm.runtime.signature import Signature, SymbolicDim, TensorSpec
from tessera_tvm.runtime.structure import flatten_arguments, leaves, rebuilder
from tessera_tvm.verify.sizes import batch_symbols, shape_at
from tessera_tvm.verify.values import random_array

Example = tuple[Any, ...] | dict[str, Any]

_FREE_BATCH, _FREE_SIZE = 1, 64  # for a symbolic size that nothing decides: on axis 0, and others


@dataclass(frozen=True)
class GivenInput:
    """What is given of one input: its values, or only its shape."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None = None
    array: np.ndarray | None = None


def example_from(feeds: Sequence[GivenInput], seed: int) -> Example:
    """Tensors to export a PyTorch model with. They go by name only if all of them have one."""
    random = np.random.default_rng(seed)
    arrays = [_values(feed, feed.name or "", "float32", random) for feed in feeds]
    tensors = [to_torch(array.astype(array.dtype.newbyteorder("="))) for array in arrays]
    named = {feed.name: tensor for feed, tensor in zip(feeds, tensors, strict=True) if feed.name}
    return named if len(named) == len(tensors) else tuple(tensors)


def make_inputs(
    signature: Signature,
    feeds: Sequence[GivenInput] = (),
    example: Example | None = None,
    seed: int = 0,
) -> dict[int, np.ndarray]:
    """An array for each of the caller's flat inputs, by index."""
    random, specs = np.random.default_rng(seed), signature.inputs
    return {
        index: _values(feed, specs[index].name, specs[index].dtype, random)
        for index, feed in _completed(signature, feeds, example).items()
    }


def given_inputs(
    signature: Signature,
    feeds: Sequence[GivenInput],
    example: Example | None,
    placeholders: Sequence[object] = (),
) -> set[int]:
    """The flat inputs whose values are the user's, unlike the example's `placeholders`."""
    made_up = set(map(id, placeholders))
    flat, completed = _flat(signature, example), _completed(signature, feeds, example)
    fed = set(map(id, feeds))
    known = (n for n, x in completed.items() if id(x) in fed or id(flat[n]) not in made_up)
    return {n for n in known if completed[n].array is not None}


def _flat(signature: Signature, example: Example | None) -> list[Any]:
    flat: list[Any] = [None] * len(signature.inputs)
    if example is not None:
        args, named = ((), example) if isinstance(example, dict) else (example, {})
        flatten_arguments(signature.parameters, args, named, flat)
    return flat


def _completed(
    signature: Signature, feeds: Sequence[GivenInput], example: Example | None
) -> dict[int, GivenInput]:
    """A feed for each flat input: the one given, or the example's values, or only a shape."""
    specs = {
        x.value: signature.inputs[x.value] for p in signature.parameters for x in leaves(p.tree)
    }
    fed = _assign(feeds, specs)
    defaults = [None if getattr(x, "is_symbolic", False) else x for x in _flat(signature, example)]
    shapes = {i: np.shape(value) for i, value in enumerate(defaults) if value is not None}
    sizes = sizes_of(signature, [*shapes.items(), *((i, feed.shape) for i, feed in fed.items())])
    completed = {}
    for index, spec in specs.items():
        shape = shape_at(spec, sizes)
        if index not in fed and index in shapes and (shapes[index] == shape or not fed):
            is_number = isinstance(defaults[index], int | float)
            dtype = numpy_dtype(spec.dtype) if is_number else None
            array = np.array(to_numpy(defaults[index]), dtype)
            completed[index] = GivenInput(None, array.shape, array.dtype.name, array)
        else:
            completed[index] = fed.get(index, GivenInput(None, shape))
    return completed


def as_arguments(
    signature: Signature, arrays: dict[int, np.ndarray], convert: Any = np.asarray
) -> tuple[list[Any], dict[str, Any]]:
    """Positional and named arguments with copies of the arrays, as the model may change them."""
    flat: Any = {index: array.copy() for index, array in arrays.items()}
    values = [(p, rebuilder(p.tree)(flat, convert)) for p in signature.parameters]
    return [v for p, v in values if p.positional], {
        p.name: v for p, v in values if not p.positional
    }


def _assign(feeds: Sequence[GivenInput], specs: dict[int, TensorSpec]) -> dict[int, GivenInput]:
    """Give named feeds to the inputs of those names, and the others to the rest in order."""
    indices = {spec.name: index for index, spec in specs.items()}
    fed: dict[int, GivenInput] = {}
    for feed in sorted(feeds, key=lambda feed: feed.name is None):
        index = (
            indices.get(feed.name) if feed.name else next((i for i in specs if i not in fed), None)
        )
        if index is not None and index not in fed:
            fed[index] = feed
            continue
        if not feed.name:
            problem = f"expected at most {len(specs)} inputs, but got {len(feeds)}"
        elif index is None:
            problem = f"there is no input named '{feed.name}'"
        else:
            problem = f"input '{feed.name}' was given twice"
        hint = f"the inputs are {', '.join(indices)}"
        raise LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", hints=hint)
    return fed


def sizes_of(signature: Signature, shapes: Sequence[tuple[int, tuple[int, ...]]]) -> dict[str, int]:
    """A value for each symbol: from the last of the inputs' shapes that has it, or a default."""
    batches, sizes = batch_symbols(signature), {}
    for symbol in signature.symbols:
        size = max(symbol.low, _FREE_BATCH if symbol.name in batches else _FREE_SIZE)
        sizes[symbol.name] = size if symbol.high is None else min(size, symbol.high)
    for index, shape in shapes:
        for dim, size in zip(signature.inputs[index].shape, shape, strict=False):
            if isinstance(dim, SymbolicDim):
                sizes[dim.symbol] = max(0, (size - dim.offset) // dim.scale)
    return sizes


def _values(feed: GivenInput, name: str, dtype: str, random: np.random.Generator) -> np.ndarray:
    if feed.array is None:
        try:
            return random_array(feed.shape, feed.dtype or dtype, random, name=name)
        except (MemoryError, ValueError) as error:
            raise OptionError(
                f"cannot make an input of shape {list(feed.shape)}: {error}"
            ) from None
    # A .npy file cannot hold bfloat16 and its like, so float32 stands in for them.
    if numpy_dtype(dtype).isbuiltin == 2 and feed.array.dtype == np.float32 and not feed.dtype:
        return feed.array.astype(numpy_dtype(dtype))
    return feed.array
