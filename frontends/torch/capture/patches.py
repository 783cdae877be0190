"""The changes that `torch.export` needs while it traces a model for us."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._export import non_strict_utils
from torch._export.passes import lift_constants_pass
from torch._subclasses import fake_tensor
from torch.export import _trace
from torch.fx import Node

from tessera_tvm.frontends.torch.capture import global_state
from tessera_tvm.frontends.torch.fx import dtensors
from tessera_tvm.frontends.torch.tracing import locations, shape_rules, size_conditions


def _unused_constant(
    node: Node, original: Any = lift_constants_pass._unused_constant
) -> list[Node] | None:
    """Export's own fails on a constant whose only use was a `detach` that it has removed."""
    return original(node) if node.users else [node]


def _ignore(*_: object, **__: object) -> None:
    pass


@contextmanager
def exporting(module: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for context in (
            locations.record_user_lines(),
            global_state.keeping_settings(),
            global_state.sparing_real_tensors(),
            size_conditions.watching(),
            shape_rules.any_length(),
            dtensors.exportable(module),
            # Export's own handling of assignments would undo or repeat ours.
            patch.object(_trace, "_detect_attribute_assignment", nullcontext),
            patch.object(_trace, "register_buffer_assignment_hook", _ignore),
            # The regions say for which sizes the graph holds, so export need not solve for that.
            patch.object(_trace, "produce_guards_and_solve_constraints", _ignore),
            patch.object(non_strict_utils, "_constrain_user_specified_dimhint_range", _ignore),
            patch.object(fake_tensor.log, "disabled", True),  # it prints each exception
            patch.object(_trace, "print", _ignore, create=True),  # and this the graph so far
            patch.object(lift_constants_pass, "_unused_constant", _unused_constant),
            shape_rules.deciding_flags(),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)
        yield
