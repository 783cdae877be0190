"""Describes a CPU by the properties that kernel plans are derived from."""

import contextlib
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import tvm
import tvm_ffi
from tvm.target import codegen

from tessera_tvm.base import amx
from tessera_tvm.base.errors import OptionError

_TRIPLES = {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu"}
_ALIASES = {"avx2": "x86-64-v3", "avx512": "x86-64-v4", "neon": "aarch64", "arm64": "aarch64"}
_HINT = 'use "cpu" for this machine, or name one: "cpu:x86-64-v3", "cpu:znver4", "cpu:aarch64"'

# Instruction sets that generated code can use, and that a loaded artifact therefore asks for.
_INSTRUCTION_SETS = """sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2 movbe avx512f
    avx512bw avx512cd avx512dq avx512vl avx512vbmi avx512vnni avxvnni avx512bf16 neon sve dotprod
    i8mm bf16 amx-tile amx-int8 amx-bf16"""


@dataclass(frozen=True)
class CpuTarget:
    """A CPU. Plans read its widths, caches and cores, never its name."""

    cpu: str
    triple: str
    attributes: tuple[str, ...]  # LLVM's mattr, on top of what `cpu` implies
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    cores: int
    bfloat16_dot: bool = False  # whether bfloat16 GEMMs use dot-product instructions on that dtype
    strict: bool = False  # whether results must be bit-identical to those of every other target

    @property
    def llvm(self) -> tvm.target.Target:
        return _llvm_target(self.cpu, self.triple, self.attributes)

    @property
    def has_amx(self) -> bool:
        """Whether kernels may use Intel AMX, whose tiles they fill with 64-byte vectors."""
        return self.vector_bytes == 64 and set(amx.SETS) <= set(self.features)

    def without_amx(self) -> Self:
        return replace(self, features=tuple(x for x in self.features if x not in amx.SETS))

    def lanes(self, dtype: str = "float32") -> int:
        """Returns the elements in a vector register. Narrow types are computed in 32-bit lanes."""
        return self.vector_bytes // (8 if dtype.endswith("64") else 4)


def from_llvm(options: tvm_ffi.Map, cores: int) -> CpuTarget:
    triple = str(options.get("mtriple", _host_triple()))
    attributes = tuple(map(str, options.get("mattr", ())))
    name = str(options.get("mcpu", "generic"))
    if name not in codegen.llvm_get_cpu_archlist(_llvm_target("generic", triple, ())):
        hints = ["give the mtriple that it belongs to", _HINT]
        raise OptionError(
            f"LLVM knows no CPU called {name!r} for {triple}", where="target", hints=hints
        )
    return _describe(name, triple, attributes, cores)


def named(name: str, cores: int) -> CpuTarget:
    if name in ("", "native"):
        return _host(cores)
    name = _ALIASES.get(name, name)
    if name == "aarch64":
        return _describe("generic", _TRIPLES[name], ("+neon",), cores)
    for triple in _TRIPLES.values():
        if name in codegen.llvm_get_cpu_archlist(_llvm_target("generic", triple, ())):
            return _describe(name, triple, (), cores)
    raise OptionError(f"LLVM knows no CPU called {name!r}", hints=[_HINT])


def _llvm_target(cpu: str, triple: str, attributes: tuple[str, ...]) -> tvm.target.Target:
    options = {"kind": "llvm", "mcpu": cpu, "mtriple": triple}
    return tvm.target.Target(options | ({"mattr": list(attributes)} if attributes else {}))


def _host_triple() -> str:
    return _TRIPLES.get(platform.machine()) or str(codegen.llvm_get_system_triple())


def _host(cores: int) -> CpuTarget:
    """Describes this machine feature by feature, as a hypervisor may hide what its name implies."""
    cpu, triple = str(codegen.llvm_get_system_cpu()), _host_triple()
    present = tvm_ffi.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    implied = codegen.llvm_get_cpu_features(_llvm_target(cpu, triple, ()))
    attributes = sorted(
        f"{'+' if on else '-'}{name}"
        for name, on in present.items()
        if (name in implied and not on)
        or (name not in implied and on and name in _INSTRUCTION_SETS.split())
    )
    host = replace(_describe(cpu, triple, tuple(attributes), cores), **_host_caches())
    return host if host.has_amx and amx.is_usable() else host.without_amx()


def _host_caches() -> dict[str, Any]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError):
            kind, level, size = ((cache / f).read_text().strip() for f in ("type", "level", "size"))
            if kind != "Instruction" and level in ("1", "2") and re.fullmatch(r"[1-9]\d*K", size):
                sizes[f"l{level}_bytes"] = int(size[:-1]) * 1024
    return sizes


def _describe(cpu: str, triple: str, attributes: tuple[str, ...], cores: int) -> CpuTarget:
    present = codegen.llvm_get_cpu_features(_llvm_target(cpu, triple, attributes))
    features = tuple(name for name in _INSTRUCTION_SETS.split() if name in present)
    width = 64 if "avx512f" in features else 32 if "avx" in features else 16
    return CpuTarget(
        cpu,
        triple,
        attributes,
        features,
        vector_bytes=width,
        registers=32 if width == 64 or "neon" in features else 16,
        l1_bytes=32 << 10,
        l2_bytes=1 << 20 if width == 64 else 512 << 10,
        cores=cores,
        bfloat16_dot="avx512bf16" in features or "bf16" in features,
    )
