"""Walks the Python objects that a function or an object can reach, to find its parameters."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping

from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch.capture.accessors import of_attributes, of_cell
from tessera_tvm.lang.tensors import Tensor

_LIBRARIES = ("torch", "numpy", "tvm")
_ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    """Returns the names that the user's code, and no library's, uses with these opcodes."""
    used = _instructions(code) if is_user_code(code.co_filename) else ()
    return tuple(dict.fromkeys(x.argval for x in used if x.opname in operations))


def _captured(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        yield from of_cell(cell).read().values()
    yield from map(function.__globals__.get, names_in(function.__code__, "LOAD_GLOBAL"))
    yield from (function.__defaults__, function.__kwdefaults__)


@functools.lru_cache(maxsize=256)
def _user_classes(kind: type) -> tuple[type, ...]:
    def is_own(base: type) -> bool:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        return base.__module__ != "builtins" and is_user_code(file)

    return tuple(filter(is_own, kind.__mro__))


def _is_opaque(item: object) -> bool:
    is_library = type(item).__module__.startswith(_LIBRARIES)
    return is_library or isinstance(item, types.ModuleType | type | Tensor)


def _parts(item: object) -> Iterable[object]:
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, types.FunctionType):
        return _captured(item)
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, property):
        return (item.fget,)
    if isinstance(item, staticmethod | classmethod):
        return (item.__func__,)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if _is_opaque(item):
        return ()
    return [x for accessor in of_attributes(item) for x in accessor.read().values()]


def is_user_object(item: object) -> bool:
    kind: type = type(item)
    is_own = bool(_user_classes(kind)) or issubclass(kind, types.SimpleNamespace)
    return is_own and not _is_opaque(item)


def reachable(root: object) -> Iterator[object]:
    """Yields objects depth first. A class's member is visited only if reachable code names it."""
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
            classes |= dict.fromkeys(_user_classes(item if isinstance(item, type) else type(item)))
        if not waiting:
            members = (x for kind in classes for name, x in vars(kind).items() if name in mentioned)
            waiting = [x for x in members if id(x) not in seen and type(x) not in (int, float, str)]
            waiting.reverse()


def parameters_in(root: object) -> list[Tensor]:
    return [x for x in reachable(root) if isinstance(x, Tensor) and x._is_parameter]
