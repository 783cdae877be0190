"""Collects an imported function's flat inputs and outputs, its weights and its state."""

import re
from collections.abc import Hashable

import numpy as np
import sympy
import torch
from tvm import relax

from tessera_tvm.base.errors import Location, ModelImportError
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.frontends.torch.exported_model import Slot
from tessera_tvm.frontends.torch.importer.input_symbols import Formulas, InputSymbols
from tessera_tvm.frontends.torch.importer.walker import constant
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.tensors import dtype_name, memory_key, require_plain
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import Value, tensor_type
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.runtime.signature import TensorSpec

RANDOM_STATE = "random.counter"  # the name of the state input from which random keys derive


class InputsOutputs:
    def __init__(self, symbols: InputSymbols, sizes: Sizes, weights: Weights) -> None:
        self.symbols, self.sizes, self.weights = symbols, sizes, weights
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.input_specs: list[TensorSpec] = []
        self.output_specs: list[TensorSpec] = []
        self.state: list[tuple[int, str]] = []  # an input, and the weight that is its first value
        self.updates: list[tuple[int, int]] = []  # an output, and the input that it replaces
        self.positions: dict[str | Slot, int] = {}  # of the inputs, by name or by slot
        self._constants: dict[Hashable, Value] = {}  # by memory, so that tied weights are held once
        self.key: Value | None = None
        self.draws = 0
        self.random_op_location: Location | None = None

    def add_input(self, name: str, dtype: str, shape: Formulas, slot: Slot | None = None) -> Value:
        self.positions[slot or name] = len(self.inputs)
        while any(spec.name == name for spec in self.input_specs):
            name += "_"
        self.input_specs.append(TensorSpec(name, dtype, self.symbols.describe(shape)))
        sizes = [self.sizes.dim(size) for size in shape]
        self.inputs.append(relax.Var(identifier(name), tensor_type(sizes, dtype)))
        return self.inputs[-1]

    def input_for(self, target: str | Slot) -> Value:
        return self.inputs[self.positions[target]]

    def add_state(self, name: str, first: np.ndarray, slot: Slot | None = None) -> Value:
        self.state.append((len(self.inputs), self.weights.add(f"{name}_first", Weight.of(first))))
        shape = sympy.sympify(slot.shape if slot else first.shape)
        return self.add_input(name, first.dtype.name, shape, slot)

    def weight(self, name: str, tensor: object) -> Value | Complex:
        tensor = with_data(name, tensor)
        checked_dtype(name, tensor.real)
        if (key := memory_key(tensor)) not in self._constants:
            self._constants[key] = constant(tensor, name)
        return self._constants[key]

    def random_key(self) -> Value:
        """Returns a key that no other operator or call shares.

        `torch.manual_seed` fixes them all.
        """
        self.random_op_location = self.random_op_location or location(builder.current().span)
        if self.key is None:
            seed = np.random.default_rng(torch.initial_seed()).integers(1 << 62, size=1)
            self.key = self.add_state(RANDOM_STATE, seed)
        self.draws += 1
        return random.derive(random.derive(shapes.reshape(self.key, ()), 0), self.draws)

    def add_output(self, name: str, value: Value) -> int:
        shape = tuple(size if isinstance(size, int) else None for size in builder.shape(value))
        self.output_specs.append(TensorSpec(name, builder.dtype(value), shape))
        self.outputs.append(value)
        return len(self.outputs) - 1

    def add_update(self, target: str | Slot, value: Value) -> None:
        position = self.positions[target]
        output = self.add_output(f"{self.input_specs[position].name}.new", value)
        self.updates.append((output, position))


def refusal(problem: str, hint: str) -> ModelImportError:
    return ModelImportError(problem, code="E_UNSUPPORTED_OP", hints=[hint])


def identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def with_data(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        hint = "load the model's weights, as plain tensors, before compiling"
        raise refusal(f"{name} is not a tensor that holds data", hint)
    return tensor


def checked_dtype(name: str, tensor: torch.Tensor) -> str:
    try:
        require_plain(tensor)
    except Unsupported as reason:
        hint = "use dense tensors of a real dtype; split a complex one into its two parts"
        raise refusal(f"{name} cannot be compiled: there is no support {reason}", hint) from None
    return dtype_name(tensor.dtype)
