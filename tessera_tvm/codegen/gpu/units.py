"""Splits a module's GPU kernels into device code and launchers, and compiles the device code."""

from collections.abc import Sequence

from tvm import ir, tirx

from tessera_tvm.base import config, progress
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.failure import Origin, attribute_errors_to, build_batch
from tessera_tvm.codegen.gpu.device_code import GpuCode, build_unit, check_tools
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.launcher import split_kernel
from tessera_tvm.codegen.gpu.toolchain import DeviceUnit
from tessera_tvm.ir.graph import kernel_calls

_MAX_KERNELS_PER_UNIT = 16


def compile_kernels(
    module: ir.IRModule, target: GpuTarget
) -> tuple[list[tirx.PrimFunc], GpuCode, dict[str, list[str]]]:
    """Returns the host's launchers, the device code, and each kernel's device symbols."""
    check_tools(target)
    kernels: list[DeviceKernel] = []
    launchers: list[tirx.PrimFunc] = []
    origins: dict[str, Origin] = {}
    symbols: dict[str, list[str]] = {}
    for name, call in kernel_calls(module).items():
        origin, first = (name.name_hint, call.span), len(kernels)
        with attribute_errors_to(*origin):
            launchers.append(split_kernel(name, module[name], kernels, target.llvm))
        symbols[name.name_hint] = [kernel.name for kernel in kernels[first:]]
        origins |= dict.fromkeys(symbols[name.name_hint], origin)
    advance = progress.counter(len(kernels), "kernels")

    def build(batch: Sequence[DeviceKernel]) -> DeviceUnit:
        unit = build_batch(lambda x: build_unit(x, target), batch, lambda x: origins[x.name])
        advance(len(batch))
        return unit

    size = min(-(-len(kernels) // config.usable_cores()), _MAX_KERNELS_PER_UNIT) or 1
    units = parallel_map(build, (kernels[n : n + size] for n in range(0, len(kernels), size)))
    return launchers, GpuCode(target, units), symbols
