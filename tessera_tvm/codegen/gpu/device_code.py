"""Holds a model's GPU code, which it prints for people and packs for the runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tessera_tvm.base import config
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.gpu import cuda, emulator, rocm
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.toolchain import DeviceUnit, source_of
from tessera_tvm.runtime.artifact import DeviceCode, Launchable

# Each module has `check`, `build` and the file suffixes SOURCE, ASSEMBLY and BINARY.
_PLATFORMS = {"cuda": cuda, "rocm": rocm, "emulator": emulator}


def _platform(target: GpuTarget) -> str:
    return "emulator" if target.emulated else target.vendor


def check_tools(target: GpuTarget) -> str:
    """Returns a description of the target's toolchain, or raises with advice on what to install."""
    return _PLATFORMS[_platform(target)].check(target)


def build_unit(kernels: Sequence[DeviceKernel], target: GpuTarget) -> DeviceUnit:
    return _PLATFORMS[_platform(target)].build(kernels, target)


@dataclass(frozen=True)
class GpuCode:
    target: GpuTarget
    units: Sequence[DeviceUnit]  # the host launches a kernel by its position across all units

    def pack(self, replayable: bool) -> DeviceCode:
        target, emulated = self.target, self.target.emulated
        kernels = tuple(
            Launchable(kernel.name, 0 if emulated else n, kernel.threads, kernel.shared_bytes)
            for n, unit in enumerate(self.units)
            for kernel in unit.kernels
        )
        binaries = [emulator.link(self.units)] if emulated else [x.binary for x in self.units]
        ptx = [x.assembly.encode() for x in self.units] if _platform(target) == "cuda" else []
        checks = config.is_set("TESSERA_KERNEL_ASSERT") or any(
            f"call.{failure}(" in kernel.text
            for unit in self.units
            for kernel in unit.kernels
            for failure in ("fail_check", "bound", "zero_divisor")
        )
        code = kernels, tuple(binaries), tuple(ptx)
        return DeviceCode(target.vendor, target.arch, emulated, replayable, checks, *code)

    def text(self) -> str:
        """Returns a table of the kernels' resources, then their source and their assembly."""
        target, kernels = self.target, [(k, unit) for unit in self.units for k in unit.kernels]
        lines = [f"// {target.vendor}:{target.arch}" + ", for the emulator" * target.emulated]
        for kernel, unit in kernels:
            facts = f"threads={kernel.threads} shared_bytes={kernel.shared_bytes}"
            if used := unit.resources.get(kernel.name):
                facts += "".join(f" {key}={value}" for key, value in vars(used).items())
            lines.append(f"// {kernel.name}: {facts}")
        lines += ["", "// Source", *(kernel.text for kernel, _ in kernels)]
        if not target.emulated:
            lines.append("// PTX" if target.vendor == "cuda" else "// AMDGCN")
            lines += [unit.assembly.partition("\t.amdgpu_metadata")[0] for unit in self.units]
        return "\n".join(lines)

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yields the name and contents of each file that TESSERA_KEEP_PTX keeps."""
        name = _platform(self.target)
        tools = _PLATFORMS[name]
        for n, unit in enumerate(self.units):
            yield f"device{n}.{tools.SOURCE}", source_of(name, unit.kernels).encode()
            yield f"device{n}.{tools.BINARY}", unit.binary
            if unit.assembly:
                yield f"device{n}.{tools.ASSEMBLY}", unit.assembly.encode()
