"""Runs the weights' recipes on every core, straight into the artifact's memory."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial

import numpy as np

from tessera_tvm.base import affinity, config, progress
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.weight_layout import WeightLayout
from tessera_tvm.ir.weights import Weight, compute, recipe_steps
from tessera_tvm.runtime.artifact import allocate_weights
from tessera_tvm.runtime.weight_ops import Pack, copy

_TASK_BYTES = 1 << 20  # less than this is not worth a task of its own
_PIECE_BYTES = 8 << 20  # a weight that would keep one thread busy too long is copied in such pieces
_SCRATCH_BYTES = 256 << 20  # for the temporaries of all threads, or a quarter of larger weights


@contextmanager
def writing_weights(layout: WeightLayout) -> Iterator[Callable[[], np.ndarray]]:
    """Computes the weights during the block. Yields a function that waits for their memory.

    Leaving the block drops the work that has not started, and waits for the rest.
    """
    writer = _Writer(layout)
    if layout.nbytes < _TASK_BYTES or writer.cores == 1:
        yield writer.write
        return
    with ThreadPoolExecutor(1, "tessera-weights") as pool:
        try:
            yield pool.submit(copy_context().run, affinity.unpinned(writer.write)).result
        finally:
            writer.is_cancelled = True


class _Writer:
    def __init__(self, layout: WeightLayout) -> None:
        self.cores, self.is_cancelled = config.usable_cores(), False
        self._layout, self._memory = layout, allocate_weights(layout.nbytes)
        self._scratch = _Budget(max(_SCRATCH_BYTES, layout.nbytes // 4))

    def write(self) -> np.ndarray:
        with progress.timed("computing the weights"):
            parallel_map(self._write_task, _tasks(self._layout.stored))
        return self._memory

    def _write_task(self, weights: list[Weight]) -> None:
        readers = defaultdict(list)
        for weight in weights:
            readers[weight.operands[0] if isinstance(weight.make, Pack) else weight].append(weight)
        temporaries = [step.nbytes for step in recipe_steps(list(readers)) if step.operands]
        with self._scratch.reserved(sum(sorted(temporaries)[-2:])):
            if not self.is_cancelled:
                for source, array in compute(list(readers)):
                    for weight in readers[source]:
                        self._store(weight, array)

    def _store(self, weight: Weight, array: np.ndarray) -> None:
        """Stores a weight, given its value or, if its last step packs, the matrix to pack."""
        start = self._layout.stored[weight]
        space = self._memory[start : start + weight.nbytes]
        place = space.view(numpy_dtype(weight.dtype)).reshape(weight.shape)
        last = weight.make
        for pair in last.copies(place, array) if isinstance(last, Pack) else [(place, array)]:
            if pair[0].nbytes > max(self._layout.nbytes // (2 * self.cores), 2 * _PIECE_BYTES):
                _copy_in_parallel(*pair)
            else:
                copy(*pair)


def _copy_in_parallel(destination: np.ndarray, source: np.ndarray) -> None:
    axis = next(axis for axis, size in enumerate(source.shape) if size > 1)
    split = partial(np.array_split, axis=axis)
    count = min(source.nbytes // _PIECE_BYTES, source.shape[axis])
    pieces = zip(split(destination, count), split(source, count), strict=True)
    parallel_map(lambda piece: copy(*piece), pieces)


def _tasks(weights: Iterable[Weight]) -> list[list[Weight]]:
    """Groups the weights into tasks, largest first. Those that share a step stay together."""
    weights = list(weights)
    parents: dict[Weight, Weight] = {}  # a union-find forest of the steps

    def root(step: Weight) -> Weight:
        while step in parents:
            parents[step] = parents.get(parents[step], parents[step])
            step = parents[step]
        return step

    for step in recipe_steps(weights):
        for operand in step.operands:
            if operand.operands and root(operand) is not root(step):
                parents[root(step)] = root(operand)
    groups = defaultdict(list)
    for weight in weights:
        groups[root(weight)].append(weight)
    tasks, small = [], []
    for group in groups.values():
        if _work(group) < _TASK_BYTES:
            small += group
        else:
            tasks.append(group)
    return sorted([*tasks, small], key=_work, reverse=True)


def _work(weights: list[Weight]) -> int:
    return sum(step.nbytes for step in recipe_steps(weights))


class _Budget:
    """Bytes that threads wait for. A thread that needs more than all of them takes all."""

    def __init__(self, nbytes: int) -> None:
        self._total = self._free = nbytes
        self._changed = threading.Condition()

    @contextmanager
    def reserved(self, nbytes: int) -> Iterator[None]:
        nbytes = min(nbytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= nbytes)
            self._free -= nbytes
        try:
            yield
        finally:
            with self._changed:
                self._free += nbytes
                self._changed.notify_all()
