"""Checks a TIR kernel that a user has changed in a module of Schedule IR or Tile IR."""

from dataclasses import replace

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir import ops
from tessera_tvm.ir.accesses import accesses
from tessera_tvm.ir.block_builder import as_unchecked
from tessera_tvm.ir.edits import KernelEdit
from tessera_tvm.ir.graph import all_values, op_name
from tessera_tvm.ir.loaded_values import checked_arrays, with_check_mark
from tessera_tvm.ir.plan import PLAN, plan_fields
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.sanitize.kernels import check_kernels
from tessera_tvm.passes.tile.run_time_checks import with_run_time_checks


def checked_edit(lowering: Lowering, edit: KernelEdit) -> KernelEdit:
    """Refuses a kernel that is provably wrong, and has the rest checked as it runs.

    The graph cannot gain a guard any more, so a kernel that needs a new one checks every index.
    """
    if edit.level == "tile" and not _is_plain_tir(lowering, edit.original):
        return edit
    unproved, needed = _findings(lowering, edit, edit.replacement)
    if needed and needed - _findings(lowering, edit, edit.original)[1]:
        unproved |= {x.array.name for x in accesses(edit.replacement, {})}
    kernel = with_check_mark(edit.replacement, unproved)
    if edit.level == "tile":  # the pass that adds the checks has run already
        kernel = with_run_time_checks(kernel, lowering.options)
    return replace(edit, replacement=kernel)


def _is_plain_tir(lowering: Lowering, kernel: tirx.PrimFunc) -> bool:
    """Tells whether a kernel of Tile IR came as TIR, and is free of launches and raw pointers."""
    is_fallback = PLAN in kernel.attrs and plan_fields(kernel)["family"] == "fallback"
    return is_fallback and isinstance(lowering.options.target, CpuTarget)


def _findings(
    lowering: Lowering, edit: KernelEdit, kernel: tirx.PrimFunc
) -> tuple[set[str], set[str]]:
    """Returns a kernel's unproved arrays, and the conditions on sizes that it needs guards for."""
    module = ir.IRModule(dict(lowering.module(edit.level).functions_items()))
    module[edit.kernel] = as_unchecked(kernel)
    others = {name for name in module.get_global_vars() if name.name_hint != edit.kernel}
    with Weights(lowering.weights).active(), lowering.options.context().active():
        module = check_kernels(module)
    versions = (function for name, function in module.functions_items() if name not in others)
    checks = (x for x in all_values(module) if op_name(x) == ops.CHECK.name)
    conditions = {str(x.attrs["message"]).rpartition(", when ")[2] for x in checks}
    return {name for function in versions for name in checked_arrays(function)}, conditions
