"""Describes the machine that code is generated for, from the `target` that a user names."""

from dataclasses import replace

import tvm

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.target import cpu, gpu
from tessera_tvm.base.target.cpu import CpuTarget
from tessera_tvm.base.target.gpu import GpuTarget

__all__ = ["CpuTarget", "GpuTarget", "Target", "described_cores", "resolve"]

Target = CpuTarget | GpuTarget

# For each kind of `tvm.target.Target`, the attributes that Tessera reads.
_READ = {"llvm": "mcpu mtriple mattr num-cores", "cuda": "arch", "rocm": "mcpu"}
# TVM and its tags fill these in. They are ignored, since Tessera's own tables describe the device.
_DESCRIPTIVE = """device model mtriple thread_warp_size max_num_threads max_threads_per_block
    max_shared_memory_per_block registers_per_block l2_cache_size_bytes"""


def resolve(target: object, cores: int) -> Target:
    """Turns a user's `target`, such as "cuda:sm_90" or a TVM target, into a description."""
    if isinstance(target, Target):
        return target
    kind, _, name = target.partition(":") if isinstance(target, str) else ("", "", "")
    if isinstance(target, tvm.target.Target) and target.kind.name in _READ:
        return _from_tvm(target, cores)
    if kind in ("cpu", "llvm"):
        return cpu.named(name, cores)
    if kind in gpu.VENDORS:
        return gpu.named(kind, name)
    raise OptionError(
        f"there is no back end for the target {target!r}",
        hints='use "cpu", "cuda" or "rocm", or name a kind: "cpu:x86-64-v3", "cuda:sm_90"',
    )


def described_cores(target: object) -> int | None:
    """Returns the `num-cores` of a TVM target, if it has one."""
    cores = target.attrs.get("num-cores") if isinstance(target, tvm.target.Target) else None
    return int(cores) if cores is not None and int(cores) > 0 else None


def _from_tvm(target: tvm.target.Target, cores: int) -> Target:
    kind, attributes = target.kind.name, target.attrs
    known = f"{_READ[kind]} {_DESCRIPTIVE}".split()
    for name in map(str, attributes):
        if name not in known and not name.startswith("feature."):
            raise OptionError(
                f"the target's attribute {name!r} would change nothing",
                where="target",
                hints=f"leave it out; Tessera reads {', '.join(_READ[kind].split())}",
            )
    if kind == "llvm":
        return cpu.from_llvm(attributes, cores)
    device = gpu.named(kind, str(attributes.get(_READ[kind], "")))
    if target.host is None:
        return device
    if target.host.kind.name != "llvm":
        message = f"there is no back end for the host {target.host.kind.name!r}"
        raise OptionError(message, where="target", hints='use an "llvm" host, or none')
    return replace(device, host=_from_tvm(target.host, 1))  # type: ignore[arg-type]
