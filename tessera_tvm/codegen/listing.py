"""Prints the Target level as text for a person to read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.codegen.llvm_unit import LlvmUnit

if TYPE_CHECKING:
    from tessera_tvm.codegen.gpu.device_code import GpuCode

UNIT = "; Unit"  # the heading of each kernel, and of the host function
_NOISE = r"(?m)^(\s*(#dbg_|\.loc\s|\.cfi_|\.file\s)|!|\.Ltmp\d+:).*\n|, !\w+ !\d+"


def target_text(units: Sequence[LlvmUnit], device: GpuCode | None) -> str:
    """Returns a GPU's kernels, or a CPU's optimized LLVM IR and assembly without debug info."""
    if device is not None:
        return device.text()
    llvm, assembly = zip(*parallel_map(_unit_texts, units), strict=True)
    return "\n".join(["; LLVM IR", *llvm, "; Assembly", *assembly])


def _unit_texts(unit: LlvmUnit) -> tuple[str, str]:
    module = unit.module()
    llvm, assembly = (re.sub(_NOISE, "", module.inspect_source(form)) for form in ("ll", "asm"))
    assembly = assembly.partition("\t.section\t.debug")[0]
    return f"{UNIT}\n{llvm}", f"{UNIT}\n{assembly}"
