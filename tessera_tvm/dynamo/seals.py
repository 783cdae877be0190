"""Tells whether a tensor has been written to, without reading it.

A tensor's version counter misses writes through `.data` and NumPy. But PyTorch takes the
copy-on-write mark off a storage whenever it hands out a pointer that can write, by any route. With
no copy left alive, that moves nothing. So a storage that is still marked, or *sealed*, is as it was
when its digest was taken, provided that nobody kept such a pointer from before.
"""

from __future__ import annotations

import ctypes
import gc
import hashlib
import os
import threading
import weakref
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Mark = tuple[bytes, int]  # the digest of a storage, and a tensor's offset in it

LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

is_sealed = torch._C._is_cow_tensor  # type: ignore[attr-defined]
address = torch._C.TensorBase.const_data_ptr  # type: ignore[attr-defined]
# Rises before new contents are sealed, so that one graph's seal hides no change from another.
epoch = 0

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SMALL = 1 << 14  # bytes that are cheap to read at every call
_digests: weakref.WeakKeyDictionary[Any, tuple[int, bytes]] = weakref.WeakKeyDictionary()


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout == torch.strided


def _start(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def read_mark(tensor: torch.Tensor) -> Mark:
    contents = (ctypes.c_char * tensor.untyped_storage().nbytes()).from_address(_start(tensor))
    return hashlib.sha256(contents).digest(), int(tensor.storage_offset())


class Survey:
    """One look at some tensors, under `LOCK`. What it learns of the process soon goes stale."""

    def __init__(self) -> None:
        self.unsealed: set[int] = set()  # the ids of tensors that must be read at every call

    def mark(self, tensor: torch.Tensor) -> Mark | None:
        """Seal a tensor and name its contents. None if a change to them could not be noticed."""
        global epoch
        if not is_plain(tensor) or not tensor.numel():
            return None
        storage = tensor.untyped_storage()
        known = _digests.get(storage)
        if known and is_sealed(tensor) and known[0] == _start(tensor):
            return known[1], int(tensor.storage_offset())
        is_small = storage.nbytes() <= _SMALL
        if not self._is_lent(tensor):
            mark = read_mark(tensor)
            epoch += known != (_start(tensor), mark[0])
            if _seal(tensor) or (self._move_out_of_file(tensor) and _seal(tensor)):
                _digests[storage] = _start(tensor), mark[0]
                return mark
        self.unsealed.add(id(tensor))
        return read_mark(tensor) if is_small else None

    def _is_lent(self, tensor: torch.Tensor) -> bool:
        """Whether a NumPy array, or something else outside PyTorch, may point into the storage."""
        if not tensor.requires_grad and tensor._use_count() > 1:  # type: ignore[attr-defined]
            return True  # DLPack holds the tensor itself, and takes none that requires grad
        storage = tensor.untyped_storage()
        if torch._C._storage_Use_Count(storage._cdata) <= 2:  # the tensor, and `storage`
            return False
        return self._held_natively is None or storage._cdata in self._held_natively

    @cached_property
    def _held_natively(self) -> set[int] | None:
        """The storages of tensors that neither a Python container nor a view holds.

        An array keeps its memory alive through such a tensor; a state dict or autograd does not.
        None if `gc.freeze` hides tensors. Its count cannot tell: Python 3.12 freezes some itself.
        """
        gc.collect()
        objects, oldest = gc.get_objects(), vars(torch)
        if not any(x is oldest for x in objects):
            return None
        tensors = {id(x): x for x in objects if type(x) in _PLAIN}
        bases = [x._base for x in tensors.values()]
        # Early Python 3.12 counts freed objects among `_asyncio`'s referents, and then hangs.
        holders = (x for x in objects if type(x) is not ModuleType)
        for held in (*bases, *gc.get_referents(*holders)):
            tensors.pop(id(held), None)
        with_memory = filter(torch._C._has_storage, tensors.values())
        return {torch._C._storage_id(x) for x in with_memory}  # type: ignore[attr-defined]

    def _move_out_of_file(self, tensor: torch.Tensor) -> bool:
        """Only PyTorch's own memory can be sealed, and checkpoints are often mapped from a file.

        A private mapping is nobody else's, so every view of it can be given a copy instead.
        """
        if not any(_start(tensor) in span for span in self._private_mappings):
            return False
        storage = tensor.untyped_storage()
        storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
        return True

    @cached_property
    def _private_mappings(self) -> list[range]:
        try:
            rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        except OSError:
            return []
        spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and int(row[4]))
        return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _seal(tensor: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # the memory belongs to a file, an array or several processes
        return False
    return True
