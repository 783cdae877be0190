"""Reads environment variables and resource limits. No other module does, apart from `affinity`."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tessera_tvm.base import affinity
from tessera_tvm.base.errors import OptionError

DEFAULT_DEBUG_ROOT = Path("tessera-debug")
_VARIABLES = """CACHE_DIR CACHE_GB DEBUG_DIR DEBUG_IR DISABLE_AMX DISABLE_CACHE DISABLE_FUSION
    DISABLE_PIPELINE DISABLE_PROGRESS DISABLE_TENSORCORES DIST_DEBUG DIST_TIMEOUT DUMP_STATE
    KEEP_PTX KERNEL_ASSERT LOG_LEVEL PROF_TRACE"""


def variable(name: str) -> str:
    """Returns an environment variable without surrounding spaces, or "" if it is not set."""
    return os.environ.get(name, "").strip()


def c_compiler() -> list[str]:
    """Returns the command that $CC names, or an empty list if it is not set."""
    import shlex
    import shutil

    command = variable("CC")
    if shutil.which(command):  # an unquoted path may hold spaces
        return [command]
    try:
        return shlex.split(command)
    except ValueError:
        return [command]


def is_set(name: str) -> bool:
    """Tells whether a switch such as TESSERA_DEBUG_IR is on."""
    return variable(name).lower() not in ("", "0", "false", "no", "off")


def debug_root() -> Path:
    return Path(os.environ.get("TESSERA_DEBUG_DIR") or DEFAULT_DEBUG_ROOT)


def chosen_cache_folder() -> Path | None:
    chosen = os.environ.get("TESSERA_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else None


def cache_folder() -> Path:
    return chosen_cache_folder() or Path(os.path.expanduser("~/.tessera/autotune"))


def kernel_folder() -> Path:
    return Path(chosen_cache_folder() or os.path.expanduser("~/.tessera"), "kernels")


def model_folder() -> Path:
    return kernel_folder().with_name("models")


def cache_bytes() -> int:
    """Returns the size limit of the folder of compiled models."""
    text = variable("TESSERA_CACHE_GB") or "4"
    if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]*)?", text):
        raise OptionError(f"TESSERA_CACHE_GB is {text!r}", hints="give a number of gigabytes")
    return int(float(text) * 2**30)


def local_ranks() -> int:
    """Returns how many ranks share this machine."""
    count = variable("LOCAL_WORLD_SIZE")
    return max(int(count), 1) if count.isdecimal() else 1


def distributed_timeout() -> float:
    text = variable("TESSERA_DIST_TIMEOUT") or "300"
    if not re.fullmatch(r"\d{1,7}(\.\d*)?", text) or float(text) < 1:
        message = f"TESSERA_DIST_TIMEOUT is {text!r}"
        raise OptionError(message, phase="run", hints="give a number of seconds, 1 or more")
    return float(text)


def configure_nccl() -> None:
    """Has NCCL raise its failures rather than end the process, and log under TESSERA_DIST_DEBUG."""
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    if is_set("TESSERA_DIST_DEBUG"):
        os.environ.setdefault("NCCL_DEBUG", "INFO")


def rocm_root() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def tessera_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("TESSERA_")}


def misspelt_variables() -> dict[str, str]:
    """Maps each unknown variable to a known one that it resembles. The rest may not be ours."""
    known, found = _VARIABLES.split(), {}
    for name in tessera_variables():
        ending = name.removeprefix("TESSERA_")
        if ending not in known:
            from difflib import get_close_matches

            if close := get_close_matches(ending.upper(), known, 1):
                found[name] = f"TESSERA_{close[0]}"
    return found


def use_temporary_folder(folder: Path) -> None:
    """Sends the temporary files of this process, and of those that it starts, to `folder`."""
    import tempfile

    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


def free_memory() -> int:
    """Returns the bytes that the process could still use, given the machine and its container."""
    available = re.search(r"MemAvailable:\s*(\d+) kB", _read(Path("/proc/meminfo")))
    page = os.sysconf("SC_PAGE_SIZE")
    free = 1024 * int(available[1]) if available else os.sysconf("SC_AVPHYS_PAGES") * page
    group = Path("/sys/fs/cgroup")
    limit, used = _read(group / "memory.max").strip(), _read(group / "memory.stat")
    anonymous = re.search(r"^anon (\d+)", used, re.MULTILINE)
    return min(free, int(limit) - int(anonymous[1])) if limit.isdigit() and anonymous else free


def usable_cores() -> int:
    """Returns how many cores this process may use, given its affinity, quotas and other ranks."""
    cores, ranks = affinity.allowed_cpus(), local_ranks()
    quotas = cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    shared = min([os.cpu_count() or cores, *map(math.ceil, quotas)])
    return max(1, min(cores, shared // ranks))


def default_threads() -> int:
    """Returns the usable cores, or the first number in OMP_NUM_THREADS if that is lower."""
    asked = re.fullmatch(r"\+?0*([1-9][0-9]{0,8})\s*(,.*)?", variable("OMP_NUM_THREADS"))
    return min(usable_cores(), int(asked[1])) if asked else usable_cores()


def cpu_quotas(membership: Path, root: Path) -> Iterator[float]:
    """Yields the quota, in cores, of each cgroup that holds the process, ancestors included."""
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
