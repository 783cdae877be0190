"""Performs a compiled program's collectives, directly on the program's memory.

A desync check comes first, in which the ranks compare a digest of what each is about to do. Given
buffers of different sizes, gloo would end the process, and NCCL would hang or corrupt data. Buffers
of the same size could still be different tensors.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tessera_tvm.base import config
from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.comm.desync import FINGERPRINT, Fingerprint, check_rank, past_failures
from tessera_tvm.runtime.comm.internals import all_gather_flat, reduce_scatter_flat
from tessera_tvm.runtime.comm.launch import group_ranks, launch, name_ranks
from tessera_tvm.runtime.comm.world import WORLD

_DESCRIPTION_BYTES = 1024  # what each rank sends to explain a failed desync check


class Call(NamedTuple):
    """One collective, with the fields that codegen/host/collectives.py writes as JSON."""

    kind: str
    ranks: tuple[int, ...]
    rank: int
    world: int
    reason: str = ""
    tag: str = ""
    dtype: str = ""
    root: int = -1
    axes: int = 0  # of the shape that the ranks must agree on
    on_gpu: bool = False
    where: str = ""

    def __str__(self) -> str:
        place = f" at {self.where}" if self.where else ""
        return f"{self.kind} among {name_ranks(self.ranks)}{place}"


class Event(NamedTuple):
    call: Call
    bytes: int
    arrived: int  # when this rank reached the collective, in nanoseconds
    started: int  # when all the ranks had
    ended: int


LISTENERS: list[Callable[[Event], None]] = []


@lru_cache(maxsize=4096)
def _parse(description: bytes) -> Call:
    fields = json.loads(description)
    return Call(**fields | {"ranks": tuple(fields["ranks"])})


def _view(address: int, size: int, on_gpu: bool) -> torch.Tensor:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    if on_gpu:
        interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _complete(call: Call, on_gpu: bool, start: Callable[[Any], dist.Work]) -> None:
    """Runs `start` on the group and waits. No reference outlives a failure, so sockets close."""
    try:
        work = start(WORLD.group(call.ranks, str(call), on_gpu))
        if on_gpu:
            work.wait(WORLD.wait_limit)  # NCCL blocks the host only if it is given a timeout
            torch.cuda.synchronize()
        else:
            work.wait()
        return
    except DistributedError:
        raise
    except RuntimeError as error:
        reason, work = str(error), None  # type: ignore[assignment]
    WORLD.fail_collective(str(call), call.ranks, reason)


def _gather_bytes(call: Call, own: bytes) -> list[bytes]:
    given = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    every = torch.empty(len(call.ranks) * len(own), dtype=torch.uint8, device="cpu")
    _complete(call, False, lambda group: all_gather_flat(group, every, given))
    return [part.tobytes() for part in every.numpy().reshape(len(call.ranks), -1)]


def _explain_desync(call: Call, description: str, values: int, splits: Sequence[int]) -> str:
    """Exchanges more details after a failed check, and says how the ranks differ."""

    def exchange(text: str) -> dict[str, str]:
        own = text.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        texts = (x.decode(errors="ignore").strip() for x in _gather_bytes(call, own))
        return group_ranks(zip(call.ranks, texts, strict=True))

    failed, latest = past_failures()
    if len(exchange(str(failed))) > 1:
        causes = (f"{ranks} failed with {text}" for text, ranks in exchange(latest).items() if text)
        WORLD.abort("E_DESYNC", "the ranks are out of step, since " + "; ".join(causes))
    if len(exchange(description)) == 1 and len(digests := exchange(str(values))) > 1:
        return (
            "a plain tensor that meets a distributed one must be the same on every rank, but "
            f"differs between {' and '.join(digests.values())}: seed them alike, or "
            "use dist.from_local for each rank's own data"
        )
    count, place = len(call.ranks), f" at {call.where}" * bool(call.where)
    parts = f", sending {splits[:count]} bytes and expecting {splits[count:]}" * bool(splits)
    each = exchange(description + parts + place).items()
    return "the ranks disagree: " + "; ".join(f"{ranks}: {text}" for text, ranks in each)


def _check_in_step(call: Call, shape: Sequence[int], splits: Sequence[int]) -> None:
    """Raises unless all members make the same call, and each expects what the others will send."""
    run, count = FINGERPRINT.get() or Fingerprint(), len(call.ranks)
    text = call.kind + f" of {call.dtype}{list(shape)}" * bool(call.dtype)
    text += f" ({call.tag})" * bool(call.tag) + f" from position {call.root}" * (call.root >= 0)
    text += f", from {run.inputs}" * bool(run.inputs)
    state = f"{text} {run.values} {past_failures()[0]}"
    digest = hashlib.blake2b(state.encode(), digest_size=8).digest()
    headers = _gather_bytes(call, digest + bytes((ctypes.c_int64 * (2 * count))(*splits)))
    table = [memoryview(x)[8:].cast("q") for x in headers] if splits else []
    matches = (table[a][b] == table[b][count + a] for a in range(len(table)) for b in range(count))
    if {x[:8] for x in headers} == {digest} and all(matches):
        return
    message = _explain_desync(call, text, run.values, splits)
    if count < call.world:
        WORLD.abort("E_DESYNC", message)
    raise WORLD.error("E_DESYNC", message)  # every rank raises this, so the job can go on


def _start(
    group: Any, call: Call, source: torch.Tensor, target: torch.Tensor, splits: list[int]
) -> dist.Work:
    if call.kind == "all_gather":
        return all_gather_flat(group, target, source)
    if call.kind == "all_to_all":
        count = len(call.ranks)
        return group.alltoall_base(target, source, splits[count:], splits[:count])
    if call.kind == "broadcast":
        return group.broadcast(source if call.ranks[call.root] == call.rank else target, call.root)
    source, target = (x.view(getattr(torch, call.dtype)) for x in (source, target))
    if call.kind == "reduce_scatter":
        return reduce_scatter_flat(group, target, source)
    if target.data_ptr() != source.data_ptr():  # the program has a later use for the operand
        target.copy_(source)
    return group.allreduce([target])


def _execute(call: Call, numbers: Sequence[int]) -> None:
    source, target, given, made, *rest = numbers
    shape, width = rest[: call.axes], getattr(torch, call.dtype or "uint8").itemsize
    splits, size = [width * n for n in rest[call.axes :]], max(given, made)
    if config.is_set("TESSERA_DIST_DEBUG"):
        line = f"tessera: rank {call.rank}: {call}, {size:,} bytes, {call.dtype}{shape}"
        sys.stderr.write(line + f": {call.reason}" * bool(call.reason) + "\n")
    with WORLD.lock, torch.inference_mode(False):
        check_rank(call.rank, call.world)
        arrived = time.perf_counter_ns()
        _check_in_step(call, shape, splits)
        started = time.perf_counter_ns()
        if size or splits:
            buffers = _view(source, given, call.on_gpu), _view(target, made, call.on_gpu)
            _complete(call, call.on_gpu, lambda group: _start(group, call, *buffers, splits))
    for listener in LISTENERS:
        listener(Event(call, size, arrived, started, time.perf_counter_ns()))


def perform(description: bytes, numbers: Sequence[int]) -> None:
    """Runs a collective. `numbers` has two addresses, their sizes, the shape and any splits."""
    _execute(_parse(description), numbers)


def require_equal_copies(what: str, part: int, digest: int, where: str) -> None:
    """Checks, among all ranks, that those which hold the same `part` have the same digest."""
    me = launch()
    call = Call("comparison", tuple(range(me.size)), me.rank, me.size, tag=what, where=where)
    with WORLD.lock:
        _execute(call, (0, 0, 0, 0))
        answers = _gather_bytes(call, bytes((ctypes.c_int64 * 2)(part, digest)))
    parts = defaultdict(list)
    for answer, ranks in group_ranks(enumerate(answers)).items():
        parts[answer[:8]].append(ranks)
    for copies in (x for x in parts.values() if len(x) > 1):
        raise DistributedError(
            f"rank {me.rank}: {what} differs between {' and '.join(copies)},"
            " which should hold copies of the same values",
            code="E_DESYNC",
            where=where,
            hints="give them the same values, or shard the tensor along that axis of the mesh",
        )


def barrier(ranks: tuple[int, ...], where: str) -> None:
    me = launch()
    _execute(Call("barrier", ranks, me.rank, me.size, where=where), (0, 0, 0, 0))
