"""Checks options that are a flag or a number."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np

from tessera_tvm.base.errors import OptionError


def check_flag(name: str, value: object) -> bool:
    """Refuses anything but a bool, 0 or 1, since a string such as "false" would count as true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise OptionError(f"{name} cannot be {value!r}", where=name, hints="give True or False")
    return bool(value)


def check_number(
    name: str, value: object, least: int, *, whole: bool = False, finite: bool = True
) -> float:
    """Refuses a bool, NaN, anything below `least`, and anything that is not a number."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    number = float(value) if is_number and isinstance(value, Real) else math.nan
    if not number >= least or (finite and math.isinf(number)):
        hint = f"give a {'whole ' * whole}number from {least} up"
        raise OptionError(f"{name} cannot be {value!r}", where=name, hints=hint)
    return number
