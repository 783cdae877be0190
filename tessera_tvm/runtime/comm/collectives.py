"""Performs a compiled program's collectives, in its own memory.

The ranks first compare a digest of what each is about to do. Given unequal buffers, gloo ends the
process and NCCL hangs or mixes up data; and equal buffers could still be different tensors.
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

from tessera_tvm.base import config
from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.comm.desync import CLAIM, Claim, check_rank, mishaps
from tessera_tvm.runtime.comm.internals import all_gather_flat, reduce_scatter_flat
from tessera_tvm.runtime.comm.launch import launch, named
from tessera_tvm.runtime.comm.world import WORLD

_ACCOUNT_BYTES = 1024


class Call(NamedTuple):
    """As codegen/host/collectives.py describes it."""

    kind: str
    ranks: tuple[int, ...]
    rank: int
    world: int
    reason: str = ""
    tag: str = ""
    dtype: str = ""
    root: int = -1
    axes: int = 0
    on_gpu: bool = False
    where: str = ""

    def __str__(self) -> str:
        return f"{self.kind} among {named(self.ranks)}" + f" at {self.where}" * bool(self.where)


class Event(NamedTuple):
    call: Call
    bytes: int
    arrived: int  # nanoseconds: when this rank came to it,
    met: int  # when all had,
    ended: int  # and when it was over


LISTENERS: list[Callable[[Event], None]] = []


@lru_cache(maxsize=4096)
def _described(description: bytes) -> Call:
    fields = json.loads(description)
    return Call(**fields | {"ranks": tuple(fields["ranks"])})


def _view(address: int, size: int, on_gpu: bool) -> torch.Tensor:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    if on_gpu:
        interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _complete(call: Call, on_gpu: bool, start: Callable[[Any], Any]) -> None:
    """No reference to the group outlives a failure, so that closing it closes its sockets."""
    try:
        work = start(WORLD.group(call.ranks, str(call), on_gpu))
        if on_gpu:
            work.wait(WORLD.patience)  # which blocks the host only if it has a timeout
            torch.cuda.synchronize()
        else:
            work.wait()
        return
    except DistributedError:
        raise
    except RuntimeError as error:
        reason, work = str(error), None
    WORLD.lost(str(call), call.ranks, reason)


def _from_each(call: Call, own: bytes) -> list[bytes]:
    given = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    every = torch.empty(len(call.ranks) * len(own), dtype=torch.uint8, device="cpu")
    _complete(call, False, lambda group: all_gather_flat(group, every, given))
    return [part.tobytes() for part in every.numpy().reshape(len(call.ranks), -1)]


def _disagreement(call: Call, account: str, values: int, splits: Sequence[int]) -> str:
    def told(text: str) -> list[str]:
        accounts = _from_each(call, text.encode()[:_ACCOUNT_BYTES].ljust(_ACCOUNT_BYTES))
        return [x.decode(errors="ignore").strip() for x in accounts]

    def sides(texts: list[str]) -> dict[str, list[int]]:
        found = defaultdict(list)
        for rank, text in zip(call.ranks, texts, strict=True):
            found[text].append(rank)
        return found

    failed, latest = mishaps()
    if len(set(told(str(failed)))) > 1:
        failures = sides(told(latest)).items()
        causes = (f"{named(ranks)} failed with {text}" for text, ranks in failures if text)
        WORLD.abandon("E_DESYNC", "the ranks are out of step, since " + "; ".join(causes))
    if len(set(told(account))) == 1 and len(digests := sides(told(str(values)))) > 1:
        return (
            "a plain tensor that meets a distributed one must be the same on every rank, but "
            f"differs between {' and '.join(map(named, digests.values()))}: seed them alike, or "
            "use dist.from_local for each rank's own data"
        )
    count, place = len(call.ranks), f" at {call.where}" * bool(call.where)
    parts = f", sending {splits[:count]} bytes and expecting {splits[count:]}" * bool(splits)
    each = sides(told(account + parts + place)).items()
    return "the ranks disagree: " + "; ".join(f"{named(ranks)}: {text}" for text, ranks in each)


def _compare(call: Call, shape: Sequence[int], splits: Sequence[int]) -> None:
    claim, count = CLAIM.get() or Claim(), len(call.ranks)
    account = call.kind + f" of {call.dtype}{list(shape)}" * bool(call.dtype)
    account += f" ({call.tag})" * bool(call.tag) + f" from position {call.root}" * (call.root >= 0)
    account += f", from {claim.inputs}" * bool(claim.inputs)
    said = f"{account} {claim.values} {mishaps()[0]}"
    digest = hashlib.blake2b(said.encode(), digest_size=8).digest()
    headers = _from_each(call, digest + bytes((ctypes.c_int64 * (2 * count))(*splits)))
    table = [memoryview(x)[8:].cast("q") for x in headers] if splits else []
    pairs = ((a, b) for a in range(len(table)) for b in range(count))
    if {x[:8] for x in headers} == {digest} and all(
        table[a][b] == table[b][count + a] for a, b in pairs
    ):
        return
    message = _disagreement(call, account, claim.values, splits)
    if count < call.world:
        WORLD.abandon("E_DESYNC", message)
    raise WORLD.error("E_DESYNC", message)  # all of them know, so they are still in step


def _start(group: Any, call: Call, source: Any, target: Any, splits: list[int]) -> Any:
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


def _meet(call: Call, numbers: Sequence[int]) -> None:
    source, target, given, made, *rest = numbers
    shape, width = rest[: call.axes], getattr(torch, call.dtype or "uint8").itemsize
    splits, size = [width * n for n in rest[call.axes :]], max(given, made)
    if config.is_set("TESSERA_DIST_DEBUG"):
        line = f"tessera: rank {call.rank}: {call}, {size:,} bytes, {call.dtype}{shape}"
        sys.stderr.write(line + f": {call.reason}" * bool(call.reason) + "\n")
    with WORLD.lock, torch.inference_mode(False):
        check_rank(call.rank, call.world)
        arrived = time.perf_counter_ns()
        _compare(call, shape, splits)
        met = time.perf_counter_ns()
        if size or splits:
            buffers = _view(source, given, call.on_gpu), _view(target, made, call.on_gpu)
            _complete(call, call.on_gpu, lambda group: _start(group, call, *buffers, splits))
    for listener in LISTENERS:
        listener(Event(call, size, arrived, met, time.perf_counter_ns()))


def perform(description: bytes, numbers: Sequence[int]) -> None:
    """`numbers` has both addresses, both sizes in bytes, the agreed shape and any splits."""
    _meet(_described(description), numbers)


def require_equal_copies(what: str, part: int, digest: int, where: str) -> None:
    """Among all ranks. Those that name the same `part` of a tensor must have the same digest."""
    me = launch()
    call = Call("comparison", tuple(range(me.size)), me.rank, me.size, tag=what, where=where)
    with WORLD.lock:
        _meet(call, (0, 0, 0, 0))
        answers = _from_each(call, bytes((ctypes.c_int64 * 2)(part, digest)))
    parts: dict[bytes, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, answer in enumerate(answers):
        parts[answer[:8]][answer[8:]].append(rank)
    for copies in (x for x in parts.values() if len(x) > 1):
        raise DistributedError(
            f"rank {me.rank}: {what} differs between {' and '.join(map(named, copies.values()))},"
            " which should hold copies of the same values",
            code="E_DESYNC",
            where=where,
            hints="give them the same values, or shard the tensor along that axis of the mesh",
        )


def barrier(ranks: tuple[int, ...], where: str) -> None:
    me = launch()
    _meet(Call("barrier", ranks, me.rank, me.size, where=where), (0, 0, 0, 0))
