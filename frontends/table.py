"""How the converters of both front ends refuse an operator, and how those refusals are reported."""

from collections.abc import Iterable

from tessera_tvm.base.errors import Location, ModelImportError

_PLACES_SHOWN = 3
_HINT = "compute it outside the model, or register a converter with @tessera.converts"


class Unsupported(Exception):
    """Raised by a converter to refuse a use of its operator.

    The message completes the operator's name: `Unsupported("with mode='cubic'")`.
    """


class Missing:
    """Collects the operators that could not be converted, so that one error names them all."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, Location]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, operator: str, where: Location, refusal: str = "") -> None:
        """Records an operator that has no converter, or whose converter gave `refusal`."""
        problem = f"is not supported {refusal}" if refusal else "has no converter"
        self._places.setdefault(f"{operator} {problem}", {}).setdefault(str(where), where)

    def error(self, hints: Iterable[str] = ()) -> ModelImportError:
        """Returns one error that lists every recorded operator with its locations."""
        first, places = next(iter(self._places.items()))
        lines = [f"  {text}: {_first_few(list(at))}" for text, at in self._places.items()]
        if len(lines) > 1:
            message = "\n".join([f"{len(lines)} operators cannot be converted", *lines])
        else:
            message = first if len(places) == 1 else lines[0].strip()
        where, hints = next(iter(places.values())), list(hints) or [_HINT]
        return ModelImportError(message, code="E_UNSUPPORTED_OP", where=where, hints=hints)


def _first_few(places: list[str]) -> str:
    shown = ", ".join(places[:_PLACES_SHOWN])
    rest = len(places) - _PLACES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else shown
