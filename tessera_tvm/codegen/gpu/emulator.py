"""Compiles GPU kernels for the CPU, into a library that is also the emulated device's driver."""

import shutil
from collections.abc import Sequence
from functools import cache
from importlib import resources

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.toolchain import DeviceUnit, header, run_tool, source_of
from tessera_tvm.codegen.link import toolchain_error

SOURCE, ASSEMBLY, BINARY = "cc", "s", "o"
_FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -fno-exceptions -fno-strict-aliasing -fwrapv -w"
_FLAGS += " -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none"  # fibers jump between stacks


def check(target: GpuTarget | None = None) -> str:
    """Returns the path of a C++ compiler, or raises if there is none."""
    if path := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return path
    message = "the emulator needs a C++ compiler, and none was found"
    raise toolchain_error(message, "`apt install g++`")


def _compile(source: str, level: str) -> bytes:
    return run_tool([check(), *_FLAGS.split(), level, "-c"], {"unit.cc": source.encode()}, "unit.o")


def build(kernels: Sequence[DeviceKernel], target: GpuTarget) -> DeviceUnit:
    limits = f"{target.warp}, {target.shared_bytes}"
    entries = (
        f"ENTRY({x.name}, {len(x.parameters) + 2}, {x.threads}, {limits})\n" for x in kernels
    )
    return DeviceUnit(kernels, _compile(source_of("emulator", kernels) + "".join(entries), "-O1"))


@cache
def _compiled_driver() -> bytes:
    nodes = (resources.files("tessera_tvm.runtime") / "native/graph_nodes.h").read_text()
    own = map(header, ("emulator.cc", "emulated_driver.cc", "emulated_streams.cc"))
    return _compile("\n".join((source_of("emulator", ()), nodes, *own)), "-O2")


def link(units: Sequence[DeviceUnit]) -> bytes:
    binaries = [_compiled_driver(), *(unit.binary for unit in units)]
    objects = {f"{n}.o": binary for n, binary in enumerate(binaries)}
    flags = ["-shared", "-Wl,-Bsymbolic", "-Wl,-z,defs", "-Wl,--as-needed", "-pthread"]
    return run_tool([check(), *flags], objects, "device.so", "-ldl", "-lm")
