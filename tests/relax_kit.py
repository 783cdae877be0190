"""Builds small Relax modules for the tests of passes and kernels."""

import numpy as np
from tvm import relax, tirx

import tessera_tvm as tessera
from tessera_tvm.ir.types import tensor_type


def noise(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def module_of(function, *inputs):
    """A module that applies `function` to inputs like these arrays, or (shape, dtype) pairs.

    A string in a shape is a symbolic size.
    """
    symbols = {}

    def size(n):
        return symbols.setdefault(n, tirx.Var(n, "int64")) if isinstance(n, str) else n

    specs = [x if isinstance(x, tuple) else (x.shape, x.dtype.name) for x in inputs]
    params = [
        relax.Var(f"x{n}", tensor_type(map(size, shape), dtype))
        for n, (shape, dtype) in enumerate(specs)
    ]
    blocks = relax.BlockBuilder()
    with blocks.function("main", params):
        result = function(*params)
        blocks.emit_func_output(relax.Tuple(list(result)) if isinstance(result, tuple) else result)
    return blocks.get()


def run(function, *inputs, **options):
    return tessera.compile(module_of(function, *inputs), **options)(*inputs)
