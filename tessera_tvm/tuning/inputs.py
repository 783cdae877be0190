"""Chooses the symbolic sizes and the inputs at which a whole model is tuned."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.tensors import is_torch, numpy_dtype, to_numpy
from tessera_tvm.runtime.inputs import Input
from tessera_tvm.runtime.signature import Signature, TensorSpec
from tessera_tvm.tuning.measurement.measure import Calls
from tessera_tvm.tuning.tasks import Sizes
from tessera_tvm.verify.inputs import as_example, flatten_example
from tessera_tvm.verify.sizes import batch_symbols, shape_at
from tessera_tvm.verify.values import random_array

_DEFAULT_BATCH, _DEFAULT_SIZE = 1, 128  # for a symbolic size that neither user nor example gives


class TuningInputs:
    """Makes a model's tuning inputs. `sizes` has each `wanted` set, with every symbol filled in."""

    def __init__(
        self, signature: Signature, examples: object = None, wanted: object = None
    ) -> None:
        state, self._is_plain = dict(signature.state), False
        self._specs = {n: spec for n, spec in enumerate(signature.inputs) if n not in state}
        self._examples: dict[int, np.ndarray] = {}
        given: dict[str, Any] = {}
        if examples is not None:
            flat = flatten_example(signature, as_example(examples))
            for n, spec in self._specs.items():
                value = to_numpy(flat[n]) if is_torch(flat[n]) else flat[n]
                self._examples[n], _ = Input(spec, signature).from_numpy(value, given)
        known = {name: value for name, (value, _, _) in given.items() if value}
        several = wanted if isinstance(wanted, Sequence) and wanted else [wanted or {}]
        self.sizes = [_complete_sizes(signature, known, x) for x in several]

    def simplify(self) -> bool:
        """Makes the integers that have no example all ones. Returns whether that changes any.

        This is for a model that refuses random ones, as it may a divisor, a length or a step of 0.
        """
        made_up = (x for n, x in self._specs.items() if n not in self._examples)
        changes = not self._is_plain and any("float" not in x.dtype for x in made_up)
        self._is_plain = True
        return changes

    def write(self, folder: Path) -> Calls:
        """Writes the inputs to files, and returns the `calls` of a job on the whole model."""
        calls: Calls = [[] for _ in self.sizes]
        for number, sizes in enumerate(self.sizes):
            for n, spec in self._specs.items():
                array, name = self._array(n, spec, shape_at(spec, sizes)), f"input-{number}-{n}"
                name += "-plain" * self._is_plain  # an RPC runner uploads each name once
                (folder / name).write_bytes(array.tobytes())
                calls[number].append({"file": name, "shape": array.shape, "dtype": spec.dtype})
        return calls

    def _array(self, n: int, spec: TensorSpec, shape: tuple[int, ...]) -> np.ndarray:
        if n in self._examples and self._examples[n].size:  # its indices and masks are valid
            return np.resize(self._examples[n], shape)
        if "float" in spec.dtype:
            return random_array(shape, spec.dtype, n)
        # A single integer is most likely a count or a flag, for which 0 would skip the work.
        if not self._is_plain and math.prod(shape) > 1:
            return random_array(shape, spec.dtype, n, name=spec.name)
        return np.ones(shape, numpy_dtype(spec.dtype))


def _complete_sizes(signature: Signature, known: Sizes, wanted: object) -> Sizes:
    """Takes each symbol's value from `wanted`, or else from the example's `known`, or a default."""
    names, batches = [symbol.name for symbol in signature.symbols], batch_symbols(signature)
    if not isinstance(wanted, Mapping) or not set(wanted) <= set(names):
        hint = f"the model's sizes are: {', '.join(names) or 'none, as it is static'}"
        raise OptionError(f"cannot tune at the sizes {wanted!r}", where="sizes", hints=hint)
    sizes = {}
    for symbol in signature.symbols:
        name, high = symbol.name, max(1 << 62 if symbol.high is None else symbol.high, 1)
        default = min(max(_DEFAULT_BATCH if name in batches else _DEFAULT_SIZE, symbol.low), high)
        value = wanted.get(name, known.get(name, default))
        if not isinstance(value, Integral) or not max(symbol.low, 1) <= int(value) <= high:
            message = f"{name} cannot be {value!r}"
            raise OptionError(message, where="sizes", hints="give a value within its range")
        if name not in wanted and name not in known:
            LOG.warning("tuning with %s=%d; use `sizes` to choose another value", name, value)
        sizes[name] = int(value)
    return sizes
