"""Checks each call of a user's TIR function, since the host passes it bare pointers.

What is provably wrong is refused, and what depends on symbolic sizes is checked at run time. A call
that is right, but not in the host's calling convention, gets a specialized copy of the function.
"""

from tvm import ir, relax, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir import builder
from tessera_tvm.ir.block_builder import UNCHECKED, as_unchecked
from tessera_tvm.ir.graph import all_values, kernel_calls, op_name
from tessera_tvm.ir.loaded_values import with_check_mark
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.rewrite import rewrite, rule
from tessera_tvm.passes.sanitize.kernels.body import check_body
from tessera_tvm.passes.sanitize.kernels.convention import in_host_convention
from tessera_tvm.passes.sanitize.kernels.signature import bind_call

_CALLS = ("call_tir", "call_tir_inplace", "call_tir_with_grad")


def all_unchecked(module: ir.IRModule) -> ir.IRModule:
    """Marks every TIR function in a module that the user has built or changed."""
    return ir.IRModule({name: as_unchecked(f) for name, f in module.functions_items()})


def check_kernels(module: ir.IRModule) -> ir.IRModule:
    """Checks the calls of the functions that are marked, and removes the marks."""
    functions = dict(module.functions_items())
    marked = {n: f.without_attr(UNCHECKED) for n, f in functions.items() if UNCHECKED in f.attrs}
    called = {x.args[0] for x in all_values(module) if op_name(x) in _CALLS}
    if not marked and all(isinstance(functions.get(name), tirx.PrimFunc) for name in called):
        return module

    @rule(*_CALLS, required=True)
    def check_kernel_call(call: ir.Call) -> Value | None:
        name, blocks = call.args[0], builder.current().blocks
        if name in marked:
            bound = bind_call(call, marked[name])
            unproved = check_body(bound)
            kernel, operands = in_host_convention(bound)
            if kernel is not bound.function:
                name = blocks.add_func(with_check_mark(kernel, unproved), name.name_hint)
            else:
                marked[name] = with_check_mark(kernel, unproved)
                if op_name(call) == "call_tir":
                    return None
            return relax.call_tir(name, operands, call.ty)
        if name in called and not isinstance(functions.get(name), tirx.PrimFunc):
            raise CompileError(
                f"{op_name(call)} calls {name}, which is not a TIR function of the module",
                hints="add it through relax.BlockBuilder.current(), or return a module that has it",
            )
        return None

    module = rewrite(module, [check_kernel_call])
    replaced = called - kernel_calls(module).keys()
    kept = (item for item in module.functions_items() if item[0] not in replaced)
    return ir.IRModule({name: marked.get(name, function) for name, function in kept})
