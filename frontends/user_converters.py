"""Lists the converters that a user has registered, so that debugging can name, drop or save one."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass

from tessera_tvm.base.errors import Location, TesseraError
from tessera_tvm.base.user_code import raising_line

# A front end that was never imported has no converters, and is not imported to find that out.
_TORCH, _ONNX = "tessera_tvm.frontends.torch.converters", "tessera_tvm.frontends.onnx.registry"


@dataclass(frozen=True)
class UserConverter:
    """A function that was given to `tessera.converts`, for one front end."""

    function: Callable[..., object]
    front_end: str  # "torch" or "onnx"
    operators: tuple[str, ...]  # such as "aten.gelu.default", or "my.domain::MyOp"
    since: int = 1  # the first ONNX opset

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def location(self) -> Location:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return Location(code.co_filename, code.co_firstlineno) if code else Location()

    @property
    def is_replacement(self) -> bool:
        """Whether its operators are standard ones, which Tessera may convert by itself."""
        if self.front_end == "torch":
            return all(x.startswith("aten.") for x in self.operators)
        return all(x.rpartition("::")[0] in ("", "com.microsoft") for x in self.operators)

    def __str__(self) -> str:
        names = ", ".join(x.removesuffix(".default") for x in self.operators)
        return f"{self.name} for {names}" + f", at {self.location}" * bool(self.location.line)

    def serves(self, operator: str) -> bool:
        """Tests an operator's name, which may lack PyTorch's ".default" or ONNX's domain."""
        short = (x.removesuffix(".default").rpartition("::")[2] for x in self.operators)
        return operator in (*self.operators, *short)


def registered(front_end: str) -> list[UserConverter]:
    """Returns the user's converters for a front end, in an order in which to register them."""
    entries: list[tuple[Callable[..., object], str, int]] = []
    if front_end == "torch" and _TORCH in sys.modules:
        table, built_in = sys.modules[_TORCH].CONVERTERS, sys.modules[_TORCH].BUILT_IN
        added = ((op, x.function) for op, x in table.items() if x is not built_in.get(op))
        entries = [(function, str(op), 1) for op, function in added]
    elif front_end == "onnx" and _ONNX in sys.modules:
        for (domain, name), latest_first in sys.modules[_ONNX]._CONVERTERS.items():
            operator = f"{domain}::{name}".removeprefix("::")
            entries += [(x.function, operator, x.since) for x in reversed(latest_first)]
    found: dict[tuple[int, int], UserConverter] = {}
    for function, operator, since in entries:
        if not str(getattr(function, "__module__", "")).startswith("tessera_tvm."):
            key = id(function), since
            others = found[key].operators if key in found else ()
            found[key] = UserConverter(function, front_end, (*others, operator), since)
    return list(found.values())


def blame_converter(error: TesseraError, front_end: str, operator: str) -> TesseraError:
    """Points an operator's failed conversion at the user's converter for it, if there is one."""
    own = next((x for x in reversed(registered(front_end)) if x.serves(operator)), None)
    if own is None or error.blame:
        return error
    error.blame = "converter"
    hint = f"the converter is your own: {own}"
    if line := raising_line(error.__cause__ or error):
        hint = f"the converter {own.name} is your own, and was given the operator at {error.where}"
        error.where, error.location = str(line), line
    error.hints.insert(0, hint)
    return error
