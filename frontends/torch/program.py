"""The import phase: an exported program's inputs, weights, state and results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax

from tessera_tvm.errors import Location, ModelImportError
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.frontends.ops.promotion import add, cast, is_tensor
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch import locations, trees
from tessera_tvm.frontends.torch.complex import Complex, from_pairs, is_complex, part_like, to_pairs
from tessera_tvm.frontends.torch.export import Exported
from tessera_tvm.frontends.torch.guards import Guards
from tessera_tvm.frontends.torch.mutation import purified
from tessera_tvm.frontends.torch.sizes import Sizes
from tessera_tvm.frontends.torch.symbols import InputSymbols
from tessera_tvm.frontends.torch.tensors import dtype_name, require_plain, to_numpy
from tessera_tvm.frontends.torch.walker import Walker, constant
from tessera_tvm.ir import builder
from tessera_tvm.ir.imported import Imported
from tessera_tvm.ir.location import location, to_span
from tessera_tvm.ir.types import Value, is_one, same_dim, tensor_type
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.runtime.signature import Parameter, Signature, TensorSpec, Tree


def import_program(exported: Exported) -> Imported:
    with Weights().active() as weights, builder.Builder() as open_builder:
        importer = _Importer(exported, weights)
        signature = importer.run()
        module = open_builder.finish(importer.inputs, importer.outputs)
    return Imported(module, weights, signature, exported.name, drawn_at=importer.drawn_at)


def _refusal(problem: str, hint: str) -> ModelImportError:
    return ModelImportError(problem, code="E_UNSUPPORTED_OP", hints=[hint])


class _Importer:
    def __init__(self, exported: Exported, weights: Weights) -> None:
        self.exported, self.weights = exported, weights
        self.program = purified(exported.program)
        self.sizes = Sizes()
        self.symbols = InputSymbols(exported.program.range_constraints, self.sizes)
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.input_specs: list[TensorSpec] = []
        self.output_specs: list[TensorSpec] = []
        self.state: list[tuple[int, str]] = []
        self.updates: list[tuple[int, int]] = []
        self.slots: dict[str, int] = {}  # the flat input for each name that a result can update
        self.held: dict[Any, Value] = {}  # weights by their memory, so tied ones are held once
        self.key: Value | None = None
        self.draws = 0
        self.drawn_at: Location | None = None

    def run(self) -> Signature:
        signature = self.program.graph_signature
        nodes = self.program.graph.find_nodes(op="placeholder")
        placeholders = list(zip(signature.input_specs, nodes, strict=True))
        given = [node for spec, node in placeholders if spec.kind == InputKind.USER_INPUT]
        self.symbols.declare({node.name: node.meta["val"] for node in given}, self.exported.dims)
        values: dict[Any, Any] = {}
        parameters = self._parameters(self._arguments(given, values))
        for node in given:
            if isinstance(example := node.meta["val"], torch.SymInt):
                values[node] = self.symbols.read(node.name, values[node], example)
        values |= self._weights([pair for pair in placeholders if pair[1] not in values])

        guards = Guards(self.symbols.environment, self.sizes)
        guards.check_new()
        walker = Walker(self.sizes, guards, self._random_key)
        results = walker.run(self.program.graph_module, [values[node] for node in nodes])
        if walker.missing:
            raise walker.missing.error()

        result = trees.tree(self.program.call_spec.out_spec, self._results(results), "a result")
        for spec, value in zip(signature.output_specs, results, strict=True):
            if spec.kind != OutputKind.USER_OUTPUT:
                self._update(str(spec.target), value)
        if self.key is not None:
            self._update("random.counter", add(self.key, 1))
        return Signature(
            tuple(self.input_specs),
            tuple(self.output_specs),
            parameters,
            result,
            self.symbols.declared,
            tuple(self.state),
            tuple(self.updates),
            "torch",
        )

    def _input(self, name: str, dtype: str, shape: Any) -> Value:
        self.slots[name] = len(self.inputs)
        self.input_specs.append(TensorSpec(name, dtype, self.symbols.describe(shape)))
        sizes = [self.sizes.dim(size) for size in shape]
        self.inputs.append(relax.Var(name.replace(".", "_"), tensor_type(sizes, dtype)))
        return self.inputs[-1]

    def _arguments(self, nodes: list[Any], values: dict[Any, Any]) -> Iterator[Tree]:
        for node in nodes:
            example = node.meta["val"]
            if is_complex(example):
                dtype = _dtype(node.name, part_like(example))
                values[node] = from_pairs(self._input(node.name, dtype, (*example.shape, 2)))
                yield Tree("complex", len(self.inputs) - 1)
            elif isinstance(example, torch.Tensor):
                values[node] = self._input(node.name, _dtype(node.name, example), example.shape)
                yield Tree("tensor", len(self.inputs) - 1)
            elif isinstance(example, torch.SymInt):
                values[node] = self._input(node.name, "int64", ())
                yield Tree("number", len(self.inputs) - 1)
            elif example is None or isinstance(example, int | float | str):
                values[node] = example
                yield Tree("constant", example)
            else:
                hint = "pass a number that changes between calls as a 0-d tensor"
                raise _refusal(f"input {node.name} is a {type(example).__name__}", hint)

    def _parameters(self, leaves: Iterator[Tree]) -> tuple[Parameter, ...]:
        args, kwargs = trees.tree(self.program.call_spec.in_spec, leaves, "an argument").children
        call = self.program.module_call_graph[0].signature
        known = self.exported.positional or (call and call.forward_arg_names) or ()
        names = [known[i] if i < len(known) else f"arg{i}" for i in range(len(args.children))]
        named = zip(kwargs.keys, kwargs.children, strict=True)
        return (
            *map(Parameter, names, args.children),
            *(Parameter(str(name), tree, positional=False) for name, tree in named),
        )

    def _weights(self, placeholders: list[tuple[Any, Any]]) -> dict[Any, Value]:
        tensors = {**self.program.state_dict, **self.program.constants}
        written = {spec.target for spec in self.program.graph_signature.output_specs}
        values: dict[Any, Any] = {}
        for spec, node in placeholders:
            name, tensor = spec.target, tensors.get(spec.target)
            if not node.users and name not in written:
                values[node] = None
            elif not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                hint = "load the model's weights, as plain tensors, before compiling"
                raise _refusal(f"{name or node.name} is not a tensor that holds data", hint)
            elif name in written:
                _dtype(name, tensor)
                values[node] = self._state(name, to_numpy(tensor).copy())
            else:
                _dtype(name, tensor.real)
                layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
                memory = (tensor.data_ptr(), *layout)
                if memory not in self.held:
                    self.held[memory] = constant(tensor, name)
                values[node] = self.held[memory]
        return values

    def _state(self, name: str, first: np.ndarray) -> Value:
        self.state.append((len(self.inputs), self.weights.add(f"{name}_first", Weight.of(first))))
        return self._input(name, first.dtype.name, first.shape)

    def _random_key(self) -> Value:
        """A key that no other operator or call shares. `torch.manual_seed` fixes the sequence."""
        self.drawn_at = self.drawn_at or location(builder.current().span)
        if self.key is None:
            seed = np.random.default_rng(torch.initial_seed()).integers(1 << 62, size=1)
            self.key = self._state("random.counter", seed)
        self.draws += 1
        return random.derive(random.derive(shapes.reshape(self.key, ()), 0), self.draws)

    def _output(self, name: str, value: Value) -> int:
        shape = tuple(size if isinstance(size, int) else None for size in builder.shape(value))
        self.output_specs.append(TensorSpec(name, builder.dtype(value), shape))
        self.outputs.append(value)
        return len(self.outputs) - 1

    def _update(self, name: str, value: Value) -> None:
        target = self.inputs[self.slots[name]]
        if isinstance(value, Complex):
            raise _refusal(
                f"the model writes to the complex {name}", "return the new value instead"
            )
        sizes = zip(builder.shape(value)[::-1], builder.shape(target)[::-1], strict=False)
        resized = any(not (is_one(new) or same_dim(new, old)) for new, old in sizes)
        if resized or builder.rank(value) > builder.rank(target):
            raise _refusal(
                f"the model changes the shape of {name}", "pass it in and return it instead"
            )
        value = shapes.broadcast_to(cast(value, builder.dtype(target)), builder.shape(target))
        self.updates.append((self._output(f"{name}.new", value), self.slots[name]))

    def _results(self, values: Any) -> Iterator[Tree]:
        specs, nodes = self.program.graph_signature.output_specs, self.program.graph.output_node()
        for spec, node, value in zip(specs, nodes.args[0], values, strict=True):
            name = f"output_{len(self.outputs)}"
            if spec.kind != OutputKind.USER_OUTPUT:
                continue
            if value is None or isinstance(value, int | float | str):
                yield Tree("constant", value)
            elif isinstance(value, Complex):
                with builder.current().at(to_span(locations.of_node(node))):
                    pairs = builder.emit(to_pairs(value))
                yield Tree("complex", self._output(name, pairs))
            elif isinstance(node.meta["val"], torch.Tensor):
                yield Tree("tensor", self._output(name, value))
            else:
                number = value if is_tensor(value) else cast(value, "int64")
                yield Tree("number", self._output(name, number))


def _dtype(name: str, tensor: torch.Tensor) -> str:
    try:
        require_plain(tensor)
    except Unsupported as refusal:
        hint = "use dense tensors of a real dtype; split a complex one into its two parts"
        raise _refusal(f"{name} cannot be compiled: there is no support {refusal}", hint) from None
    return dtype_name(tensor.dtype)
