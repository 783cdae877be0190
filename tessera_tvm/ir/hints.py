"""What a user has asked of an operator's kernel."""

from __future__ import annotations

from typing import NamedTuple

TILE = "tessera.tile"  # on a kernel's function


class Hint(NamedTuple):
    tile: tuple[int, ...] = ()  # rows, columns and depth
    fuse: bool = True
