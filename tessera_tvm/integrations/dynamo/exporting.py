"""Exports Dynamo's graph for one call's arguments, and imports it."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node
from torch.fx import traceback as fx_traceback

from tessera_tvm.base.errors import ModelImportError, TesseraError
from tessera_tvm.frontends.torch.export import of_program
from tessera_tvm.frontends.torch.exported_model import Exported
from tessera_tvm.frontends.torch.importer.program import import_program
from tessera_tvm.frontends.torch.tracing import shape_rules, size_conditions
from tessera_tvm.frontends.torch.tracing.errors import failure
from tessera_tvm.integrations.dynamo.aliased_inputs import Span, reach
from tessera_tvm.integrations.dynamo.captured_graph import Captured, module_path, place
from tessera_tvm.integrations.dynamo.substitutes import SUBSTITUTES
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.runtime.signature import Parameter, Tree

_HIGHER = torch.ops.higher_order
_SEED = "random.counter"


@dataclass(frozen=True)
class Recipe:
    """What becomes of each of the graph's arguments, and which of its results are computed."""

    folded: Collection[int]
    floats: Mapping[int, str]  # those that are fixed, as text for the sake of NaN and -0.0
    spans: tuple[Span, ...]
    is_dynamic: bool
    computed: Sequence[int]

    def passed(self, captured: Captured) -> list[int]:
        """The arguments that compiled code takes. The spans follow them, and then any seed."""
        spanned = (view.index for span in self.spans for view in span.views)
        everything = {*captured.tensors, *captured.floats, *captured.integers}
        return sorted(everything - {*self.folded, *self.floats, *spanned})


@dataclass(frozen=True)
class Traced:
    imported: ImportedModel
    written: set[int]  # the arguments that the graph writes to, outside the spans
    constants: list[torch.Tensor]  # compiled in, such as those that an opaque function closes over


class _Replay(Interpreter):
    """Runs the forward pass alone. What a node emits inherits its place."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._casts: list[ExitStack] = []

    def run_node(self, node: Node) -> Any:
        if node.target in (torch.Tensor.set_, "set_"):
            raise ModelImportError(
                "the graph gives a tensor other memory, through `.data =` or `set_`",
                code="E_UNSUPPORTED_OP",
                where=place(node),
                hints="write to it with copy_, or do this outside the compiled code",
            )
        if node.op == "call_method" and node.target == "item":
            given = self.map_nodes_to_values(node.args[0], node)
            if isinstance(given, _Fixed):
                return given.value
        try:
            return super().run_node(node)
        except TesseraError:
            raise
        except Exception as error:
            refusal = failure("torch.export could not trace Dynamo's graph", error)
            refusal.location, refusal.where = place(node), str(place(node))
            raise refusal from error

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), _as_tensor)  # type: ignore[misc]
        if target is _HIGHER.autograd_function_apply:
            return _Replay(args[0]).run(*args[2:])[0]
        if target is _HIGHER.tag_activation_checkpoint:
            return _Replay(args[0]).run(*args[1:])
        if target is torch.amp._enter_autocast:
            self._casts.append(ExitStack())
            return self._casts[-1].enter_context(torch.autocast(*args))
        if target is torch.amp._exit_autocast:
            return self._casts.pop().close()
        return SUBSTITUTES.get(target, target)(*args, **kwargs)

    def run(self, *args: Any, **settings: Any) -> Any:
        try:
            return super().run(*args, **settings)
        finally:
            while self._casts:
                self._casts.pop().close()


@dataclass(frozen=True)
class _Fixed:
    """A float that Dynamo wrapped in a tensor, and that keeps its value."""

    value: float


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value.value, dtype=torch.float64) if isinstance(value, _Fixed) else value


class _Whole(torch.nn.Module):
    """Dynamo's graph, as a module that holds its folded weights."""

    def __init__(self, captured: Captured, recipe: Recipe, args: Sequence[Any]) -> None:
        super().__init__()
        self.captured, self.recipe = captured, recipe
        self.cast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        for n in recipe.folded:  # copies, so that no later write reaches the compile
            self.register_buffer(captured.nodes[n].name, _copy(args[n]))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        captured, recipe = self.captured, self.recipe
        passed = recipe.passed(captured)
        values = dict(zip(passed, inputs, strict=False))
        values |= {n: getattr(self, captured.nodes[n].name) for n in recipe.folded}
        values |= {n: _Fixed(float(text)) for n, text in recipe.floats.items()}
        for span, flat in zip(recipe.spans, inputs[len(passed) :], strict=True):
            values |= {x.index: flat.as_strided(x.shape, x.strides, x.offset) for x in span.views}
        values |= {n: values[tensor].shape[axis] for n, (tensor, axis) in captured.sizes.items()}
        arguments = [values.get(n) for n in range(len(captured.nodes))]
        if self.cast:
            with torch.autocast("cpu", self.cast):
                results = _Replay(captured.module).run(*arguments)
        else:
            results = _Replay(captured.module).run(*arguments)
        return tuple(_as_tensor(results[n]) for n in recipe.computed)


def _copy(x: torch.Tensor) -> torch.Tensor:
    if x.is_contiguous():
        return x.detach().clone()
    flat = x.detach().as_strided((reach(x.shape, x.stride()),), (1,))
    return flat.clone().as_strided(x.shape, x.stride())


def _stand_in(x: Any) -> Any:
    """A tensor that shares no memory. Its strides decide which operators give views."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    if type(x) not in (torch.Tensor, torch.nn.Parameter):
        return x.detach()
    flat = x.new_empty(int(x.storage_offset()) + reach(x.shape, x.stride()))
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())


def _export(captured: Captured, recipe: Recipe, args: Sequence[Any]) -> Exported:
    passed = recipe.passed(captured)
    flats = [args[span.views[0].index].new_empty(span.length) for span in recipe.spans]
    inputs = (*(_stand_in(args[n]) for n in passed), *flats)
    dims: list[Any] = [None] * len(inputs)
    for position, n in enumerate(passed if recipe.is_dynamic else ()):
        axes = dict.fromkeys(captured.axes.get(n, ()), Dim.AUTO)
        dims[position] = Dim.AUTO if n in captured.integers else axes or None
    whole, shapes = _Whole(captured, recipe, args), (tuple(dims),) if any(dims) else None
    with (
        size_conditions.watching(),
        shape_rules.any_length(),
        fx_traceback.preserve_node_meta(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),  # Dynamo has run the same operators already
    ):
        program = torch.export.export(whole, inputs, dynamic_shapes=shapes, strict=False)
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            node.meta["nn_module_stack"] = {"module": (module_path(node), "")}
    return of_program(program, "graph", checks_layouts=False)  # Dynamo guards the strides


def trace(captured: Captured, recipe: Recipe, args: Sequence[Any]) -> Traced:
    for span in recipe.spans:
        if len({args[view.index].dtype for view in span.views}) > 1:
            names = " and ".join(captured.name(view.index) for view in span.views)
            raise ModelImportError(
                f"{names} are one memory as several dtypes, and the graph writes to it",
                code="E_UNSUPPORTED_OP",
                hints="clone one of them",
            )
    with torch.inference_mode(False), torch.no_grad():
        try:
            exported = _export(captured, recipe, args)
        except TesseraError:
            raise
        except Exception as error:
            raise failure("torch.export could not trace Dynamo's graph", error) from error
        imported = import_program(exported)
    signature = imported.signature
    slots = {slot for _, slot in signature.updates}
    kept = {signature.inputs[slot].name for slot, _ in signature.state}
    trees = zip(recipe.passed(captured), (x.tree for x in signature.parameters), strict=False)
    written = {n for n, tree in trees if tree.kind == "tensor" and tree.value in slots}
    written |= {n for n in recipe.folded if captured.nodes[n].name in kept}
    if kept - {_SEED, *(captured.nodes[n].name for n in recipe.folded)}:
        raise ModelImportError(
            "the graph writes to a tensor that is hidden from Dynamo",
            code="E_UNSUPPORTED_OP",
            hints="pass the tensor as an argument to the function that writes to it",
        )
    constants = [x for x in exported.program.constants.values() if isinstance(x, torch.Tensor)]
    return Traced(_with_seed(imported), written, constants)


def _with_seed(imported: ImportedModel) -> ImportedModel:
    """Make the random key an argument. As state, it would start the same in every graph."""
    signature = imported.signature
    slots = [n for n, _ in signature.state if signature.inputs[n].name == _SEED]
    signature = replace(
        signature,
        parameters=(*signature.parameters, *(Parameter("seed", Tree("tensor", n)) for n in slots)),
        state=tuple(pair for pair in signature.state if pair[0] not in slots),
        updates=tuple(pair for pair in signature.updates if pair[1] not in slots),
    )
    return replace(imported, signature=signature)
