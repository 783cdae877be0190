"""What Tessera takes from the process's environment. No other module reads it."""

from __future__ import annotations

import math
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path


def c_compiler() -> list[str]:
    """The command that $CC names, or an empty list if it is not set."""
    command = os.environ.get("CC", "").strip()
    if shutil.which(command):  # an unquoted path may hold spaces
        return [command]
    try:
        return shlex.split(command)
    except ValueError:
        return [command]


def usable_cores() -> int:
    """How many cores this process may keep busy, given its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0))
    quotas = cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, min([cores, *map(math.ceil, quotas)]))


def cpu_quotas(membership: Path, root: Path) -> Iterator[float]:
    """The quota, in cores, of each cgroup that holds the process, ancestors included."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            words = " ".join(_read(mount / folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
