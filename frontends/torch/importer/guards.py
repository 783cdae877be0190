"""The conditions on input sizes that tracing relied on without writing them into the graph."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from tessera_tvm.base.errors import Location
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span


def restore(program: Any) -> None:
    """Put a loaded program's guards, which a file holds as Python text, back in its environment.

    This trusts the file no further than loading did: PyTorch evaluates its sizes too.
    """
    if not program._guards_code:
        return
    specs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    flat = [node.meta["val"] for spec, node in specs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = program.call_spec.in_spec.unflatten(flat)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    inputs = dict(zip(names, args, strict=False)) | kwargs
    # A variadic parameter's elements are saved as name_0, name_1 and so on.
    for stem in {name.removesuffix("_0") for name in names} - set(inputs):
        inputs[stem] = [x for name, x in inputs.items() if name.rpartition("_")[0] == stem]
    scope = {"L": inputs, "math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    for text in program._guards_code:
        bool(eval(text, scope))  # asking for a symbolic condition's truth records it


def _origin(guard: Any) -> Location:
    frame = guard.sloc.framework_loc
    known = isinstance(frame, traceback.FrameSummary) and is_user_code(frame.filename)
    return Location(frame.filename, frame.lineno) if known else Location(module="the inputs' sizes")


class Guards:
    """Checks a shape environment's guards, which decompositions can add to."""

    def __init__(self, environment: Any, sizes: Sizes, seen: int = 0) -> None:
        self._environment, self._sizes, self._seen = environment, sizes, seen

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A guard that is checked inside a branch must be checked again after it."""
        seen = self._seen
        try:
            yield
        finally:
            self._seen = seen

    def check_new(self) -> None:
        guards = self._environment.guards if self._environment else []
        for guard in guards[self._seen :]:
            merged = {s: self._environment.replace(s) for s in self._sizes.unknown(guard.expr)}
            expr = guard.expr.xreplace(merged)
            if not self._sizes.unknown(expr):
                with builder.current().at(builder.current().span or to_span(_origin(guard))):
                    self._sizes.assume(expr)
        self._seen = len(guards)
