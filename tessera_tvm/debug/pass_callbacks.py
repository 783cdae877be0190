"""Recovers the Python function behind a TVM pass, which TVM keeps in C++ and never gives back.

The pass is started on a tiny module, and stopped as its function is entered, before any of the
user's code runs.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType

from tvm import ir, relax, tirx
from tvm.ir.transform import ModulePass, Pass, PassContext

# For each kind of pass, its decorator and how many arguments TVM gives its function.
KINDS: dict[type, tuple[Callable[..., Pass], int]] = {
    ModulePass: (ir.transform.module_pass, 2),
    relax.transform.FunctionPass: (relax.transform.function_pass, 3),
    relax.transform.DataflowBlockPass: (relax.transform.dataflowblock_pass, 3),
    tirx.transform.PrimFuncPass: (tirx.transform.prim_func_pass, 3),
}


class _Entered(Exception):
    """Stops a pass at the start of its function."""


def kind_of(tvm_pass: Pass) -> type | None:
    return next((kind for kind in KINDS if isinstance(tvm_pass, kind)), None)


def callback_of(tvm_pass: Pass) -> partial[object] | None:
    """Returns the pass's function with its other arguments bound, or None for a pass in C++.

    Call this in a child process, since a pass in C++ does run.
    """
    if (kind := kind_of(tvm_pass)) is None:
        return None
    found: list[partial[object]] = []

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and (call := _pass_call(frame, KINDS[kind][1])):
            found.append(call)
            raise _Entered

    module, previous = _tiny_module(), sys.getprofile()
    with PassContext(opt_level=int(tvm_pass.info.opt_level)), contextlib.suppress(Exception):
        sys.setprofile(on_event)
        try:
            tvm_pass(module)
        finally:
            sys.setprofile(previous)
    return found[0] if found else None


def _tiny_module() -> ir.IRModule:
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([1], "float32"))
    builder.add_func(tirx.PrimFunc([], tirx.Evaluate(0)), "kernel")
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(x)
        builder.emit_func_output(result)
    return builder.get()


def _pass_call(frame: FrameType, count: int) -> partial[object] | None:
    """Reads a call that got TVM's `count` arguments, and binds the others, such as `self`."""
    names, star, stars, values = inspect.getargvalues(frame)
    by_position = names[: frame.f_code.co_argcount]
    args = [*(values.get(name) for name in by_position), *(values[star] if star else ())]
    end = next((n + 1 for n, x in enumerate(args) if isinstance(x, PassContext)), 0)
    if end < count:
        return None
    later = [*by_position[end:], *names[len(by_position) :]]
    named = {name: values[name] for name in later} | (values[stars] if stars else {})
    return partial(
        _function_of(frame.f_code, frame.f_globals, values), *args[: end - count], **named
    )


def _function_of(
    code: CodeType, names: dict[str, object], values: dict[str, object]
) -> FunctionType:
    """Returns the function that a frame runs: a global one itself, and any other made anew."""
    named = names.get(code.co_name)
    if isinstance(named, FunctionType) and named.__code__ is code:
        return named
    cells = (CellType(values[x]) if x in values else CellType() for x in code.co_freevars)
    return FunctionType(code, names, closure=tuple(cells))
