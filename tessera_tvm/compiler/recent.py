"""Remembers the newest programs and compiled models, for tools that default to the last one."""

import weakref
from collections import deque
from typing import TypeVar

_Model = TypeVar("_Model")

_RECENT: deque[weakref.ref[object]] = deque(maxlen=16)


def remember(model: _Model) -> _Model:
    """Records `model` without keeping it alive, and returns it."""
    _RECENT.append(weakref.ref(model))
    return model


def latest() -> object | None:
    """Returns the newest program or compiled model that still exists, if there is one."""
    return next(filter(None, (reference() for reference in reversed(list(_RECENT)))), None)
