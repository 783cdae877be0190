"""A key-value cache in pages, which sequences share until they differ. It needs NumPy alone.

A token's *entry* is one row that holds its keys and values for all layers. A page has a slot for
each of `PAGE_TOKENS` entries. It keeps the same part of all its entries together, so that attention
reads one head's keys as one run of memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.runtime.outputs import out_of_memory

PAGE_TOKENS = 16
_ALIGNMENT = 4096  # bytes; a CPU's prefetcher stops at these boundaries


def page_shape(layers: Iterable[tuple[int, int, int]]) -> tuple[int, int, int]:
    """Returns a page's shape, given each layer's key-value heads, key size and value size."""
    layers = list(layers)
    unit = math.gcd(*(size for _, *sizes in layers for size in sizes))
    return sum(heads * (key + value) for heads, key, value in layers) // unit, PAGE_TOKENS, unit


@dataclass(eq=False)
class CachedSequence:
    """One sequence of a `PagedCache`. Only the cache changes it."""

    length: int = 0
    pages: list[int] = field(default_factory=list)


def _invalid(problem: str, hint: str) -> LaunchError:
    return LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", where="the cache", hints=hint)


class PagedCache:
    """Holds the keys and values of any number of sequences. One thread may use it at a time.

    A step passes `pool` and a `table` to the model, and then `append`s the entries that it returns.
    Slots past a sequence's length hold stale data, which attention never lets into a result.
    """

    def __init__(self, page_shape: Sequence[int], dtype: str | np.dtype) -> None:
        dtype = numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        self.pool = np.empty((0, *page_shape), dtype)  # replaced whenever it grows
        self._users: list[int] = []  # by page, the number of sequences that have it
        self._free: list[int] = []  # the last is taken first
        self._sequences: set[CachedSequence] = set()
        self._grow(1)

    @property
    def pages_in_use(self) -> int:
        return len(self._users) - len(self._free)

    def add(self) -> CachedSequence:
        """Starts an empty sequence."""
        self._sequences.add(sequence := CachedSequence())
        return sequence

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """Starts a sequence with the tokens of another. The two share their pages."""
        self._check_known([sequence])
        for page in sequence.pages:
            self._users[page] += 1
        self._sequences.add(twin := CachedSequence(sequence.length, sequence.pages.copy()))
        return twin

    def free(self, sequence: CachedSequence) -> None:
        self.truncate(sequence, 0)
        self._sequences.remove(sequence)

    def clear(self) -> None:
        """Frees every sequence, and keeps the memory."""
        self._sequences.clear()
        self._users = [0] * len(self.pool)
        self._free = list(reversed(range(len(self.pool))))

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Forgets a sequence's tokens from `length` on."""
        self._check_known([sequence])
        if not 0 <= length <= sequence.length:
            raise _invalid(f"cannot truncate to {length} tokens", f"use 0 to {sequence.length}")
        kept = self._pages_for(length)
        for page in reversed(sequence.pages[kept:]):
            self._release(page)
        sequence.length, sequence.pages[kept:] = length, []

    def reorder(
        self, sequences: Sequence[CachedSequence], parents: Iterable[int]
    ) -> list[CachedSequence]:
        """Replaces `sequences` by one that continues `sequences[n]` for each n in `parents`."""
        self._check_known(sequences)
        parents = list(parents)
        if parents and not 0 <= min(parents) <= max(parents) < len(sequences):
            raise _invalid("a parent is not among the sequences", f"use 0 to {len(sequences) - 1}")
        chosen, unclaimed = [sequences[n] for n in parents], dict.fromkeys(sequences, True)
        heirs = [x if unclaimed.pop(x, False) else self.fork(x) for x in chosen]
        for sequence in unclaimed:
            self.free(sequence)
        return heirs

    def reserve(self, tokens: int) -> None:
        """Makes room for so many more tokens at once, which saves copying the pool as it grows."""
        self._grow(self._pages_for(tokens))

    def positions(self, sequences: Sequence[CachedSequence], counts: Sequence[int]) -> np.ndarray:
        """Returns the positions of the next `counts` tokens of the sequences, as one array."""
        pairs = zip(sequences, counts, strict=True)
        return np.array(
            [n for x, more in pairs for n in range(x.length, x.length + more)], np.int64
        )

    def table(self, sequences: Sequence[CachedSequence], counts: Sequence[int]) -> np.ndarray:
        """Returns the page table for a step in which the sequences have `counts` new tokens."""
        self._check_step(sequences, counts)
        width = max([1, *(len(x.pages) for x in sequences)])
        rows = [
            [count, x.length, *x.pages, *[0] * (width - len(x.pages))]
            for x, count in zip(sequences, counts, strict=True)
        ]
        return np.array(rows, np.int64).reshape(len(rows), 2 + width)

    def append(
        self, sequences: Sequence[CachedSequence], counts: Sequence[int], entries: np.ndarray
    ) -> None:
        """Stores the entries of a step's tokens in place. If it fails, it has changed nothing."""
        _, columns, slots, unit = self.pool.shape
        self._check_step(sequences, counts)
        if len(set(sequences)) != len(sequences):
            raise _invalid("a sequence is listed twice", "give all its new tokens as one count")
        if entries.shape != (sum(counts), columns * unit):
            problem = f"entries of shape {list(entries.shape)} do not fit the counts {list(counts)}"
            raise _invalid(problem, f"give a row of {columns * unit} for each token")
        self._grow(sum(map(self._pages_wanted, sequences, counts)))
        entries, first = entries.reshape(-1, columns, unit), 0
        for sequence, count in zip(sequences, counts, strict=True):
            end = first + count
            while first < end:
                slot = sequence.length % slots
                size = min(slots - slot, end - first)
                page = self._writable_page(sequence, slot)
                self.pool[page, :, slot : slot + size] = entries[first : first + size].swapaxes(
                    0, 1
                )
                sequence.length, first = sequence.length + size, first + size

    def read(self, sequence: CachedSequence) -> np.ndarray:
        """Returns a copy of a sequence's entries, in the form that `append` takes."""
        self._check_known([sequence])
        _, columns, _, unit = self.pool.shape
        entries = self.pool[sequence.pages].swapaxes(1, 2).reshape(-1, columns * unit)
        return entries[: sequence.length]

    def __getstate__(self) -> dict[str, object]:
        """Leaves out free pages and stale slots, which may hold the tokens of other sequences."""
        filled, slots = [0] * len(self.pool), self.pool.shape[2]
        for sequence in self._sequences:
            for number, page in enumerate(sequence.pages):
                filled[page] = max(filled[page], min(sequence.length - number * slots, slots))
        pages = [self.pool[page, :, :count] for page, count in enumerate(filled)]
        return vars(self) | {"pool": (self.pool.shape, self.pool.dtype, pages)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        shape, dtype, pages = self.pool
        self.pool = _allocate(shape, dtype)
        for page, contents in zip(self.pool, pages, strict=True):
            page[:, : contents.shape[1]] = contents

    def _check_known(self, sequences: Iterable[CachedSequence]) -> None:
        if not self._sequences.issuperset(sequences):
            raise _invalid("a sequence was freed, or is another cache's", "add a new sequence")

    def _check_step(self, sequences: Sequence[CachedSequence], counts: Sequence[int]) -> None:
        self._check_known(sequences)
        if len(sequences) != len(counts) or min(counts, default=0) < 0:
            problem = f"{len(sequences)} sequences cannot have the counts {list(counts)}"
            raise _invalid(problem, "give each sequence its number of new tokens")

    def _pages_for(self, tokens: int) -> int:
        return -(-int(tokens) // self.pool.shape[2])

    def _pages_wanted(self, sequence: CachedSequence, count: int) -> int:
        """Returns the most free pages that appending `count` tokens to a sequence can take."""
        is_shared = bool(sequence.pages) and self._users[sequence.pages[-1]] > 1
        return self._pages_for(sequence.length + count) - len(sequence.pages) + is_shared

    def _writable_page(self, sequence: CachedSequence, slot: int) -> int:
        """Returns the page for a sequence's next token, and copies it first if it is shared."""
        if slot and self._users[sequence.pages[-1]] == 1:
            return sequence.pages[-1]
        page = self._free.pop()
        self._users[page] = 1
        if slot:
            self.pool[page, :, :slot] = self.pool[shared := sequence.pages.pop(), :, :slot]
            self._release(shared)
        sequence.pages.append(page)
        return page

    def _release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._free.append(page)

    def _grow(self, wanted: int) -> None:
        """Makes sure that `wanted` pages are free. Pages cost no memory until they are written."""
        if wanted <= len(self._free):
            return
        before, used = len(self.pool), self.pages_in_use
        pool = _allocate((max(used + wanted, 2 * before), *self.pool.shape[1:]), self.pool.dtype)
        for page in np.flatnonzero(self._users):
            pool[page] = self.pool[page]
        self.pool = pool
        self._users += [0] * (len(pool) - before)
        self._free[:0] = reversed(range(before, len(pool)))


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise out_of_memory(size, "the key-value cache") from None
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
