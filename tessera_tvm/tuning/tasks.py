"""A model's kernels as tuning tasks, each of which can be built by itself with any plan."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult, TuningRecord, at_sizes
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.graph import (
    Graph,
    callee,
    graph_functions,
    make_function,
    op_name,
    operands,
    substitute,
)
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import Dim, as_expr, nbytes, simplify, symbols_in, tensor_type, type_shape
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule.memory import plan_memory
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.signature import Signature, Symbol, SymbolicDim, TensorSpec, Tree
from tessera_tvm.schedules.dispatch import subject_of
from tessera_tvm.schedules.family import Family, Implementation, PackedOperand
from tessera_tvm.schedules.keys import key_of
from tessera_tvm.schedules.plan import Plan, Space, with_plan

Sizes = dict[str, int]

_COLD_BYTES = 48 << 20  # of weights, which no cache of a few cores holds
_MOST_COPIES = 256


@dataclass(eq=False)
class Task:
    key: Key
    family: Family
    space: Space[Plan]
    function: Any  # a kernel of Schedule IR, with the default plan
    call: Any  # one call of it
    weights: set[Any]  # the operands that are weights
    options: Options
    sizes: list[Sizes]
    kernels: list[str] = field(default_factory=list)  # what each site with this key runs
    seconds: float = 0.0  # that a call of the model spends in them

    @property
    def where(self) -> str:
        return str(location(self.call.span))

    @property
    def anchor(self) -> Any:
        return subject_of(self.function, self.options.target)[1]

    @property
    def tensors(self) -> list[Any]:
        return list(dict.fromkeys(operands(self.call)))

    @property
    def symbols(self) -> list[Any]:
        given = self.call.args[1].fields if op_name(self.call) == "call_tir" else self.call.args
        sizes = [x for x in given if isinstance(x.ty, ir.PrimType)]
        return symbols_in([self.call.ty, *sizes, *(x.ty for x in self.tensors)])

    @property
    def sizes_text(self) -> str:
        values = (",".join(str(sizes[x.name]) for x in self.symbols) for sizes in self.sizes)
        return " ".join(dict.fromkeys(values))

    def record(
        self, trials: Iterable[TrialResult], kept: TrialResult | None = None
    ) -> TuningRecord:
        return TuningRecord(self.key, kept, at_sizes(self.sizes_text, trials))

    def shapes(self) -> list[list[list[int]]]:
        """Of the operands, at each of the sizes."""
        return [[shape_at(x.ty, sizes) for x in self.tensors] for sizes in self.sizes]

    @property
    def implementation(self) -> Implementation[Any, Any]:
        return self.family.on(self.options.target)

    @property
    def _packed(self) -> PackedOperand | None:
        return self.implementation.packed_operand(self.anchor, self.options.target)

    def for_width(self, vectors: int | None) -> Task:
        """The same task, with its panels packed for a plan of so many vectors."""
        packed, default = self._packed, self.space.default
        if packed is None or vectors == vars(default)["vectors"]:
            return self
        old, width = packed.panels, (vectors or 1) * packed.vector_width
        position = list(self.function.params).index(old)
        *batch, depth, columns = packed.matrix
        sizes = (*batch, simplify((columns + width - 1) // width), depth, width)
        new, given = (relax.Var("panels", tensor_type(sizes, str(old.ty.dtype))) for _ in range(2))
        graph = Graph(self.function)
        bindings = [relax.VarBinding(x.var, _typed(x.value, {old: new})) for x in graph.bindings]
        parameters = [new if x.same_as(old) else x for x in self.function.params]
        function = make_function(
            parameters, bindings, graph.outputs[0], self.function.attrs.items()
        )
        call = _typed(self.call, {self.call.args[position]: given})
        return dataclasses.replace(self, function=function, call=call)

    def inputs(self, plan: Fields, model_bytes: int) -> list[list[dict[str, Any]]]:
        """The `calls` of a job that compares `plan` with the default."""
        calls, default = [], vars(self.space.default)
        for sizes, shapes in zip(self.sizes, self.shapes(), strict=True):
            pairs = list(zip(self.tensors, shapes, strict=True))
            own = sum(nbytes(shape, str(x.ty.dtype)) for x, shape in pairs if x in self.weights)
            copies = min(math.ceil(min(model_bytes, _COLD_BYTES) / max(own, 1)), _MOST_COPIES)
            specs: list[dict[str, Any]] = []
            for x, shape in pairs:
                is_cold = x in self.weights and isinstance(self.options.target, CpuTarget)
                specs.append({"shape": shape, "dtype": str(x.ty.dtype)})
                specs[-1]["copies"] = max(copies, 1) if is_cold else 1
                specs[-1]["limit"] = 2 if self.family.name == "fallback" else 100  # may be indices
            if packed := self._packed:
                position = list(self.function.params).index(packed.panels)
                specs[position]["shape"] = [size_at(n, sizes) for n in packed.matrix]
                specs[position]["widths"] = [
                    x["vectors"] * packed.vector_width for x in (default, plan)
                ]
            markers = ({"shape": [0, sizes[x.name]], "dtype": "float32"} for x in self.symbols)
            calls.append([*specs, *markers])
        return calls

    def build(self, plan: Fields) -> Artifact:
        """A model of this one kernel. Each symbol has an empty input that gives its value."""
        task = self.for_width(plan.get("vectors"))
        kernel = with_plan(
            task.function, self.family.name, self.implementation.plan(reason="", **plan)
        )
        name = ir.GlobalVar("candidate")
        relax.expr._update_type(name, kernel.ty)
        mapped = {x: relax.Var(f"x{n}", x.ty) for n, x in enumerate(task.tensors)}
        markers = [
            relax.Var(f"{x.name}_size", tensor_type((0, x), "float32")) for x in self.symbols
        ]
        call, is_tir = _typed(task.call, mapped), isinstance(kernel, tirx.PrimFunc)
        head = (call.op, [name, *call.args[1:]]) if is_tir else (name, call.args)
        bindings = [_bound(ir.Call(*head, None, call.ty_args, call.span, call.ty), call.ty)]
        if isinstance(call.ty, ir.TupleType):
            whole, types = bindings[0].var, call.ty.fields
            bindings += [_bound(ir.TupleGetItem(whole, n), ty) for n, ty in enumerate(types)]
        results = [x.var for x in bindings if isinstance(x.var.ty, relax.TensorType)]
        bindings.append(_bound(ir.Tuple(results), ir.TupleType([x.ty for x in results])))
        inputs = [*mapped.values(), *markers]
        main = make_function(inputs, bindings, bindings[-1].var, {"num_input": len(inputs)})
        module = plan_memory(tvm.IRModule({ir.GlobalVar("main"): main, name: kernel}))

        specs = [*map(_spec, mapped.values())]
        specs += [TensorSpec(x.name, "float32", (0, SymbolicDim(x.name))) for x in self.symbols]
        compared = range(len(results) - self.family.scratch_results)
        tree = Tree("tuple", children=tuple(Tree("tensor", n) for n in compared))
        symbols = tuple(Symbol(x.name) for x in self.symbols)
        signature = Signature(tuple(specs), tuple(map(_spec, results)), (), tree, symbols)
        lowering = Lowering(
            ImportedModel(module, Weights(), signature, "candidate"),
            dataclasses.replace(self.options, cached=False),
        )
        lowering.modules |= {"graph": module, "schedule": module}
        return assemble(lowering)


def _typed(call: Any, mapping: dict[Any, Any]) -> Any:
    new = substitute(call, mapping)
    return ir.Call(new.op, new.args, new.attrs, new.ty_args, new.span, call.ty)


def _bound(value: Any, ty: Any) -> Any:
    if value.ty.is_missing():
        relax.expr._update_type(value, ty)
    return relax.VarBinding(relax.Var("result", ty), value)


def _spec(var: Any) -> TensorSpec:
    return TensorSpec(var.name, str(var.ty.dtype), (None,) * var.ty.ndim)


def size_at(size: Dim, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return int(simplify(tvm_ffi.structural_map(size, (ir.Var, lambda x: as_expr(sizes[x.name])))))


def shape_at(ty: Any, sizes: Sizes) -> list[int]:
    return [size_at(size, sizes) for size in type_shape(ty)]


def find_tasks(lowering: Lowering, sizes: list[Sizes], policy: str) -> list[Task]:
    """One for each key. Kernels with no choice, or whose sizes depend on data, are left out."""
    module, target = lowering.module("schedule"), lowering.options.target
    named = set(symbols_in([x.ty for x in Graph(module["main"]).inputs]))
    tasks: dict[Key, Task] = {}
    known: dict[Any, Task] = {}
    for _, function in graph_functions(module):
        graph = Graph(function)
        for call in (value for value in graph.values.values() if callee(value) is not None):
            name = callee(call)
            if name not in known:
                family, subject = subject_of(module[name], target)
                key = dataclasses.replace(
                    key_of(module[name], family, subject, target), policy=policy
                )
                space, weights = family.space(subject, target, policy), set(graph.weights)
                task = Task(
                    key, family, space, module[name], call, weights, lowering.options, sizes
                )
                known[name] = tasks.setdefault(key, task)
            known[name].kernels.append(name.name_hint)
    return [
        task
        for task in tasks.values()
        if named.issuperset(task.symbols)
        and (task.space.size > 1 or task.space.takes_traces)
        and f"plan_{task.family.name}" not in lowering.options.disabled
    ]
