"""A step of the pipeline, and how it becomes a TVM pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir.graph import Graph, graph_functions, op_name
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, Rule, rewrite

PREFIX = "tessera."


@dataclass(frozen=True)
class Step:
    """Either `rules` for the driver, or a `transform` of the whole module.

    It runs from `opt_level` up. A step of level 0 is required, and cannot be disabled. Its
    `choices` can be, like rules: they name what it asks `Context.allows` about.
    """

    name: str
    opt_level: int
    rules: Sequence[Rule] = ()
    transform: Callable[[Any], Any] | None = None
    choices: Sequence[str] = ()
    code: str = "E_GRAPH_INVALID"  # of an internal failure
    targets: tuple[type, ...] = (CpuTarget, GpuTarget)

    def as_pass(self) -> Any:
        def run(module: Any, _: Any) -> Any:
            try:
                return self.transform(module) if self.transform else self._rewrite(module)
            except BaseException as error:
                context().raised = error
                raise

        return tvm.transform.module_pass(run, opt_level=0, name=PREFIX + self.name)

    def _rewrite(self, module: Any) -> Any:
        rules = [rule for rule in self.rules if rule.name not in context().disabled]
        graphs = [Graph(function) for _, function in graph_functions(module)]
        present = {ANY, *(op_name(value) for graph in graphs for value in graph.values.values())}
        if not any(rule.operators & present for rule in rules):
            return module
        return rewrite(module, rules)
