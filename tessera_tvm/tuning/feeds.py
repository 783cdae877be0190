"""The sizes and inputs at which a model is tuned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.tensors import is_torch, numpy_dtype, to_numpy
from tessera_tvm.runtime.inputs import Input
from tessera_tvm.runtime.signature import Signature, Symbol, SymbolicDim, TensorSpec
from tessera_tvm.runtime.structure import flatten_arguments
from tessera_tvm.tuning.tasks import Sizes

_GUESSES = 1, 128  # for a size that leads an input, and for any other


class Feeds:
    def __init__(self, signature: Signature, examples: Any, wanted: Any) -> None:
        state = dict(signature.state)
        self._specs = {n: spec for n, spec in enumerate(signature.inputs) if n not in state}
        self._examples: dict[int, np.ndarray] = {}
        given: dict[str, Any] = {}
        if examples is not None:
            flat: list[Any] = [None] * len(signature.inputs)
            listed = examples if isinstance(examples, tuple | list | Mapping) else (examples,)
            args, named = ((), listed) if isinstance(listed, Mapping) else (listed, {})
            flatten_arguments(signature.parameters, args, named, flat)
            for n, spec in self._specs.items():
                value = to_numpy(flat[n]) if is_torch(flat[n]) else flat[n]
                self._examples[n], _ = Input(spec, signature).from_numpy(value, given)
        known = {name: value for name, (value, _, _) in given.items() if value}
        several = wanted if isinstance(wanted, Sequence) and wanted else [wanted or {}]
        self.sizes = [self._complete(signature.symbols, known, x) for x in several]

    def _complete(self, symbols: Sequence[Symbol], known: Sizes, wanted: Any) -> Sizes:
        names = [symbol.name for symbol in symbols]
        hint = f"the model's sizes are: {', '.join(names) or 'none, as it is static'}"
        if not isinstance(wanted, Mapping) or not set(wanted) <= set(names):
            raise OptionError(f"cannot tune at the sizes {wanted!r}", where="sizes", hints=hint)
        leading = {
            x.symbol
            for spec in self._specs.values()
            for x in spec.shape[:1]
            if isinstance(x, SymbolicDim)
        }
        sizes = {}
        for symbol in symbols:
            name, high = symbol.name, max(1 << 62 if symbol.high is None else symbol.high, 1)
            guess = min(max(_GUESSES[name not in leading], symbol.low), high)
            value = wanted.get(name, known.get(name, guess))
            if not isinstance(value, Integral) or not max(symbol.low, 1) <= int(value) <= high:
                raise OptionError(
                    f"{name} cannot be {value!r}", where="sizes", hints="keep to its range"
                )
            if name not in wanted and name not in known:
                LOG.warning("tuning with %s=%d; `sizes` names another value", name, value)
            sizes[name] = int(value)
        return sizes

    def _array(self, n: int, spec: TensorSpec, sizes: Sizes) -> np.ndarray:
        shape = [
            x.scale * sizes[x.symbol] + x.offset if isinstance(x, SymbolicDim) else x
            for x in spec.shape
        ]
        if n in self._examples and self._examples[n].size:  # whose indices and masks make sense
            return np.resize(self._examples[n], shape)  # type: ignore[arg-type]
        noise = np.random.default_rng(n).standard_normal(shape)  # type: ignore[arg-type]
        return np.asarray(
            noise if "float" in spec.dtype else np.ones_like(noise), numpy_dtype(spec.dtype)
        )

    def write(self, folder: Path) -> list[list[dict[str, Any]]]:
        """The `calls` of a job on the whole model."""
        calls: list[list[dict[str, Any]]] = []
        for sizes in self.sizes:
            calls.append([])
            for n, spec in self._specs.items():
                array, name = self._array(n, spec, sizes), f"input-{len(calls)}-{n}"
                (folder / name).write_bytes(array.tobytes())
                calls[-1].append({"file": name, "shape": array.shape, "dtype": spec.dtype})
        return calls
