"""Adds the inputs of a model's layers to its results, so that calibration can measure them.

Each such *probe* is a float32 matrix with a row for each time that the layer was applied. A branch
that is not taken gives its probes no rows. Layers in loops get no probes.
"""

from typing import NamedTuple

import numpy as np
from tvm import ir, relax, tirx

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import Builder, constant, emit, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value, numel, tensor_type
from tessera_tvm.passes.quantization.survey import reading, survey
from tessera_tvm.passes.rewrite import Rewriter, Rule, rewriter

_COND = "tessera.cond"


class _Probe(NamedTuple):
    function: str
    number: int  # among those of its function
    width: int


def with_probes(module: ir.IRModule, readers: list[list[int]]) -> ir.IRModule:
    """Appends to `readers`, for each new result, the numbers of the layers that read it."""
    probing = _Probing(module)
    probes = probing.find("main")
    readers += (probing.readers[probe] for probe in probes)
    probing.add_results("main", probes)
    return ir.IRModule(probing.functions)


class _Probing:
    def __init__(self, module: ir.IRModule) -> None:
        self._module, self.functions = module, dict(module.functions_items())
        self.readers: dict[_Probe, list[int]] = {}
        self._own: dict[str, dict[Value, _Probe]] = {}
        self._within: dict[str, list[_Probe]] = {}

    def find(self, name: str) -> list[_Probe]:
        """Returns the probes of a function and of the branches in it."""
        own, inner = self._own.setdefault(name, {}), list[_Probe]()
        with reading(self._module[name]) as graph:
            for call in graph.values.values():
                if op_name(call) == _COND:
                    inner += (x for side in call.args[:2] for x in self.find(side.name_hint))
                elif (matrix := survey().matrix_of(call)) and not matrix.is_exempt:
                    probe = _Probe(name, len(own), matrix.weight.shape[0])
                    layers = self.readers.setdefault(own.setdefault(call.args[0], probe), [])
                    layers.append(survey().layers.index(matrix))
        self._within[name] = [*own.values(), *inner]
        return self._within[name]

    def add_results(self, name: str, probes: list[_Probe]) -> None:
        """Makes a function return `probes` too, of which some may belong to the opposite branch."""
        found: dict[_Probe, Value] = {}

        def widen(call: ir.Call) -> Value | None:
            sides = [side.name_hint for side in call.args[:2]]
            if not (inner := [x for side in sides for x in self._within[side]]):
                return None
            for side in sides:
                self.add_results(side, inner)
            types = list(call.ty.fields)
            added = [tensor_type((tirx.Var("rows", "int64"), x.width), "float32") for x in inner]
            wider = ir.Call(call.op, call.args, call.attrs, [ir.TupleType([*types, *added])])
            results = Builder.bind(rewriter(), rewriter().typed(wider))
            for n, probe in enumerate(inner, len(types)):
                found[probe] = emit(ir.TupleGetItem(results, n))
            return results

        rules = [Rule("probe_branches", frozenset([_COND]), widen, required=True)]
        with Rewriter(relax.BlockBuilder(self._module), self._module[name], rules) as driver:
            results = driver.run()
            for value, probe in self._own[name].items():
                x = driver.mapped.get(value, value)
                found[probe] = shapes.reshape(
                    cast(x, "float32"), (numel(shape(x)[:-1]), probe.width)
                )
            results += (
                found[x] if x in found else constant(np.zeros((0, x.width), np.float32))
                for x in probes
            )
            self.functions[self._module.get_global_var(name)] = driver.rebuilt(results)
