"""Finds the parameters that a function or an object can reach."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tessera_tvm.frontends.torch.locations import is_users
from tessera_tvm.lang.tensors import Tensor

_LIBRARIES = ("torch", "numpy", "tvm")


def _names(code: types.CodeType) -> Iterator[str]:
    reads = (x for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    yield from (x.argval for x in reads)
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from _names(inner)


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_names(code))) if is_users(code.co_filename, 0) else ()


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            yield cell.cell_contents
    yield from map(function.__globals__.get, _globals_read(function.__code__))
    yield from (function.__defaults__, function.__kwdefaults__)


def _parts(whole: Any) -> Any:
    if isinstance(whole, list | tuple):
        return whole
    if isinstance(whole, Mapping):
        return whole.values()
    if isinstance(whole, types.FunctionType):
        return _captured(whole)
    if isinstance(whole, types.MethodType):
        return whole.__self__, whole.__func__
    if isinstance(whole, functools.partial):
        return whole.func, whole.args, whole.keywords
    if isinstance(whole, types.ModuleType | type) or type(whole).__module__.startswith(_LIBRARIES):
        return ()
    return getattr(whole, "__dict__", {}).values()


def parameters_in(root: Any) -> list[Tensor]:
    """In the order in which they are first met."""
    found, seen, waiting = [], set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or type(item) in (int, float, str):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found += [item] * item._is_parameter
        else:
            waiting += reversed(list(_parts(item)))
    return found
