"""Finds the line of the user's own code behind a graph node or an exception."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from traceback import FrameSummary, StackSummary, extract_tb, walk_tb

from torch.fx import Graph, Node
from torch.nn import Module

from tessera_tvm.base.errors import Location
from tessera_tvm.base.user_code import is_user_code, traced_frames
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import ShapeGuard
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK

INPUT_SIZES = Location(module="the inputs' sizes")  # for a size check that no line accounts for

_BARE_LAYER = re.compile(r"torch\.nn\.modules\.\w+\.(?!Module$)\w+")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def _innermost_user_frame() -> StackSummary:
    frames = ((x.f_code, x.f_lineno) for x in traced_frames(sys._getframe()))
    found = (x for x in frames if is_user_code(x[0].co_filename, x[1]))
    return StackSummary(FrameSummary(x.co_filename, n, x.co_name) for x, n in islice(found, 1))


@contextmanager
def record_user_lines() -> Iterator[None]:
    """Makes export record the user's innermost frame, not only those of methods named forward."""
    with TRACING_LOCK, internals.replace_stack_traces(_innermost_user_frame):
        yield


def name_root(graph: Graph, kind: type) -> None:
    """Records the class of a model that is one of PyTorch's layers, and so has no user's line."""
    if _BARE_LAYER.fullmatch(name := f"{kind.__module__}.{kind.__qualname__}"):
        for stack in (node.meta.get("nn_module_stack") or {} for node in graph.nodes):
            stack.update({key: ("", name) for key, (path, _) in stack.items() if not path})


def of_node(node: Node) -> Location:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = next((at for at in reversed(frames) if is_user_code(at[0], int(at[1]))), ("", 0))
    path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    if not file and not path and _BARE_LAYER.fullmatch(str(kind)):
        file = kind.rpartition(".")[2]
    return Location(file, int(line), path, node.name)


def of_guard(guard: ShapeGuard) -> Location:
    frame = guard.sloc.framework_loc
    if isinstance(frame, FrameSummary) and is_user_code(frame.filename):
        return Location(frame.filename, frame.lineno or 0)
    return INPUT_SIZES


def of_exception(error: BaseException, model: Module | None = None) -> Location:
    """Returns the user's innermost line, and the innermost running submodule of `model`."""
    frames = [x for x in extract_tb(error.__traceback__) if is_user_code(x.filename, x.lineno)]
    paths = (
        {id(module): path for path, module in model.named_modules()} if model is not None else {}
    )
    owners = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
    module = [None, *(x for x in owners if id(x) in paths)][-1]
    path = paths.get(id(module), "")
    if frames:
        return Location(frames[-1].filename, frames[-1].lineno or 0, path)
    if module is None:
        return Location()
    kind = type(module).__name__
    return Location(module=f"module {path} ({kind})" if path else kind)
