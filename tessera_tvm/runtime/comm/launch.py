"""Finds this process's rank, and meets the others at the launcher's store."""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as engine

from tessera_tvm.base import config
from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.comm.internals import default_store

_LAUNCH_HINT = "start every rank with torchrun, which sets RANK, WORLD_SIZE and MASTER_ADDR alike"


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1
    is_launched: bool = False  # otherwise this is a plain process


def named(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(f"{x[0]}-{x[-1]}" if len(x) > 2 else str(x)[1:-1] for x in runs)
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {listed}"


def _refusal(message: str, hint: str = _LAUNCH_HINT) -> DistributedError:
    rank = config.variable("RANK")
    return DistributedError(f"rank {rank}: " * bool(rank) + message, hints=hint)


def _number(variable: str) -> int:
    if not (text := config.variable(variable)).isdecimal():
        raise _refusal(f"{variable} is {repr(text) if text else 'not set'}, and must be a number")
    return int(text)


def launch() -> Launch:
    """It connects to nothing."""
    if engine.is_available() and engine.is_initialized():
        return Launch(engine.get_rank(), engine.get_world_size(), True)
    if not config.variable("WORLD_SIZE"):
        if config.variable("RANK") not in ("", "0"):
            raise _refusal("RANK is set, but WORLD_SIZE is not")
        return Launch()
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank >= size:
        raise _refusal(f"WORLD_SIZE is {size}, which has no such rank")
    if config.local_ranks() > size:
        raise _refusal(f"WORLD_SIZE is {size}, but this machine has {config.local_ranks()} ranks")
    return Launch(rank, size, True)


def polling(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause := min(2 * pause, 0.05), left))
        yield


def hosts_store() -> bool:
    """Whether the store is in rank 0's process. Under torchrun it is in the launcher's."""
    return config.variable("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _is_listening(address: tuple[str, int], seconds: float) -> bool:
    """The store's own client goes on trying long after its timeout."""
    try:
        socket.create_connection(address, seconds).close()
    except OSError:
        return False
    return True


def _store(me: Launch, seconds: float) -> Any:
    if engine.is_initialized():
        return default_store()
    address = config.variable("MASTER_ADDR"), _number("MASTER_PORT")
    if not address[0] or address[1] > 65535:
        raise _refusal("MASTER_ADDR and MASTER_PORT do not make an address")
    is_host = me.rank == 0 and hosts_store()
    if not is_host and not any(_is_listening(address, seconds) for _ in polling(seconds)):
        raise _refusal(f"rank 0 did not answer at {address[0]}:{address[1]} within {seconds:g} s")
    limit = timedelta(seconds=seconds)
    return engine.TCPStore(*address, None, is_host, limit, False, multi_tenant=True)


def _disagreement(claims: list[tuple[int, ...]]) -> str:
    sizes = {size: [rank for rank, own in claims if own == size] for _, size in claims}
    if len(sizes) > 1:
        each = (f"{size} on {named(ranks)}" for size, ranks in sorted(sizes.items()))
        return f"WORLD_SIZE is {', but '.join(each)}"
    twice = [rank for rank, count in Counter(rank for rank, _ in claims).items() if count > 1]
    return f"several processes have {named(twice)}" if twice else ""


def _meet(store: Any, me: Launch, seconds: float, linger: Callable[[], None]) -> None:
    store.append("claims", f"{me.rank},{me.size} ")
    missing, problem = set(range(me.size)), ""
    for _ in polling(seconds):
        try:
            claims = [tuple(map(int, x.split(b","))) for x in store.get("claims").split()]
        except RuntimeError:
            if missing != set(range(me.size)) and 0 not in missing:  # rank 0 gave up first
                break
            raise
        missing.difference_update(rank for rank, _ in claims)
        if (problem := _disagreement(claims)) or not missing:
            break
    if problem or missing:
        linger()
        absent = f"WORLD_SIZE is {me.size}, but {named(missing)} did not join in time"
        raise _refusal(problem or absent)


def join(me: Launch, seconds: float, grace: float) -> Any:
    """The store, once every rank has reached it and all agree on how many they are."""
    deadline, is_host = time.monotonic() + seconds, me.rank == 0 and hosts_store()
    try:
        attempt = config.variable("TORCHELASTIC_RESTART_COUNT")
        store = engine.PrefixStore(f"tessera{attempt}", _store(me, seconds))
        _meet(store, me, deadline - time.monotonic(), lambda: time.sleep(grace * is_host))
    except DistributedError:
        raise
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        hint = "check that MASTER_PORT is free, and that rank 0 is running"
        raise _refusal(f"the store at MASTER_ADDR failed: {reason}", hint) from None
    return store
