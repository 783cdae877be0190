"""Finds the tensors that a function or an object can reach."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.lang.tensors import Tensor

_LIBRARIES = ("torch", "numpy", "tvm")
_ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    used = _instructions(code) if is_user_code(code.co_filename) else ()
    return tuple(dict.fromkeys(x.argval for x in used if x.opname in operations))


def _cells(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            yield cell, cell.cell_contents


def _captured(function: types.FunctionType) -> Iterator[Any]:
    yield from (contents for _, contents in _cells(function))
    yield from map(function.__globals__.get, names_in(function.__code__, "LOAD_GLOBAL"))
    yield from (function.__defaults__, function.__kwdefaults__)


@functools.lru_cache(maxsize=256)
def _users_classes(kind: type) -> tuple[type, ...]:
    def is_own(base: type) -> bool:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        return base.__module__ != "builtins" and is_user_code(file)

    return tuple(filter(is_own, kind.__mro__))


def _is_opaque(whole: Any) -> bool:
    is_library = type(whole).__module__.startswith(_LIBRARIES)
    return is_library or isinstance(whole, types.ModuleType | type | Tensor)


def _parts(whole: Any) -> Any:
    if isinstance(whole, list | tuple):
        return whole
    if isinstance(whole, Mapping):
        return whole.values()
    if isinstance(whole, types.FunctionType):
        return _captured(whole)
    if isinstance(whole, types.MethodType):
        return whole.__self__, whole.__func__
    if isinstance(whole, property):
        return (whole.fget,)
    if isinstance(whole, staticmethod | classmethod):
        return (whole.__func__,)
    if isinstance(whole, functools.partial):
        return whole.func, whole.args, whole.keywords
    if _is_opaque(whole):
        return ()
    return [
        *getattr(whole, "__dict__", {}).values(),
        *(getattr(whole, x, None) for x in _slots(whole)),
    ]


def _slots(whole: object) -> list[str]:
    tables = map(vars, _users_classes(type(whole)))  # type: ignore[arg-type]
    members = (x for table in tables if "__slots__" in table for x in table.items())
    return [name for name, x in members if type(x) is types.MemberDescriptorType]


def attributes_of(whole: object) -> tuple[dict[str, object], list[str]]:
    """The `__dict__` and the slots of one of the user's own objects."""
    if _users_classes(type(whole)) or isinstance(whole, types.SimpleNamespace):  # type: ignore[arg-type]
        return ({}, []) if _is_opaque(whole) else (getattr(whole, "__dict__", {}), _slots(whole))
    return {}, []


def reached(root: Any) -> Iterator[Any]:
    """In the order of meeting. Of a class, only the members that some reached code names."""
    seen, waiting = set(), [root]
    classes, mentioned = dict[type, None](), {"__call__": None}
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and type(item) not in (int, float, str):
            seen.add(id(item))
            yield item
            waiting += reversed(list(_parts(item)))
            if isinstance(item, types.FunctionType):
                mentioned |= dict.fromkeys(names_in(item.__code__, *_ATTRIBUTE_READS))
            classes |= dict.fromkeys(_users_classes(item if isinstance(item, type) else type(item)))
        if not waiting:
            members = (x for kind in classes for name, x in vars(kind).items() if name in mentioned)
            waiting = [x for x in members if id(x) not in seen and type(x) not in (int, float, str)]
            waiting.reverse()


def parameters_in(root: Any) -> list[Tensor]:
    return [x for x in reached(root) if isinstance(x, Tensor) and x._is_parameter]
