"""The scheduling hints that a user can give for an operator's kernel."""

from typing import NamedTuple

TILE = "tessera.tile"  # the function attribute that carries a hinted tile to planning


class Hint(NamedTuple):
    tile: tuple[int, ...] = ()  # (M, N, K)
    fuse: bool = True
