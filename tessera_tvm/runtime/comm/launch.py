"""Finds this process's rank, and joins the other ranks at the launcher's key-value store."""

import socket
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from tessera_tvm.base import config
from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.comm.internals import default_store

Key = TypeVar("Key", bound=Hashable)

_LAUNCH_HINT = "start every rank with torchrun, which sets RANK, WORLD_SIZE and MASTER_ADDR alike"


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1
    is_launched: bool = False  # otherwise this is a plain process


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns text such as "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(f"{x[0]}-{x[-1]}" if len(x) > 2 else str(x)[1:-1] for x in runs)
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {listed}"


def group_ranks(pairs: Iterable[tuple[int, Key]]) -> dict[Key, str]:
    """Takes (rank, key) pairs, and names the ranks that have each key."""
    groups = defaultdict(list)
    for rank, key in pairs:
        groups[key].append(rank)
    return {key: name_ranks(ranks) for key, ranks in groups.items()}


def _init_error(message: str, hint: str = _LAUNCH_HINT) -> DistributedError:
    rank = config.variable("RANK")
    return DistributedError(f"rank {rank}: " * bool(rank) + message, hints=hint)


def _integer_variable(variable: str) -> int:
    if not (text := config.variable(variable)).isdecimal():
        found = repr(text) if text else "not set"
        raise _init_error(f"{variable} is {found}, and must be a number")
    return int(text)


def launch() -> Launch:
    """Returns this process's rank and the world size, without connecting to anything."""
    if dist.is_available() and dist.is_initialized():
        return Launch(dist.get_rank(), dist.get_world_size(), True)
    if not config.variable("WORLD_SIZE"):
        if config.variable("RANK") not in ("", "0"):
            raise _init_error("RANK is set, but WORLD_SIZE is not")
        return Launch()
    rank, size = _integer_variable("RANK"), _integer_variable("WORLD_SIZE")
    if rank >= size:
        raise _init_error(f"WORLD_SIZE is {size}, which has no such rank")
    if (local := config.local_ranks()) > size:
        raise _init_error(f"WORLD_SIZE is {size}, but this machine has {local} ranks")
    return Launch(rank, size, True)


def polling(seconds: float) -> Iterator[None]:
    """Yields at once, and then after growing pauses, until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause := min(2 * pause, 0.05), left))
        yield


def rank_0_hosts_store() -> bool:
    """Tells whether rank 0's process hosts the store. Under torchrun, the launcher does."""
    return config.variable("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _is_listening(address: tuple[str, int], seconds: float) -> bool:
    """Probes the port, because the store's own client keeps retrying long after its timeout."""
    try:
        socket.create_connection(address, seconds).close()
    except OSError:
        return False
    return True


def _open_store(me: Launch, seconds: float) -> dist.Store:
    if dist.is_initialized():
        return default_store()
    host, port = address = config.variable("MASTER_ADDR"), _integer_variable("MASTER_PORT")
    if not host or port > 65535:
        raise _init_error("MASTER_ADDR and MASTER_PORT do not make an address")
    is_host = me.rank == 0 and rank_0_hosts_store()
    if not is_host and not any(_is_listening(address, seconds) for _ in polling(seconds)):
        raise _init_error(f"rank 0 did not answer at {host}:{port} within {seconds:g} s")
    limit = timedelta(seconds=seconds)
    return dist.TCPStore(host, port, None, is_host, limit, False, multi_tenant=True)


def _disagreement(joined: list[tuple[int, ...]]) -> str:
    """Describes any conflict among the (rank, world size) pairs that processes have announced."""
    sizes = group_ranks((rank, size) for rank, size in joined)
    if len(sizes) > 1:
        each = (f"{size} on {ranks}" for size, ranks in sorted(sizes.items()))
        return f"WORLD_SIZE is {', but '.join(each)}"
    twice = [rank for rank, count in Counter(rank for rank, _ in joined).items() if count > 1]
    return f"several processes have {name_ranks(twice)}" if twice else ""


def _rendezvous(store: dist.Store, me: Launch, seconds: float, linger: float) -> None:
    store.append("joined", f"{me.rank},{me.size} ")  # type: ignore[attr-defined]
    missing, problem = set(range(me.size)), ""
    for _ in polling(seconds):
        try:
            joined = [tuple(map(int, x.split(b","))) for x in store.get("joined").split()]
        except RuntimeError:
            if missing != set(range(me.size)) and 0 not in missing:  # rank 0 gave up first
                break
            raise
        missing.difference_update(rank for rank, _ in joined)
        if (problem := _disagreement(joined)) or not missing:
            break
    if problem or missing:
        time.sleep(linger)  # keeps the store up while the other ranks find the same problem
        absent = f"WORLD_SIZE is {me.size}, but {name_ranks(missing)} did not join in time"
        raise _init_error(problem or absent)


def join(me: Launch, seconds: float, grace: float) -> dist.Store:
    """Returns the store, once every rank has reached it and all agree on how many they are."""
    deadline, is_host = time.monotonic() + seconds, me.rank == 0 and rank_0_hosts_store()
    try:
        attempt = config.variable("TORCHELASTIC_RESTART_COUNT")
        store = dist.PrefixStore(f"tessera{attempt}", _open_store(me, seconds))
        _rendezvous(store, me, deadline - time.monotonic(), grace if is_host else 0)
    except DistributedError:
        raise
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        hint = "check that MASTER_PORT is free, and that rank 0 is running"
        raise _init_error(f"the store at MASTER_ADDR failed: {reason}", hint) from None
    return store
