"""Builds small Relax modules for the tests of passes and kernels."""

import dataclasses
from collections import Counter

import numpy as np
from tvm import relax, tirx

import tessera_tvm as tessera
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.ir.builder import Builder, dtype, rank
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import tensor_type
from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.signature import TensorSpec, Tree


def noise(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def _parameters(inputs):
    symbols = {}

    def size(n):
        return symbols.setdefault(n, tirx.Var(n, "int64")) if isinstance(n, str) else n

    specs = [x if isinstance(x, tuple) else (x.shape, x.dtype.name) for x in inputs]
    types = [tensor_type(map(size, shape), of) for shape, of in specs]
    return [relax.Var(f"x{n}", ty) for n, ty in enumerate(types)]


def module_of(function, *inputs):
    """Builds a module that applies `function`. Each input is an array or a (shape, dtype) pair.

    A string in a shape is a symbolic size.
    """
    params = _parameters(inputs)
    blocks = relax.BlockBuilder()
    with blocks.function("main", params):
        result = function(*params)
        blocks.emit_func_output(relax.Tuple(list(result)) if isinstance(result, tuple) else result)
    return blocks.get()


def run(function, *inputs, **options):
    return tessera.compile(module_of(function, *inputs), **options)(*inputs)


def program_of(function, *inputs):
    """Works like `module_of` but returns a `Program`, for code that needs Tessera's builder."""
    with Weights().active() as weights, Builder() as builder:
        params = _parameters(inputs)
        outputs = [builder.emit(x) for x in function(*params)]
        module = builder.finish(params, outputs)
    plain = import_relax(module_of(lambda *xs: xs[0], *inputs)).signature
    specs = [TensorSpec(f"y{n}", dtype(x), (None,) * rank(x)) for n, x in enumerate(outputs)]
    result = Tree("tuple", children=tuple(Tree("tensor", n) for n in range(len(specs))))
    signature = dataclasses.replace(plain, outputs=tuple(specs), result=result)
    return tessera.Program(ImportedModel(module, weights, signature))


def fired(source, *arguments, **options):
    """Counts how often each rule is applied on the way to Schedule IR."""
    program = tessera.import_model(source, *arguments)
    lowering = Lowering(program._imported, check_options(**options))
    lowering.module("schedule")
    return Counter(rewrite.rule for rewrite in lowering.context.rewrites)
