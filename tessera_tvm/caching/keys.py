"""The parts of a cached model's key that do not come from the model: options, machine and tools.

A key is a mapping of named parts, so that a miss can say which of them changed. A stale hit is a
wrong answer, so whatever cannot be put in a key raises `Uncached`, and the model is compiled.
"""

import contextlib
import functools
import itertools
import logging
import os
import platform
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from tessera_tvm.base import amx, config, legalizations
from tessera_tvm.base.cache import compiler_version
from tessera_tvm.base.database_scope import current_database
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.privacy import RECORD_NAMES
from tessera_tvm.base.tvm_import import is_tvm_imported
from tessera_tvm.runtime import cpu_features

Parts = Mapping[str, object]  # the name of each part, and a value whose `repr` identifies it

_OBSERVING_VARIABLES = ("TESSERA_DEBUG_IR", "TESSERA_KEEP_PTX")
# These change no compiled code. Any other TESSERA_ variable is part of the key.
_HARMLESS_VARIABLES = ("CACHE_", "DEBUG_DIR", "DISABLE_PROGRESS", "DIST_", "DUMP_", "LOG_", "PROF_")
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "flags", "CPU ", "Features")


class Uncached(Exception):
    """A model cannot come from the cache. The message says why, and can follow "since"."""


def check_enabled() -> None:
    """Raises `Uncached` if the cache is turned off, or the passes are watched or steered."""
    for name in ("TESSERA_DISABLE_CACHE", *_OBSERVING_VARIABLES):
        if config.is_set(name):
            raise Uncached(f"{name} is set")
    if LOG.isEnabledFor(logging.DEBUG):
        raise Uncached("the log shows each pass")
    if is_tvm_imported():
        from tvm.ir.transform import PassContext

        outer = PassContext.current()
        settings = outer.instruments, outer.disabled_pass, outer.required_pass, outer.config
        if any(map(len, settings)):
            raise Uncached("a PassContext observes or changes the passes")
        if legalizations.may_be_replaced():
            raise Uncached("an operator of TVM's may have a legalization of your own")
    if current_database() is not None:
        raise Uncached("a MetaSchedule database is in scope")


def machine() -> Parts:
    """Returns the facts about this machine and process that can change the compiled code."""
    harmless = tuple(f"TESSERA_{start}" for start in _HARMLESS_VARIABLES)
    variables = config.tessera_variables().items()
    return {
        "Tessera or its libraries": compiler_version(),
        "the CPU": cpu_identity(),
        "the C compiler or C library": (config.variable("CC"), platform.libc_ver()),
        "the TESSERA_ variables": sorted(x for x in variables if not x[0].startswith(harmless)),
    }


def tuning_records() -> list[tuple[str, int, int]]:
    """Returns a value that changes whenever a tuning record does."""
    found = []
    with contextlib.suppress(OSError), os.scandir(config.cache_folder()) as files:
        # The suffix comes first, since the pattern is slow to compile and most folders need none.
        candidates = (x for x in files if x.name.endswith(".json"))
        for file in (x for x in candidates if fnmatch(x.name, RECORD_NAMES)):
            with contextlib.suppress(OSError):
                found.append((file.name, file.stat().st_ino, file.stat().st_mtime_ns))
    return sorted(found)


@functools.cache
def cpu_identity() -> tuple[str, ...]:
    """Returns what decides the target "cpu": this CPU's model, instruction sets and cache sizes."""
    try:
        with open("/proc/cpuinfo") as file:
            first = list(itertools.takewhile(str.strip, file))  # a blank line ends each core
        facts = [platform.machine(), *sorted(cpu_features.supported_sets())]
    except OSError as error:
        raise Uncached(f"the CPU cannot be identified: {error}") from None
    if "amx-tile" in facts and not amx.is_usable():
        facts.append("without AMX")
    facts += [line for line in first if line.startswith(_CPU_FIELDS)]
    for size in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")):
        with contextlib.suppress(OSError):
            facts.append(size.read_text())
    return tuple(facts)
