"""Runs a user's own pass, which may add kernels through `relax.BlockBuilder.current()`."""

from contextlib import nullcontext

import tvm
from tvm import ir, relax
from tvm.ir.transform import Pass, PassContext, Sequential

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir.block_builder import current_block_builder


def run_extra_pass(extra: Pass, module: ir.IRModule, opt_level: int) -> ir.IRModule:
    """Runs a pass whatever its own opt level is, since the options have chosen it already."""
    if isinstance(extra, Sequential):
        for part in extra.passes:
            for needed in part.info.required:
                module = tvm.get_global_func(needed)()(module)
            module = run_extra_pass(part, module, opt_level)
        return module
    blocks, earlier = relax.BlockBuilder(module), set(module.get_global_vars())
    with _context_at(opt_level), current_block_builder(blocks):
        module = extra(module)
    functions = dict(module.functions_items())
    added = {n: f for n, f in blocks.get().functions_items() if n not in earlier | functions.keys()}
    if taken := {x.name_hint for x in added} & {x.name_hint for x in functions}:
        hint = "add all of a pass's kernels through one builder"
        raise CompileError(f"the pass added two functions called {min(taken)}", hints=hint)
    return ir.IRModule(functions | added) if added else module


def _context_at(opt_level: int) -> PassContext | nullcontext[None]:
    """Returns a context in which a pass sees the level of the compilation.

    A context with instruments is kept as it is, since entering a copy would restart them.
    """
    outer = PassContext.current()
    if outer.instruments or opt_level in (outer.opt_level, min(outer.opt_level, 2)):
        return nullcontext()
    lists = list(outer.required_pass), list(outer.disabled_pass)
    return PassContext(opt_level, *lists, config=dict(outer.config))
