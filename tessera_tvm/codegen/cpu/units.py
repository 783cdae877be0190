"""Names a module's CPU kernels after their contents, and groups them into units for LLVM."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import ir, tirx

from tessera_tvm.base.cache import cache_key
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.codegen.abi import SYMBOL, symbol_of
from tessera_tvm.codegen.cpu.kernels import is_from_tvm, lower_kernel
from tessera_tvm.codegen.failure import Origin, build_batch
from tessera_tvm.codegen.llvm_unit import LlvmUnit, object_key, serialized
from tessera_tvm.ir.graph import kernel_calls
from tessera_tvm.ir.loops import routines_of
from tessera_tvm.ir.ops import FAILURE
from tessera_tvm.ir.plan import PLAN

# Sizes are in bytes of serialized TIR, to which LLVM's time is roughly proportional. An empty unit
# takes as long as 20 kB do, since TVM adds its float16 conversions to each.
_MAX_BATCHED_KERNEL = 100_000  # a larger kernel has its own unit, which other models can reuse
_MAX_BATCH = 250_000


@dataclass(frozen=True)
class CpuKernel:
    name: ir.GlobalVar
    function: tirx.PrimFunc  # with its symbol
    key: str
    size: int
    origin: Origin


# For the body of each kernel, the compressed JSON of a function that has an equal one.
SerializedKernels = dict[tirx.Stmt, bytes]


def name_kernels(
    module: ir.IRModule, llvm: tvm.target.Target
) -> tuple[ir.IRModule, list[CpuKernel], SerializedKernels]:
    """Returns the module with a symbol on each kernel, and its kernels without the duplicates.

    A kernel's symbol is derived from its contents, so that other models can share its object file.
    The routines that the kernels call are listed too, each with the origin of its first caller.
    Serializing is slow, so the text that was hashed is returned too, for the cache to store.
    """
    functions, calls = dict(module.functions_items()), kernel_calls(module)
    texts: SerializedKernels = {}

    def identify(name: ir.GlobalVar) -> CpuKernel:
        function = functions[name]
        stem = re.sub(r"_\d+$", "", symbol_of(name, function))
        tir = serialized(_without_descriptions(function).with_attr(SYMBOL, stem))
        texts[function.body] = zlib.compress(tir, 1)
        key, origin = object_key(tir, llvm), (name.name_hint, calls[name].span)
        return CpuKernel(
            name, function.with_attr(SYMBOL, f"{stem}_{key[:12]}"), key, len(tir), origin
        )

    distinct: dict[str, CpuKernel] = {}
    for kernel in parallel_map(identify, calls):
        functions[kernel.name] = kernel.function
        distinct.setdefault(kernel.key, kernel)
    routines: dict[str, CpuKernel] = {}
    for kernel in distinct.values():
        for symbol in (x for x in routines_of(kernel.function) if x not in routines):
            name = module.get_global_var(symbol)
            tir = serialized(function := functions[name].with_attr(SYMBOL, symbol))
            key, texts[function.body] = object_key(tir, llvm), zlib.compress(tir, 1)
            routines[symbol] = CpuKernel(name, function, key, len(tir), kernel.origin)
    return ir.IRModule(functions), [*distinct.values(), *routines.values()], texts


def _without_descriptions(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Drops the attributes that change no code, so that checks of the same form are equal."""
    function = function.without_attr(FAILURE)
    return function if is_from_tvm(function) else function.without_attr(PLAN)


def batches(kernels: Sequence[CpuKernel]) -> list[list[CpuKernel]]:
    """Groups the small kernels. The largest group comes first, so that threads finish together.

    Groups depend on neither the cache nor the cores, and a kernel's code is the same in any group.
    """
    alone: list[list[CpuKernel]] = []
    shared: list[list[CpuKernel]] = []
    for kernel in kernels:
        # A user's TIR may import LLVM functions, whose names could clash with another kernel's.
        # A routine, which has no plan, must not be inlined into its callers.
        is_apart = is_from_tvm(kernel.function) or PLAN not in kernel.function.attrs
        if kernel.size > _MAX_BATCHED_KERNEL or is_apart:
            alone.append([kernel])
        elif shared and _size(shared[-1]) + kernel.size <= _MAX_BATCH:
            shared[-1].append(kernel)
        else:
            shared.append([kernel])
    return sorted([*alone, *shared], key=_size, reverse=True)


def _size(batch: Sequence[CpuKernel]) -> int:
    return sum(kernel.size for kernel in batch)


def compile_batch(batch: Sequence[CpuKernel], llvm: tvm.target.Target, cached: bool) -> bytes:
    """Returns one object file that holds all of a batch's kernels."""

    def build(kernels: Sequence[CpuKernel]) -> bytes:
        key = cache_key(*(kernel.key for kernel in kernels)) if cached else None
        return kernel_unit([(x.name, x.function) for x in kernels], llvm, key).object_file()

    return build_batch(build, batch, lambda kernel: kernel.origin)


def kernel_unit(
    kernels: Sequence[tuple[ir.GlobalVar, tirx.PrimFunc]],
    llvm: tvm.target.Target,
    key: str | None = None,
) -> LlvmUnit:
    return LlvmUnit(lambda: [lower_kernel(*kernel, llvm) for kernel in kernels], llvm, key)
