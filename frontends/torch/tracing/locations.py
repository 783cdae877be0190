"""Finds the line of the user's own code behind a graph node or an exception."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import StackSummary, extract_tb

from torch.fx import Node

from tessera_tvm.base.errors import Location
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK

INPUT_SIZES = Location(module="the inputs' sizes")  # for a size check that no line accounts for

_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def _innermost_user_frame(frames: StackSummary) -> StackSummary:
    return StackSummary.from_list([x for x in frames if is_user_code(x.filename, x.lineno)][-1:])


@contextmanager
def record_user_lines() -> Iterator[None]:
    """Makes export record the user's innermost frame, not only those of methods named forward."""
    with TRACING_LOCK, internals.filter_stack_traces(_innermost_user_frame):
        yield


def of_node(node: Node) -> Location:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = next((at for at in reversed(frames) if is_user_code(at[0], int(at[1]))), ("", 0))
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Location(file, int(line), modules[-1] if modules else "", node.name)


def of_exception(error: BaseException) -> Location:
    frames = _innermost_user_frame(extract_tb(error.__traceback__))
    return Location(frames[0].filename, frames[0].lineno or 0) if frames else Location()
