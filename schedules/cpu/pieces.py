"""Cuts long reductions and scans into pieces, so that threads can share them.

The cut depends on the shape alone, so the number of threads never changes a result's bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tessera_tvm.ir.types import Dim, as_expr, is_one
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.emitter import CpuEmitter

TASKS = 32  # work is cut until it has this many


def cut(e: CpuEmitter, tasks: Dim, most: Dim, emit: Callable[[Dim], None]) -> None:
    """Calls `emit` with the number of pieces, up to `most`, that each of `tasks` is cut into.

    If that depends on symbolic sizes, the uncut case gets a branch of its own.
    """
    wanted = ix.ceil_div(TASKS, ix.max(tasks, 1))
    if any(isinstance(n, int) and n <= 1 for n in (wanted, most)):
        return emit(1)
    pieces = e.let(ix.min(wanted, most), "pieces")
    if isinstance(pieces, int):
        return emit(pieces)
    with e.when(pieces > 1):
        emit(e.let(ix.max(pieces, 2), "pieces"))  # TVM may otherwise take it for a divisor of 0
    with e.otherwise():
        emit(1)


@contextmanager
def share_of(e: CpuEmitter, count: Dim, piece: Dim, pieces: Dim) -> Iterator[Dim]:
    """Loops over one piece's even share of `count` iterations."""
    start, length = e.share(count, piece, pieces)
    with e.range(length) as offset:
        yield e.let(ix.add(start, offset))


@contextmanager
def in_last(e: CpuEmitter, piece: Dim, pieces: Dim) -> Iterator[None]:
    """Opens a block that only the last piece runs."""
    with e.range(1) if is_one(pieces) else e.when(as_expr(piece) >= pieces - 1):
        yield
