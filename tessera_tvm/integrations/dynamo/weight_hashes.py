"""Hashes tensors' contents, at about the speed of memory, and leaves the tensors as they are.

Only reading a tensor shows every write to it: a version counter misses those through `.data`, a
NumPy array, a raw pointer or another process.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import xxhash

from tessera_tvm.base import affinity, config
from tessera_tvm.base.errors import LaunchError
from tessera_tvm.integrations.dynamo.aliased_inputs import storage_extent

Digests = dict[int, bytes]  # by a tensor's position among a graph's arguments

# Unlike `data_ptr`, this does not copy a tensor that is copy-on-write.
address = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]

_PART_BYTES = 2 << 20  # one thread hashes this much at a time
_SMALL_BYTES = 1 << 16  # a tensor of this size is not worth handing to another thread


def is_hashable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values lie in this process's memory, where they can be hashed."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0


def _memory(tensor: torch.Tensor) -> memoryview:
    """Returns the bytes from a tensor's first element to its last."""
    is_dense = tensor.is_contiguous()
    count = tensor.numel() if is_dense else storage_extent(tensor.shape, tensor.stride())
    if (tensor.storage_offset() + count) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise LaunchError(
            f"the memory of a weight of shape {list(tensor.shape)} has been freed",
            code="E_LAUNCH_INVALID_ARGUMENT",
            hints="load the weight before the call",
        )
    return memoryview((ctypes.c_char * (count * tensor.itemsize)).from_address(address(tensor)))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Returns this process's threads. The child of a fork has none of its parent's."""
    return ThreadPoolExecutor(config.usable_cores(), "tessera-digest")


def _hash_parts(
    parts: Iterator[tuple[tuple[int, int], memoryview]],
) -> dict[tuple[int, int], bytes]:
    """Hashes parts until none is left. Threads share the iterator, and hashing frees the GIL."""
    return {key: xxhash.xxh3_128(part).digest() for key, part in parts}


_unpinned_hash = cache(lambda: affinity.unpinned(_hash_parts))


def of(tensors: Mapping[int, torch.Tensor], threads: int = 1) -> Digests:
    """Hashes each tensor's memory. Shapes, strides and dtypes are left to Dynamo's guards."""
    digests: Digests = {}
    parts = []
    for n, tensor in tensors.items():
        memory = _memory(tensor)
        if len(memory) <= _SMALL_BYTES:
            digests[n] = xxhash.xxh3_128_digest(memory)
        else:
            starts = range(0, len(memory), _PART_BYTES)
            parts += [((n, start), memory[start : start + _PART_BYTES]) for start in starts]
    waiting, extra_threads = iter(parts), range(min(threads, len(parts)) - 1)
    jobs = []
    with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and the pool is closed
        for _ in extra_threads:
            jobs.append(_pool(os.getpid()).submit(_unpinned_hash(), waiting))
    hashed = _hash_parts(waiting)
    for job in jobs:
        hashed |= job.result()
    for key, _ in parts:
        digests[key[0]] = digests.get(key[0], b"") + hashed[key]
    return digests
