"""Describes what a CPU target's code requires of the machine that runs it."""

from tvm import ir
from tvm.target import codegen

from tessera_tvm.base import amx
from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.loops import USES_AMX
from tessera_tvm.runtime.artifact import Machine
from tessera_tvm.runtime.cpu_features import INSTRUCTION_SETS


def machine_of(target: CpuTarget, kernels: ir.IRModule | None = None) -> Machine:
    """Lists all of the CPU's instruction sets, since LLVM may use more than the plans ask for.

    LLVM never chooses AMX by itself, so that is left out if none of the `kernels` uses it.
    """
    enabled = set(map(str, codegen.llvm_get_cpu_features(target.llvm)))
    if kernels is not None and not any(USES_AMX in x.attrs for x in kernels.functions.values()):
        enabled -= set(amx.SETS)
    name = "aarch64" if target.cpu == "generic" and "neon" in enabled else target.cpu
    return Machine(name, target.triple, tuple(x for x in INSTRUCTION_SETS if x in enabled))
