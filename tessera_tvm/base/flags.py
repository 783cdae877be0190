"""Checks an option that is either on or off."""

from __future__ import annotations

import numpy as np

from tessera_tvm.base.errors import OptionError


def check_flag(name: str, value: object) -> bool:
    """Refuses anything but a bool, 0 or 1, since a string such as "false" would count as true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise OptionError(f"{name} cannot be {value!r}", where=name, hints="give True or False")
    return bool(value)
