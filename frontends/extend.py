"""Implements `tessera.converts`, with which a user adds an operator to either front end."""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.scopes import scoped
from tessera_tvm.frontends.table import Unsupported

__all__ = ["Unsupported", "converts"]

Function = TypeVar("Function", bound=Callable[..., object])
Registrations = dict[str, list[Callable[[], object]]]

_DEFERRED: ContextVar[Registrations] = ContextVar("deferred_registrations")
_EXTENDED: set[str] = set()  # the front ends that have been given a converter
_USAGE = (
    "write @tessera.converts(torch.ops.mylib.my_op) for PyTorch, "
    'or @tessera.converts("my.domain::MyOp") for ONNX'
)


def converts(*operators: object, since: int | None = None) -> Callable[[Function], Function]:
    """Registers a function as the converter of operators, in place of any that they had.

    The function takes the operator's tensors as Relax values, and returns one for each result.
    PyTorch's other arguments come by position or, for keyword-only parameters, by name; ONNX's
    attributes come by name. A use that sets one which the function does not take is refused.
    It can emit a kernel of its own, in TE or TIR, through `relax.BlockBuilder.current()`.

    Args:
        operators: ATen or custom PyTorch operators, and names of ONNX operators such as "Relu" or
            "my.domain::MyOp". A name that PyTorch also defines, "mylib::my_op", serves both.
        since: The first ONNX opset that the converter serves. By default it serves them all.

    Raises:
        OptionError: If something is not an operator.
    """
    names = [op for op in operators if isinstance(op, str)]
    others = [op for op in operators if not isinstance(op, str) or _torch_defines(op)]
    if not operators or not all(names) or (others and "torch" not in sys.modules):
        raise _misuse(f"converts needs operators, and got {operators!r}")
    if since is not None and not (names and isinstance(since, int) and since > 0):
        raise _misuse(f"since={since!r} is not the opset of an ONNX operator")

    registrars = []
    if others:
        # The built-in converters must register first, so that this one replaces them.
        from tessera_tvm.frontends.torch import converters as _  # noqa: F401
        from tessera_tvm.frontends.torch import table

        registrars.append(table.converts(*others))
    if names:
        from tessera_tvm.frontends.onnx import registry

        registrars.append(registry.converts(*names, since=since or 1))

    def register(function: Function) -> Function:
        if not callable(function):
            raise _misuse(f"a converter is a function, not a {type(function).__name__}")
        extended = [name for name, given in (("torch", others), ("onnx", names)) if given]
        registrations: list[Callable[[], object]] = [partial(_EXTENDED.update, extended)]
        registrations += [partial(registrar, function) for registrar in registrars]
        if (deferred := _DEFERRED.get(None)) is not None:
            deferred[sys._getframe(1).f_globals.get("__name__", "")] += registrations
        else:
            for registration in registrations:
                registration()
        return function

    return register


def is_extended(front_end: str) -> bool:
    """Tests whether "torch" or "onnx" has a user's converter, whose effect no key can foresee."""
    return front_end in _EXTENDED


def defer_registrations() -> AbstractContextManager[Registrations]:
    """Collects the `converts` registrations made inside, by module name, without applying them."""
    return scoped(_DEFERRED, defaultdict(list))


def _torch_defines(name: str) -> bool:
    """Tests whether `name` is an operator of PyTorch, without importing PyTorch."""
    space, _, rest = name.replace("::", ".", 1).partition(".")
    torch = sys.modules.get("torch")
    if torch is None or not (space.isidentifier() and rest):
        return False
    return hasattr(getattr(torch.ops, space), rest.partition(".")[0])


def _misuse(problem: str) -> OptionError:
    return OptionError(problem, phase="import", where="converts", hints=[_USAGE])
