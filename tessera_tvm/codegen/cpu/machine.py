"""Describes what a CPU target's code requires of the machine that runs it."""

from tvm.target import codegen

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.runtime.artifact import Machine
from tessera_tvm.runtime.cpu_features import INSTRUCTION_SETS


def machine_of(target: CpuTarget) -> Machine:
    """Lists all of the CPU's instruction sets, since LLVM may use more than the plans ask for."""
    enabled = set(map(str, codegen.llvm_get_cpu_features(target.llvm)))
    name = "aarch64" if target.cpu == "generic" and "neon" in enabled else target.cpu
    return Machine(name, target.triple, tuple(x for x in INSTRUCTION_SETS if x in enabled))
