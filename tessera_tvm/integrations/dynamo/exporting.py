"""Exports Dynamo's graph for one call's arguments, and imports it to Relax."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node
from torch.fx import traceback as fx_traceback

from tessera_tvm.base.errors import ModelImportError, TesseraError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.export import of_program
from tessera_tvm.frontends.torch.exported_model import ExportedModel
from tessera_tvm.frontends.torch.fx.programs import all_nodes
from tessera_tvm.frontends.torch.importer.inputs_outputs import RANDOM_STATE
from tessera_tvm.frontends.torch.importer.program import import_program
from tessera_tvm.frontends.torch.tracing import shape_rules, size_conditions
from tessera_tvm.frontends.torch.tracing.errors import as_export_error, export_error
from tessera_tvm.integrations.dynamo.aliased_inputs import Span, storage_extent
from tessera_tvm.integrations.dynamo.captured_graph import (
    Args,
    CapturedGraph,
    location_of,
    module_path,
)
from tessera_tvm.integrations.dynamo.substitutes import SUBSTITUTES
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.runtime.signature import Parameter, Tree

_HIGHER_ORDER = torch.ops.higher_order
_FAILED = "torch.export could not trace Dynamo's graph"


@dataclass(frozen=True)
class Specialization:
    """Says which arguments are compiled in as constants, and which results are computed."""

    folded: Collection[int]
    floats: Mapping[int, str]  # the fixed floats, as text so that NaN and -0.0 compare correctly
    spans: tuple[Span, ...]
    is_dynamic: bool
    computed: Sequence[int]

    def passed(self, captured: CapturedGraph) -> list[int]:
        """Lists the arguments that compiled code takes. The spans follow them, then any seed."""
        spanned = (view.index for span in self.spans for view in span.views)
        everything = {*captured.tensors, *captured.floats, *captured.integers}
        return sorted(everything - {*self.folded, *self.floats, *spanned})


@dataclass(frozen=True)
class TracedGraph:
    imported: ImportedModel
    written: set[int]  # the arguments that the graph writes to, outside the spans
    constants: list[torch.Tensor]  # compiled in, such as those that an opaque function closes over


class _Replay(Interpreter):
    """Runs a graph's forward pass under export. What a node emits inherits its source line."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._casts: list[ExitStack] = []

    def run_node(self, node: Node) -> object:
        if node.target in (torch.Tensor.set_, "set_"):
            raise ModelImportError(
                "the graph replaces a tensor's memory, through `.data =` or `set_`",
                code="E_UNSUPPORTED_OP",
                where=location_of(node),
                hints="write to it with copy_, or do this outside the compiled code",
            )
        if node.op == "call_method" and node.target == "item":
            given = self.map_nodes_to_values(node.args[0], node)
            if isinstance(given, _FixedFloat):
                return given.value
        try:
            return super().run_node(node)
        except TesseraError:
            raise
        except Exception as error:
            refusal = export_error(_FAILED, error)
            refusal.location, refusal.where = location_of(node), str(location_of(node))
            raise refusal from error

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), _as_tensor)  # type: ignore[arg-type]
        if target is _HIGHER_ORDER.autograd_function_apply:
            return _Replay(args[0]).run(*args[2:])[0]
        if target is _HIGHER_ORDER.tag_activation_checkpoint:
            return _Replay(args[0]).run(*args[1:])
        if target is internals.enter_autocast:
            self._casts.append(ExitStack())
            return self._casts[-1].enter_context(torch.autocast(*args))
        if target is internals.exit_autocast:
            self._casts.pop().close()
            return None
        return SUBSTITUTES.get(target, target)(*args, **kwargs)

    def run(self, *args: object, **settings: Any) -> Any:
        try:
            return super().run(*args, **settings)
        finally:
            while self._casts:
                self._casts.pop().close()


@dataclass(frozen=True)
class _FixedFloat:
    """A float that Dynamo wrapped in a tensor, and that keeps its value."""

    value: float


def _as_tensor(value: object) -> object:
    if isinstance(value, _FixedFloat):
        return torch.tensor(value.value, dtype=torch.float64)
    return value


class _WithWeights(torch.nn.Module):
    """Wraps Dynamo's graph in a module that holds its folded weights."""

    def __init__(self, captured: CapturedGraph, spec: Specialization, args: Args) -> None:
        super().__init__()
        self.captured, self.spec = captured, spec
        self.cast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        for n in spec.folded:  # copied, so that a later write cannot change what is compiled
            self.register_buffer(captured.nodes[n].name, _copy(args[n]))

    def forward(self, *inputs: Any) -> tuple[object, ...]:
        captured, spec = self.captured, self.spec
        passed = spec.passed(captured)
        values = dict(zip(passed, inputs, strict=False))
        values |= {n: getattr(self, captured.nodes[n].name) for n in spec.folded}
        values |= {n: _FixedFloat(float(text)) for n, text in spec.floats.items()}
        for span, flat in zip(spec.spans, inputs[len(passed) :], strict=True):
            values |= {x.index: flat.as_strided(x.shape, x.strides, x.offset) for x in span.views}
        values |= {n: values[tensor].shape[axis] for n, (tensor, axis) in captured.sizes.items()}
        arguments = [values.get(n) for n in range(len(captured.nodes))]
        with torch.autocast("cpu", self.cast) if self.cast else nullcontext():
            results = _Replay(captured.module).run(*arguments)
        return tuple(_as_tensor(results[n]) for n in spec.computed)


def _copy(x: torch.Tensor) -> torch.Tensor:
    if x.is_contiguous():
        return x.detach().clone()
    flat = x.detach().as_strided((storage_extent(x.shape, x.stride()),), (1,))
    return flat.clone().as_strided(x.shape, x.stride())


def _empty_like_strided(x: object) -> object:
    """Makes an empty tensor with an argument's strides, which decide what operators give views."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    if type(x) not in (torch.Tensor, torch.nn.Parameter):
        return x.detach()
    flat = x.new_empty(int(x.storage_offset()) + storage_extent(x.shape, x.stride()))
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())


def _export(captured: CapturedGraph, spec: Specialization, args: Args) -> ExportedModel:
    passed = spec.passed(captured)
    flats = [args[span.views[0].index].new_empty(span.length) for span in spec.spans]
    inputs = (*(_empty_like_strided(args[n]) for n in passed), *flats)
    dims: list[object] = [None] * len(inputs)
    for position, n in enumerate(passed if spec.is_dynamic else ()):
        axes = dict.fromkeys(captured.axes.get(n, ()), Dim.AUTO)
        dims[position] = Dim.AUTO if n in captured.integers else axes or None
    module, shapes = _WithWeights(captured, spec, args), (tuple(dims),) if any(dims) else None
    with (
        size_conditions.watch_sizes(),
        shape_rules.symbolic_kernels(),
        fx_traceback.preserve_node_meta(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),  # Dynamo has run the same operators already
    ):
        program = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
    for node in all_nodes(program.graph_module):
        node.meta["nn_module_stack"] = {"module": (module_path(node), "")}
    return of_program(program, "graph", checks_layouts=False)  # Dynamo guards the strides


def trace(captured: CapturedGraph, spec: Specialization, args: Args) -> TracedGraph:
    for span in spec.spans:
        if len({args[view.index].dtype for view in span.views}) > 1:
            names = " and ".join(captured.name(view.index) for view in span.views)
            raise ModelImportError(
                f"{names} view one storage with different dtypes, and the graph writes to it",
                code="E_UNSUPPORTED_OP",
                hints="clone one of them",
            )
    with torch.inference_mode(False), torch.no_grad():
        with as_export_error(_FAILED):
            exported = _export(captured, spec, args)
        imported = import_program(exported)
    signature = imported.signature
    slots = {slot for _, slot in signature.updates}
    kept = {signature.inputs[slot].name for slot, _ in signature.state}
    trees = zip(spec.passed(captured), (x.tree for x in signature.parameters), strict=False)
    written = {n for n, tree in trees if tree.kind == "tensor" and tree.value in slots}
    written |= {n for n in spec.folded if captured.nodes[n].name in kept}
    if kept - {RANDOM_STATE, *(captured.nodes[n].name for n in spec.folded)}:
        raise ModelImportError(
            "the graph writes to a tensor that is hidden from Dynamo",
            code="E_UNSUPPORTED_OP",
            hints="pass the tensor as an argument to the function that writes to it",
        )
    constants = [x for x in exported.program.constants.values() if isinstance(x, torch.Tensor)]
    return TracedGraph(_with_seed(imported), written, constants)


def _with_seed(imported: ImportedModel) -> ImportedModel:
    """Makes the random key an argument. As state, it would start the same in every graph."""
    signature = imported.signature
    slots = [n for n, _ in signature.state if signature.inputs[n].name == RANDOM_STATE]
    signature = replace(
        signature,
        parameters=(*signature.parameters, *(Parameter("seed", Tree("tensor", n)) for n in slots)),
        state=tuple(pair for pair in signature.state if pair[0] not in slots),
        updates=tuple(pair for pair in signature.updates if pair[1] not in slots),
    )
    return replace(imported, signature=signature)
