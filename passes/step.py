"""Describes one step of the pipeline, and wraps it as a TVM pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir

from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir.graph import all_values, op_name
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, Rule, rewrite

PREFIX = "tessera."


@dataclass(frozen=True)
class Step:
    """A pass, given either as `rules` for the rewrite driver or as a `transform` of the module.

    It runs at `opt_level` and above. A step of level 0 is required, and cannot be disabled.
    `choices` are the names that it passes to `Context.allows`, which can be disabled like rules.
    """

    name: str
    opt_level: int
    rules: Sequence[Rule] = ()
    transform: Callable[[ir.IRModule], ir.IRModule] | None = None
    choices: Sequence[str] = ()
    code: str = "E_GRAPH_INVALID"  # the error code if the pass itself fails
    targets: tuple[type, ...] = (CpuTarget, GpuTarget)

    def as_pass(self) -> ir.transform.Pass:
        def run(module: ir.IRModule, _: ir.transform.PassContext) -> ir.IRModule:
            try:
                with ir.transform.PassContext():  # the user's must not change what TVM does for us
                    return self.transform(module) if self.transform else self._rewrite(module)
            except BaseException as error:
                context().raised = error
                raise

        return ir.transform.module_pass(run, opt_level=0, name=PREFIX + self.name)

    def _rewrite(self, module: ir.IRModule) -> ir.IRModule:
        rules = [rule for rule in self.rules if rule.name not in context().disabled]
        present = {ANY, *map(op_name, all_values(module))}
        return rewrite(module, rules) if any(rule.operators & present for rule in rules) else module
