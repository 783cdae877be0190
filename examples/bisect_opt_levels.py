"""Scan the opt levels of a failing model, find the pass behind the failure, and work around it.

python examples/bisect_opt_levels.py [MODEL.onnx | MODEL.pt2]

Without an argument it uses a small network, and a pass of its own that is too inexact for it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from tvm import relax

import tessera_tvm as tessera


@relax.expr_functor.mutator
class GeluAsSigmoid(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") != "relax.nn.gelu":
            return call
        return call.args[0] * relax.op.sigmoid(call.args[0] * relax.const(1.702))


@relax.transform.function_pass(opt_level=0, name="FastGelu")
def fast_gelu(function: Any, module: Any, _: Any) -> Any:
    return GeluAsSigmoid(module).visit_expr(function)


def main() -> int:
    source: Any = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU()).eval()
    inputs: Any = (torch.randn(4, 16),)
    options = {"extra_passes": [relax.transform.DeadCodeElimination(), fast_gelu]}
    if len(sys.argv) > 1:
        source, inputs, options = sys.argv[1], None, {}

    reports = tessera.scan_opt_levels(source, inputs, **options)
    for level, report in reports.items():
        print(f"opt level {level}: {'ok' if report.ok else f'{report.phase}, {report.category}'}")
    failing = [level for level, report in reports.items() if not report.ok]
    if not failing:
        return 0

    found = tessera.bisect(source, inputs, opt_level=failing[-1], **options)
    print(found)
    if found.workaround is None:
        return 1
    print("It works again:", tessera.compile(source, inputs, **options | found.workaround))
    return 0


if __name__ == "__main__":
    sys.exit(main())
