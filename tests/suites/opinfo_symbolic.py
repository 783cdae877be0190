"""OpInfo with every size symbolic that `torch.export` leaves free, called at other sizes too."""

import itertools
from functools import partial

import torch
from torch.export import Dim

import tessera_tvm as tessera
from tests.suites import opinfo
from tests.suites.kit import Outcome, compare
from tests.suites.opinfo import TOLERANCES, copies, groups

__all__ = ["cases", "groups"]

_CANDIDATES, _OTHER_SIZES = 8, 3


def cases(group):
    def variable_axes(sample):
        return min(sum(n > 2 for x in sample.examples() for n in x.shape), 4)

    best = max(
        itertools.islice(opinfo.samples(group), _CANDIDATES), key=variable_axes, default=None
    )
    return [] if best is None else [(group, partial(_check, best))]


def _resized(x, shape):
    """Cuts a tensor, or repeats its elements, so that they stay in the operator's domain."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x


def _other_inputs(sample):
    """Yields inputs in which all the axes of one size, or of every size, are longer or shorter."""
    tensors = sample.examples()
    sizes = sorted({n for x in tensors for n in x.shape if n > 1})
    is_factored = sample.name.startswith(("linalg", "cholesky", "lu", "logdet", "pinverse"))
    for changed in sizes, *([n] for n in sizes):
        for change in (-1,) if is_factored else (3, -1):  # repeated rows make a matrix singular
            new = {n: max(n + change, 2) for n in changed}
            if any(n != size for n, size in new.items()):
                resized = [_resized(x, [new.get(n, n) for n in x.shape]) for x in tensors]
                yield [x.sort()[0] if "embedding_bag" in sample.name else x for x in resized]


def _check(sample):
    inputs = sample.examples()
    shapes = (tuple({n: Dim.AUTO for n, size in enumerate(x.shape) if size > 1} for x in inputs),)
    program, expected = opinfo.exported(sample, shapes if inputs else None)
    calls, traced = [(inputs, expected)], program.module()
    for other in _other_inputs(sample):
        try:
            if len(calls) <= _OTHER_SIZES:
                calls.append((other, sample.expected(traced, other)))
        except Exception:  # the operator refuses those sizes, or export has fixed them
            continue
    if len(calls) == 1:
        raise Outcome("unfit", "no size is free")
    model = tessera.compile(sample, copies(inputs), dynamic_shapes=shapes, threads=1)
    for given, expected in calls:
        compare(model(*copies(given)), expected, **TOLERANCES)
