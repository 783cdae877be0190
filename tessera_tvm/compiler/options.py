"""The options of a compilation, checked before any work starts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm

from tessera_tvm import config
from tessera_tvm.errors import OptionError
from tessera_tvm.passes.context import Context, Probe
from tessera_tvm.passes.pipeline import disabled_names
from tessera_tvm.runtime.model import resolve_threads
from tessera_tvm.target import CpuTarget, resolve


@dataclass(frozen=True)
class Options:
    target: CpuTarget
    opt_level: int
    disabled: frozenset[str]
    extra_passes: tuple[Any, ...]
    guards: bool
    probe: Probe = field(default_factory=Probe)

    def context(self) -> Context:
        return Context(self.target, self.opt_level, self.disabled, self.guards, self.probe)


def check_options(
    target: Any = "cpu",
    opt_level: int = 2,
    disabled_passes: Iterable[str] = (),
    extra_passes: Iterable[Any] = (),
    threads: int | None = None,
    guards: bool = True,
) -> Options:
    if isinstance(opt_level, bool) or opt_level not in (0, 1, 2, 3):
        raise OptionError(
            f"there is no opt level {opt_level!r}",
            where="opt_level",
            hints=["use 0 (plain loops), 1 (no fusion) or 2 (everything)"],
        )
    extra = _several(extra_passes)
    for candidate in extra:
        if not isinstance(candidate, tvm.transform.Pass):
            raise OptionError(
                f"{candidate!r} is not a TVM pass",
                where="extra_passes",
                hints=["give an instance, or wrap a function with tvm.transform.module_pass"],
            )
    disabled = disabled_names(_several(disabled_passes))
    if config.is_set("TESSERA_DISABLE_FUSION"):
        disabled |= {"fuse"}
    cpu = resolve(target, resolve_threads(threads))
    return Options(cpu, int(opt_level), disabled, extra, bool(guards))


def _several(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
