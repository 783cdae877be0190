import sys

import numpy as np

from tessera_tvm import graph, tensor

EDGES = [
    0.0,
    -0.0,
    1e-40,
    1e-8,
    0.5,
    -1,
    1,
    2.5,
    -3.5,
    20,
    -100,
    100,
    3e38,
    np.inf,
    -np.inf,
    np.nan,
]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def together(build, *arrays):
    """Computes the dict of tensors that `build` returns as one program, to compile only once."""
    results = graph.module(build)(*map(tensor.from_numpy, arrays))
    return {name: x.numpy() for name, x in results.items()}


def assert_all_close(found, expected, rtol=2e-6, atol=1e-6):
    for name, wanted in expected.items():
        assert found[name].shape == np.shape(wanted), name
        np.testing.assert_allclose(found[name], wanted, rtol=rtol, atol=atol, err_msg=str(name))


def next_line():
    return sys._getframe(1).f_lineno + 1
