"""The table of operator converters, and the binding of an operator's arguments to one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import torch

from tessera_tvm.base.errors import OptionError
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import OpOverload, OpOverloadPacket, schema_of
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.tensors import dtype_name, plain_number
from tessera_tvm.ir.types import Shape, Value

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., object])

# These say where and how a tensor is stored, which never changes its values.
_STORAGE = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}


@dataclass(frozen=True)
class Call:
    """PyTorch's facts about one call, which a converter gets through a keyword parameter `call`."""

    examples: Sequence[Any]  # the positional arguments, with fake tensors for tensors
    result: Any  # the result, in the same form
    sizes: Sizes
    random_key: Callable[[], Value]

    @property
    def _first(self) -> torch.Tensor:
        return self.result[0] if isinstance(self.result, tuple | list) else self.result

    @property
    def dtype(self) -> str:
        """The dtype of the (first) result."""
        return dtype_name(self._first.dtype)

    @property
    def shape(self) -> Shape:
        """The shape of the (first) result."""
        return self.sizes.shape(self._first)

    @property
    def promoted(self) -> str:
        """The dtype to which PyTorch promotes the first two arguments."""
        return dtype_name(torch.result_type(*map(plain_number, self.examples[:2])))  # type: ignore[call-overload]


@dataclass(frozen=True)
class Converter:
    """Calls a converter function with the arguments that it takes, and refuses any other."""

    function: Callable[..., object]

    @cached_property
    def _parameters(self) -> tuple[float, set[str]]:
        """How many arguments the function takes by position, and which by name."""
        formals = inspect.signature(self.function).parameters.values()
        kinds = [formal.kind for formal in formals]
        count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        names = {formal.name for formal in formals if formal.kind == formal.KEYWORD_ONLY}
        return float("inf") if inspect.Parameter.VAR_POSITIONAL in kinds else count, names

    def __call__(self, op: OpOverload, given: Mapping[str, object], call: Call) -> object:
        count, names = self._parameters
        args: list[object] = []
        kwargs: dict[str, object] = {"call": call} if "call" in names else {}
        for formal in schema_of(op).arguments:
            name, value = formal.name, given[formal.name]
            if name in names:
                kwargs[name] = value
            elif not formal.kwarg_only and len(args) < count:
                args.append(value)
            elif name in _STORAGE or (name == "dtype" and "call" in names):
                continue
            elif not _is_default(value, formal):
                plain = isinstance(value, int | float | str | torch.dtype)
                raise Unsupported(f"with {name}={value!r}" if plain else f"with a given {name}")
        return self.function(*args, **kwargs)


def _is_default(value: object, formal: torch.Argument) -> bool:
    plain = isinstance(value, int | float | str | list)
    return value is None or (plain and formal.has_default_value() and value == formal.default_value)


CONVERTERS: dict[OpOverload, Converter] = {}
# Operators of other libraries, which exist only once the user has imported those.
BY_NAME: dict[str, Converter] = {}


def converter_of(target: object) -> Converter | None:
    if not isinstance(target, OpOverload):
        return None
    return CONVERTERS.get(target) or BY_NAME.get(target.name())


def overloads(operator: object) -> list[OpOverload]:
    """Lists the overloads of an operator, given as itself, by name or as a `custom_op`."""
    if isinstance(operator, str):
        found: object = torch.ops
        for part in operator.replace("::", ".").split("."):
            found = getattr(found, part, None)
        return overloads(found) if found is not None else _not_an_operator(operator)
    if isinstance(operator, OpOverloadPacket):
        every = (getattr(operator, name) for name in operator.overloads())
        return [op for op in every if not schema_of(op).is_mutable]
    op = internals.unwrap_custom_op(operator)
    return [op] if isinstance(op, OpOverload) else _not_an_operator(operator)


def _not_an_operator(operator: object) -> NoReturn:
    raise OptionError(
        f"{operator!r} is not a PyTorch operator",
        phase="import",
        hints=["name one as torch.ops.aten.add.Tensor, or as 'mylib::my_op' once it is defined"],
    )


def registers(
    table: dict[OpOverload, Entry], entry: Callable[..., Entry], operators: Sequence[object]
) -> Callable[[Function], Function]:
    """Makes a decorator that enters a function in `table`, for each overload of `operators`."""
    every = [op for operator in operators for op in overloads(operator)]

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(every, entry(function)))
        return function

    return register


def converts(*operators: object) -> Callable[[Function], Function]:
    """Registers a function as the converter of ATen or custom operators.

    Its positional parameters take the schema's arguments in order, and its keyword-only ones take
    them by name. Tensors arrive as Relax values, and it returns one for each result. A call that
    sets an argument which the function does not take is refused. It may refuse others by raising
    `Unsupported`, and ask for a `Call` with a keyword-only parameter named `call`.
    """
    return registers(CONVERTERS, Converter, operators)
