"""The Target level as text for a person to read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tessera_tvm.codegen.gpu.device_code import GpuCode

UNIT = "; Unit"  # starts each of the parts that LLVM compiled separately


def target_text(units: Sequence[Any], device: GpuCode | None) -> str:
    """A GPU's kernels; or the optimised LLVM IR, then its assembly, less debugging directives."""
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
