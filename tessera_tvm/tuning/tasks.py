"""Turns a model's kernels into tuning tasks, each of which can be built alone with any plan."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base import tuning_records
from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult, TuningRecord, at_sizes
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.graph import (
    Graph,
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
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.dispatch import subject_of
from tessera_tvm.schedules.family import Family, Implementation, PackedOperand, Subject
from tessera_tvm.schedules.plan import Plan, Space, fields_of, with_plan
from tessera_tvm.tuning.measurement.measure import Calls, InputSpec
from tessera_tvm.tuning.operands import Range, integer_ranges

Sizes = dict[str, int]

_COLD_BYTES = 48 << 20  # weights this large do not fit in the caches of a few cores
_MOST_COPIES = 256


@dataclass(eq=False)
class Task:
    """All the kernels of a model that share one key, and so one tuned plan."""

    key: Key
    family: Family
    space: Space[Plan]
    function: ir.BaseFunc  # one of the kernels, in Schedule IR and with the default plan
    call: ir.Call  # one call of that kernel
    weights: set[ir.Var]  # the calling function's weights
    options: Options
    sizes: list[Sizes]  # the sets of symbolic sizes to tune at
    kernels: list[str] = field(default_factory=list)  # the kernel's name at each call site
    seconds: float = 0.0  # the time that one call of the model spends in these kernels

    @property
    def where(self) -> str:
        return str(location(self.call.span))

    @property
    def anchor(self) -> Subject:
        return subject_of(self.function, self.options.target)[1]

    @property
    def is_pointwise(self) -> bool:
        return isinstance(self.anchor, ir.Call) and is_pointwise(self.anchor)

    @property
    def tensors(self) -> list[ir.Var]:
        return list(dict.fromkeys(operands(self.call)))

    @property
    def symbols(self) -> list[ir.Var]:
        given = self.call.args[1].fields if op_name(self.call) == "call_tir" else self.call.args
        sizes = [x for x in given if isinstance(x.ty, ir.PrimType)]
        return symbols_in([self.call.ty, *sizes, *(x.ty for x in self.tensors)])

    @property
    def sizes_text(self) -> str:
        """The values of the kernel's symbols, as a trial's `sizes` stores them."""
        values = (",".join(str(sizes[x.name]) for x in self.symbols) for sizes in self.sizes)
        return " ".join(dict.fromkeys(values))

    @property
    def default(self) -> Fields:
        return fields_of(self.space.default)

    @property
    def implementation(self) -> Implementation[Plan, Any]:
        return self.family.on(self.options.target)

    @property
    def _packed(self) -> PackedOperand | None:
        return self.implementation.packed_operand(self.anchor, self.options.target)

    def save(self, trials: Iterable[TrialResult], kept: TrialResult | None = None) -> None:
        """Adds trials to the task's tuning record, and maybe a plan for compiles to use."""
        tuning_records.save([TuningRecord(self.key, kept, at_sizes(self.sizes_text, trials))])

    def repacked(self, vectors: int | None) -> Task:
        """Returns the task with its packed operand, if any, in panels of so many vectors."""
        if (packed := self._packed) is None or vectors == self.default["vectors"]:
            return self
        old, width = packed.panels, (vectors or 1) * packed.vector_width
        *batch, k, n = packed.matrix
        shape = (*batch, simplify((n + width - 1) // width), k, width)
        new, given = (relax.Var("panels", tensor_type(shape, str(old.ty.dtype))) for _ in range(2))
        graph, parameters = Graph(self.function), list(self.function.params)
        parameters[position := parameters.index(old)] = new
        bindings = [relax.VarBinding(x.var, _typed(x.value, {old: new})) for x in graph.bindings]
        attributes = self.function.attrs.items()
        function = make_function(parameters, bindings, graph.outputs[0], attributes)
        call = _typed(self.call, {self.call.args[position]: given})
        return dataclasses.replace(self, function=function, call=call)

    def _integer_ranges(self) -> dict[ir.Var, Range]:
        """Returns the integers that are safe in each operand of plain loops."""
        ranges: dict[ir.Var, Range] = {}
        if isinstance(self.function, tirx.PrimFunc) and not self.family.meanings:
            given = (x for x in self.call.args[1].fields if isinstance(x.ty, relax.TensorType))
            for tensor, (low, limit) in zip(given, integer_ranges(self.function), strict=False):
                other = ranges.get(tensor, (low, limit))  # it may be given twice
                ranges[tensor] = (low := max(low, other[0])), max(min(limit, other[1]), low + 1)
        return ranges

    def inputs(self, plan: Fields, model_bytes: int) -> Calls:
        """Returns the `calls` of a job that compares `plan` with the default.

        On a CPU, weights have enough copies to be as cold as in a model of `model_bytes`.
        """
        weights = self.weights if isinstance(self.options.target, CpuTarget) else set()
        calls, ranges = [], self._integer_ranges()
        for sizes in self.sizes:
            given = [(x in weights, shape_at(x.ty, sizes), str(x.ty.dtype)) for x in self.tensors]
            own = sum(nbytes(shape, dtype) for is_weight, shape, dtype in given if is_weight)
            copies = min(math.ceil(min(model_bytes, _COLD_BYTES) / max(own, 1)), _MOST_COPIES) or 1
            specs = [
                InputSpec(shape=shape, dtype=dtype, copies=copies if is_weight else 1, limit=100)
                for is_weight, shape, dtype in given
            ]
            for spec, tensor in zip(specs, self.tensors, strict=True):
                if tensor in ranges:
                    spec["low"], spec["limit"] = ranges[tensor]
            if packed := self._packed:
                spec = specs[list(self.function.params).index(packed.panels)]
                spec["shape"] = [size_at(n, sizes) for n in packed.matrix]
                spec["widths"] = [x["vectors"] * packed.vector_width for x in (self.default, plan)]
            specs += (InputSpec(shape=[0, sizes[x.name]], dtype="float32") for x in self.symbols)
            calls.append(specs)
        return calls

    def build(self, plan: Fields) -> Artifact:
        """Compiles a model of this kernel alone. The shapes of empty inputs bind its symbols."""
        task, chosen = self.repacked(plan.get("vectors")), self.implementation.plan("", **plan)
        kernel, name = with_plan(task.function, self.family.name, chosen), ir.GlobalVar("candidate")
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
        model = ImportedModel(module, Weights(), signature, "candidate")
        lowering = Lowering(model, dataclasses.replace(self.options, cached=False))
        lowering.modules |= {"graph": module, "schedule": module}
        return assemble(lowering)


def _typed(call: ir.Call, mapping: dict[ir.Var, ir.Var]) -> ir.Call:
    """Replaces some of a call's operands, and keeps its type."""
    new = substitute(call, mapping)
    return ir.Call(new.op, new.args, new.attrs, new.ty_args, new.span, call.ty)


def _bound(value: ir.Expr, ty: ir.Type) -> relax.VarBinding:
    if value.ty.is_missing():
        relax.expr._update_type(value, ty)
    return relax.VarBinding(relax.Var("result", ty), value)


def _spec(var: ir.Var) -> TensorSpec:
    return TensorSpec(var.name, str(var.ty.dtype), (None,) * var.ty.ndim)


def size_at(size: Dim, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return int(simplify(tvm_ffi.structural_map(size, (ir.Var, lambda x: as_expr(sizes[x.name])))))


def shape_at(ty: relax.TensorType, sizes: Sizes) -> list[int]:
    return [size_at(size, sizes) for size in type_shape(ty)]
