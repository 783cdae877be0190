"""Checks the names and the values of the options that users give."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import TypeVar, cast

import numpy as np

from tessera_tvm.base.errors import OptionError

_Item = TypeVar("_Item")


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuses an option whose name is not `known`, and lists those that are."""
    for name in given:
        if name not in known:
            hint = f"the options are {', '.join(known)}"
            raise OptionError(f"there is no option {name!r}", where=name, hints=hint)


def require(ok: bool, name: str, value: object, hint: str) -> None:
    """Refuses the `value` of the option `name` unless `ok`. `hint` says what to give instead."""
    if not ok:
        raise OptionError(f"{name} cannot be {value!r}", where=name, hints=hint)


def check_flag(name: str, value: object) -> bool:
    """Refuses anything but a bool, 0 or 1, since a string such as "false" would count as true."""
    is_flag = isinstance(value, int | np.bool_) and value in (0, 1)
    require(is_flag, name, value, "give True or False")
    return bool(value)


def check_number(
    name: str, value: object, least: int, *, whole: bool = False, finite: bool = True
) -> float:
    """Refuses a bool, NaN, anything below `least`, and anything that is not a number."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    number = float(value) if is_number and isinstance(value, Real) else math.nan
    hint = f"give a {'whole ' * whole}number from {least} up"
    require(number >= least and not (finite and math.isinf(number)), name, value, hint)
    return number


def as_tuple(given: Iterable[_Item] | None) -> tuple[_Item, ...]:
    """Normalizes an option that may be None, one item (such as a string) or an iterable of them."""
    if given is None:
        return ()
    if isinstance(given, tuple):
        return given
    is_one_item = isinstance(given, str) or not isinstance(given, Iterable)
    return (cast(_Item, given),) if is_one_item else tuple(given)
