"""Names a traced model by all that the import phase reads, so that a cache can skip that phase.

A stale hit would be a wrong answer. So each kind of value has its own rule here, and a model that
holds any other kind has no key. Equal models get equal keys in any process.
"""

import dataclasses
import enum
import struct
from collections.abc import Hashable, Mapping

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from tessera_tvm.base.errors import Location
from tessera_tvm.base.hashing import array_digest, digest
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.frontends.torch import internals, settings
from tessera_tvm.frontends.torch.exported_model import SYMBOLIC, Case, ExportedModel, Slot, Variable
from tessera_tvm.frontends.torch.fx.programs import all_nodes, attribute_of, example_of, weights_of
from tessera_tvm.frontends.torch.fx.training_mode import training_effect
from tessera_tvm.frontends.torch.internals import FakeTensor, OpOverload, ShapeEnv, sympy_expr
from tessera_tvm.frontends.torch.tensors import has_array, memory_key, to_numpy
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition
from tessera_tvm.runtime.signature import STORED_CLASSES, Signature, Tree
from tessera_tvm.runtime.structure import ClassName

# The `repr` of these says everything about them.
_LITERALS = frozenset(
    {type(None), type(...), bool, int, str, ClassName}
    | {torch.device, torch.dtype, torch.layout, torch.memory_format}
)
_RECORDS = frozenset({Case, Condition, Location, Variable, *STORED_CLASSES})
_BODY_OPERATORS = "cond map_impl scan while_loop wrap_with_autocast wrap_with_set_grad_enabled"
_HIGHER_ORDER = {getattr(torch.ops.higher_order, name) for name in _BODY_OPERATORS.split()}
# These have built-in converters.
_LIBRARY_OPERATORS = {"tessera.paged_attention.default", "transformers.grouped_mm_fallback.default"}
_NUMBER_MODULES = ("_operator", "builtins", "math", "torch")  # of functions on symbolic numbers


class _NoKey(Exception):
    """Raised for something whose effect on the import a key cannot hold."""


def trace_key(exported: ExportedModel) -> dict[str, str] | None:
    """Returns the named parts of a model's key, or None if the model must be imported each time.

    Call it before the import, which adds to the model's guards. The key leaves out registered
    converters, and the seed that the import gives to a model which draws random numbers.
    """
    describer, fields = _Describer(), dict(vars(exported))
    del fields["program"]  # only debugging reads it
    try:
        if settings.has_user_decompositions():
            raise _NoKey("a decomposition that is not PyTorch's")
        cases = describer.describe(fields.pop("cases"))
        parts = {
            "inputs": [
                [describer.describe(example_of(x)) for x in y.inputs] for y in exported.cases
            ],
            "graph": (cases, describer.describe(fields), describer.size_facts()),
            "source lines": describer.locations,
            "weights": parallel_map(
                lambda x: array_digest(to_numpy(x)), describer.tensors.values()
            ),
            "PyTorch": (torch.__version__, torch.version.git_version, settings.changed_settings()),
        }
    except _NoKey as reason:
        LOG.info("the model's trace cannot be a cache key, since it has %s", reason)
        return None
    return {name: digest(ascii(part).encode()) for name, part in parts.items()}


def is_self_contained(exported: ExportedModel) -> bool:
    """Whether a loaded file and `changed_settings` decide all that compiling the file does.

    They do not if it names an operator or a class that other code defines, or causes a warning.
    """
    case = exported.cases[0]
    trees = (case.result, *(parameter.tree for parameter in case.parameters))
    modules = (exported.program.graph_module, case.program.graph_module)
    calls = (node for x in modules for node in all_nodes(x) if node.op == "call_function")
    return (
        all(_target_name(node.target) for node in calls)
        and all(map(has_array, weights_of(case.program).values()))
        and not any(map(_has_foreign_class, trees))
        and not settings.has_user_decompositions()
        and training_effect(exported.program) is None
    )


def with_live_classes(stored: Signature, exported: ExportedModel) -> Signature:
    """Gives a cached signature the model's own classes, of which it holds only the names."""
    case = exported.cases[0]
    parameters = zip(stored.parameters, case.parameters, strict=True)
    assignments = zip(stored.assignments, case.assignments, strict=True)
    return dataclasses.replace(
        stored,
        result=_with_classes(stored.result, case.result),
        parameters=tuple(
            dataclasses.replace(x, tree=_with_classes(x.tree, live.tree)) for x, live in parameters
        ),
        assignments=tuple(
            dataclasses.replace(x, contents=_with_classes(x.contents, live.contents))
            for x, live in assignments
        ),
    )


def _with_classes(stored: Tree, live: Tree) -> Tree:
    value = live.value if live.kind == "object" else stored.value
    children = tuple(map(_with_classes, stored.children, live.children))
    return dataclasses.replace(stored, value=value, children=children)


def _has_foreign_class(tree: Tree) -> bool:
    is_foreign = tree.kind == "object" and not tree.value.startswith("torch.return_types:")
    return is_foreign or any(map(_has_foreign_class, tree.children))


def _target_name(target: object) -> str | None:
    """Names what a node calls, or returns None unless Python or PyTorch alone defines it."""
    if isinstance(target, OpOverload):
        is_own = target.namespace in ("aten", "prims")
        is_own = is_own and all(map(settings.is_pytorchs, internals.python_kernels(target)))
        return str(target) if is_own else None
    module, name = (getattr(target, x, None) for x in ("__module__", "__name__"))
    return f"{module}.{name}" if target in _HIGHER_ORDER or module in _NUMBER_MODULES else None


def _is_decomposable(op: object) -> bool:
    is_composite = not isinstance(op, OpOverload) or internals.is_composite(op)
    return is_composite or op in internals.decomposition_table


class _Describer:
    """Turns a model's parts into nested tuples of literals, and collects what those refer to."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, torch.Tensor] = {}  # the real ones, by their `memory_key`
        self.locations: list[Location] = []
        self._numbers: dict[Hashable, int] = {}
        self._formulas: dict[tuple[type, sympy.Basic], int] = {}
        self._definitions: list[object] = []  # of the formulas, in the order of their numbers
        self._environments: dict[int, ShapeEnv] = {}

    def describe(self, value: object) -> object:
        if (kind := type(value)) in _LITERALS:
            return value
        if isinstance(value, Node):
            return "node", value.name
        if isinstance(value, tuple | list):
            return kind.__name__, *map(self.describe, value)
        if isinstance(value, torch.Tensor):
            return self._layout(value) if kind is FakeTensor else self._weight(value)
        if isinstance(value, float | complex):  # as bytes, for the sign and the payload of a NaN
            return kind.__name__, struct.pack("dd", value.real, value.imag)
        if isinstance(value, SYMBOLIC):
            environment = internals.shape_env_of(value)  # type: ignore[arg-type]
            self._environments[id(environment)] = environment
            return kind.__name__, self._number(id(environment)), self._formula(sympy_expr(value))
        if isinstance(value, sympy.Basic):
            return "formula", self._formula(value)
        if isinstance(value, Mapping):
            return "dict", *map(self.describe, value.items())
        return self._object(value)

    def size_facts(self) -> object:
        """Describes what tracing knows of the symbolic sizes seen so far, and each formula."""
        facts = []
        for environment in list(self._environments.values()):
            self.locations += map(locations.of_guard, environment.guards)
            known = self.describe(internals.size_facts(environment))
            facts.append((known, [self._formula(guard.expr) for guard in environment.guards]))
        return facts, self._definitions

    def _object(self, value: object) -> object:
        if type(value) in _RECORDS:
            fields = (getattr(value, x.name) for x in dataclasses.fields(value))  # type: ignore[arg-type]
            return type(value).__name__, *map(self.describe, fields)
        if isinstance(value, Slot):  # its path, which may hold any key, only tells it from others
            sizes = self.describe((value.shape, value.symbol))
            return self._number(value), value.name, value.kind.__name__, value.dtype, sizes
        if isinstance(value, ExportedProgram):
            return self._program(value)
        if isinstance(value, GraphModule):
            return tuple(self._node(node, value) for node in value.graph.nodes)
        if isinstance(value, slice):
            return "slice", self.describe((value.start, value.stop, value.step))
        if isinstance(value, enum.Enum) and type(value).__module__.startswith("tessera_tvm."):
            return "enum", str(value)
        raise _NoKey(f"a {type(value).__name__}")

    def _number(self, identity: Hashable) -> int:
        """Numbers things in the order in which they appear, which is the same in each process."""
        return self._numbers.setdefault(identity, len(self._numbers))

    def _program(self, program: ExportedProgram) -> object:
        signature = program.graph_signature
        specs = (*signature.input_specs, *signature.output_specs)
        written = {spec.target for spec in signature.output_specs}
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        weights = weights_of(program).items()
        return (
            [(spec.kind.name, spec.arg.name, spec.target) for spec in specs],
            self.describe(program.graph_module),
            [self._weight(x) for node, x in weights if node.users or targets[node.name] in written],
        )

    def _node(self, node: Node, module: GraphModule) -> object:
        target: object = None
        if node.op == "get_attr":
            target = self.describe(attribute_of(module, node))
        elif str(node.target) in _LIBRARY_OPERATORS and not _is_decomposable(node.target):
            target = str(internals.schema_of(node.target))  # type: ignore[arg-type]
        elif node.op not in ("placeholder", "output") and not (target := _target_name(node.target)):
            raise _NoKey(f"the operator {node.target}")
        self.locations.append(locations.of_node(node))
        return node.op, node.name, target, self.describe((node.args, node.kwargs, example_of(node)))

    def _layout(self, x: torch.Tensor) -> object:
        if x.layout != torch.strided or x.is_nested:
            raise _NoKey("a tensor that is not dense")
        sizes = self.describe((*x.shape, *x.stride(), x.storage_offset()))
        return "tensor", x.dtype, x.device, sizes, x.is_conj(), x.is_neg(), x.requires_grad

    def _weight(self, x: object) -> object:
        """Describes a real tensor, and which others it shares memory with."""
        if not has_array(x):
            raise _NoKey("a weight that is not a plain tensor")
        self.tensors.setdefault(memory := memory_key(x), x)
        storage = self._number(("storage", x.untyped_storage().data_ptr()))
        return self._layout(x), self._number(memory), storage, x.is_inference()

    def _formula(self, expr: sympy.Basic) -> int:
        """Returns the number of a formula. Two dummy symbols differ, even if their names do not."""
        key = type(expr), expr
        if key not in self._formulas:
            if isinstance(expr, sympy.Symbol):
                parts: object = expr.name, sorted(expr.assumptions0.items())
            else:
                parts = [self._formula(x) for x in expr.args] if expr.args else sympy.srepr(expr)
            self._formulas[key] = len(self._definitions)
            self._definitions.append((type(expr).__name__, parts))
        return self._formulas[key]
