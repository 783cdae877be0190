"""Assembles the inputs of one call from given arrays and shapes, an example, and random values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tessera_tvm.base.errors import LaunchError, OptionError
from tessera_tvm.base.tensors import numpy_dtype, to_numpy, to_torch
from tessera_tvm.runtime.signature import Signature, SymbolicDim, TensorSpec
from tessera_tvm.runtime.structure import flatten_arguments, leaves, rebuilder
from tessera_tvm.verify.sizes import batch_symbols, shape_at
from tessera_tvm.verify.values import random_array

Example = tuple[object, ...] | dict[str, object]  # a call's positional or named arguments
Arguments = tuple[list[object], dict[str, object]]

# The values of a symbolic size that no input determines, on axis 0 and on any other axis.
_DEFAULT_BATCH, _DEFAULT_SIZE = 1, 64


@dataclass(frozen=True)
class GivenInput:
    """The user's description of one input: its values, or only its shape."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None = None
    array: np.ndarray | None = None


def as_example(given: object) -> Example | None:
    """Converts example inputs, in any form that `compile` takes, to a tuple or a dict."""
    if given is None or isinstance(given, Mapping):
        return None if given is None else dict(given)
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def split_example(example: Example) -> Arguments:
    return ([], dict(example)) if isinstance(example, dict) else (list(example), {})


def torch_example(given: Sequence[GivenInput], seed: int) -> Example:
    """Returns tensors to export a PyTorch model with, by name only if every input has one."""
    random = np.random.default_rng(seed)
    arrays = [_array(x, x.name or "", "float32", random) for x in given]
    tensors = [to_torch(array.astype(array.dtype.newbyteorder("="))) for array in arrays]
    named = {x.name: tensor for x, tensor in zip(given, tensors, strict=True) if x.name}
    return dict(named) if len(named) == len(tensors) else tuple(tensors)


def make_inputs(
    signature: Signature,
    given: Sequence[GivenInput] = (),
    example: Example | None = None,
    seed: int = 0,
) -> dict[int, np.ndarray]:
    """Returns an array for each flat input that a caller passes, by the input's index.

    An input comes from `given`, or else from `example` if its shape fits, or else is random.
    """
    random, specs = np.random.default_rng(seed), signature.inputs
    completed = _complete(signature, given, flatten_example(signature, example))
    return {n: _array(x, specs[n].name, specs[n].dtype, random) for n, x in completed.items()}


def made_up_inputs(
    signature: Signature,
    given: Sequence[GivenInput],
    example: Example | None,
    placeholders: Sequence[object],
) -> tuple[str, ...]:
    """Names the inputs that `make_inputs` makes at random, or takes from a placeholder tensor."""
    flat, placeholder_ids = flatten_example(signature, example), set(map(id, placeholders))
    return tuple(
        signature.inputs[n].name
        for n, x in _complete(signature, given, flat).items()
        if x.array is None or (id(x) not in map(id, given) and id(flat[n]) in placeholder_ids)
    )


def as_arguments(
    signature: Signature, arrays: Mapping[int, np.ndarray], convert: Callable[..., Any] = np.asarray
) -> Arguments:
    """Builds a call's arguments from copies of the flat inputs, since a model may modify them."""
    flat: Any = {index: array.copy() for index, array in arrays.items()}
    values = [(p, rebuilder(p.tree)(flat, convert)) for p in signature.parameters]
    named = {p.name: value for p, value in values if not p.positional}
    return [value for p, value in values if p.positional], named


def sizes_of(signature: Signature, shapes: Iterable[tuple[int, tuple[int, ...]]]) -> dict[str, int]:
    """Solves the symbolic sizes from (index, shape) pairs. The last pair wins; the rest default."""
    batches, sizes = batch_symbols(signature), {}
    for symbol in signature.symbols:
        size = max(symbol.low, _DEFAULT_BATCH if symbol.name in batches else _DEFAULT_SIZE)
        sizes[symbol.name] = size if symbol.high is None else min(size, symbol.high)
    for index, shape in shapes:
        for dim, size in zip(signature.inputs[index].shape, shape, strict=False):
            if isinstance(dim, SymbolicDim):
                sizes[dim.symbol] = max(0, (size - dim.offset) // dim.scale)
    return sizes


def flatten_example(signature: Signature, example: Example | None) -> list[Any]:
    """Returns the example's tensors by flat input, with None where it gives none."""
    flat = [None] * len(signature.inputs)
    if example is not None:
        flatten_arguments(signature.parameters, *split_example(example), flat)
    return flat


def _complete(
    signature: Signature, given: Sequence[GivenInput], example: Sequence[np.ndarray | None]
) -> dict[int, GivenInput]:
    """Describes each flat input by what was given, by the example's values, or by a shape alone."""
    indices = (leaf.value for p in signature.parameters for leaf in leaves(p.tree))
    specs = {index: signature.inputs[index] for index in indices}
    assigned = _assign(given, specs)
    shapes = {
        index: np.shape(value)
        for index, value in enumerate(example)
        if value is not None and not getattr(value, "is_symbolic", False)
    }
    sizes = sizes_of(signature, [*shapes.items(), *((n, x.shape) for n, x in assigned.items())])
    completed = {}
    for index, spec in specs.items():
        shape = shape_at(spec, sizes)
        if index not in assigned and index in shapes and (shapes[index] == shape or not assigned):
            dtype = numpy_dtype(spec.dtype) if isinstance(example[index], int | float) else None
            array = np.array(to_numpy(example[index]), dtype)
            completed[index] = GivenInput(None, array.shape, array.dtype.name, array)
        else:
            completed[index] = assigned.get(index, GivenInput(None, shape))
    return completed


def _assign(given: Sequence[GivenInput], specs: dict[int, TensorSpec]) -> dict[int, GivenInput]:
    """Matches named inputs by their names, and the others to the remaining inputs in order."""
    indices = {spec.name: index for index, spec in specs.items()}
    assigned: dict[int, GivenInput] = {}
    for x in sorted(given, key=lambda x: x.name is None):
        free = (index for index in specs if index not in assigned)
        index = indices.get(x.name) if x.name else next(free, None)
        if index is not None and index not in assigned:
            assigned[index] = x
            continue
        if not x.name:
            problem = f"expected at most {len(specs)} inputs, but got {len(given)}"
        elif index is None:
            problem = f"there is no input named '{x.name}'"
        else:
            problem = f"input '{x.name}' was given twice"
        hint = f"the inputs are {', '.join(indices)}"
        raise LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", hints=hint)
    return assigned


def _array(given: GivenInput, name: str, dtype: str, random: np.random.Generator) -> np.ndarray:
    if given.array is None:
        try:
            return random_array(given.shape, given.dtype or dtype, random, name=name)
        except (MemoryError, ValueError) as error:
            message = f"cannot make an input of shape {list(given.shape)}: {error}"
            raise OptionError(message) from None
    # A .npy file cannot hold bfloat16 and similar dtypes, so float32 stands in for them.
    if numpy_dtype(dtype).isbuiltin == 2 and given.array.dtype == np.float32 and not given.dtype:
        return given.array.astype(numpy_dtype(dtype))
    return given.array
