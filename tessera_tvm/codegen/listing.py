"""Prints the Target level as text for a person to read."""

import re
from collections.abc import Sequence

from tessera_tvm.codegen.gpu.device_code import GpuCode
from tessera_tvm.codegen.llvm_unit import LlvmUnit

UNIT = "; Unit"  # the heading of each part that LLVM compiled separately


def target_text(units: Sequence[LlvmUnit], device: GpuCode | None) -> str:
    """Returns a GPU's kernels, or a CPU's optimized LLVM IR and assembly without debug info."""
    if device is not None:
        return device.text()
    noise = re.compile(r"^(\s*(#dbg_|\.loc\s|\.cfi_|\.file\s)|!|\.Ltmp\d+:).*\n|, !\w+ !\d+", re.M)
    llvm = [noise.sub("", unit.module().inspect_source("ll")) for unit in units]
    assembly = [
        noise.sub("", unit.module().inspect_source("asm")).partition("\t.section\t.debug")[0]
        for unit in units
    ]
    llvm, assembly = ([f"{UNIT}\n{part}" for part in parts] for parts in (llvm, assembly))
    return "\n".join(["; LLVM IR", *llvm, "; Assembly", *assembly])
