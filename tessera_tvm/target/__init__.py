"""The machine that code is generated for."""

from __future__ import annotations

from typing import Any

import tvm

from tessera_tvm.errors import OptionError
from tessera_tvm.target import cpu, gpu
from tessera_tvm.target.cpu import CpuTarget
from tessera_tvm.target.gpu import GpuTarget

__all__ = ["CpuTarget", "GpuTarget", "Target", "resolve"]

Target = CpuTarget | GpuTarget


def resolve(target: Any, cores: int) -> Target:
    """The description of what a user named as `target`."""
    if isinstance(target, Target):
        return target
    kind, _, name = target.partition(":") if isinstance(target, str) else ("", "", "")
    if isinstance(target, tvm.target.Target):
        kind, name = target.kind.name, str(target.attrs.get("arch", target.attrs.get("mcpu", "")))
        if kind == "llvm":
            return cpu.from_llvm(target.attrs, cores)
    if kind in ("cpu", "llvm"):
        return cpu.named(name, cores)
    if kind in gpu.VENDORS:
        return gpu.named(kind, name)
    raise OptionError(
        f"there is no back end for the target {target!r}",
        hints='use "cpu", "cuda" or "rocm", or name a kind: "cpu:x86-64-v3", "cuda:sm_90"',
    )
