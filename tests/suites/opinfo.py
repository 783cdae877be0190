"""PyTorch's OpInfo samples in float32, against eager PyTorch. A sample's tensors are the inputs."""

import itertools
import random
from functools import cache, partial

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tessera_tvm as tessera
from tests.suites.kit import Outcome, agree, compare, first_line

TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}

_SAMPLES, _LARGEST = 2, 50_000  # for each operator; elements in one
_MAY_TIE = {"kthvalue", "median", "mode", "nanmedian", "topk"}
# Factors are unique only up to signs and order. `test_spectral.py` checks what they must satisfy.
_NOT_UNIQUE = {"linalg.eig", "linalg.eigh", "linalg.eigvals", "linalg.svd", "svd"}


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {x.full_name: x for x in op_db if x.supports_dtype(torch.float32, "cpu")}


def groups():
    return sorted(operators())


class Sample(torch.nn.Module):
    """Calls an operator with a sample's arguments, in which its inputs replace the tensors."""

    def __init__(self, op, sample):
        super().__init__()
        arguments = (sample.input, *sample.args), sample.kwargs
        leaves, tree = pytree.tree_flatten(arguments, lambda x: isinstance(x, torch.Size))
        tensors = [x.detach().contiguous() for x in leaves if torch.is_tensor(x)]

        def forward(*inputs):
            given = iter(inputs)
            args, named = tree.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
            return op.op(*args, **named)

        self.forward, self.examples = forward, lambda: tensors
        self.name, self.is_sorted = op.name, op.name != "topk" or sample.args[3:] != (False,)

    def expected(self, program, inputs):
        """Returns eager's results, if they are unique and the exported program gives them too."""
        state, results = torch.get_rng_state(), self(*copies(inputs))
        has_ties = self.name in _MAY_TIE and inputs[0].unique().numel() < inputs[0].numel()
        if not state.equal(torch.get_rng_state()) or has_ties or not self.is_sorted:
            raise Outcome("unfit", "no unique result")
        if not agree(program(*copies(inputs)), results, **TOLERANCES):
            raise Outcome("unfit", "the exported program differs")
        return results


def copies(tensors):
    return tuple(x.clone() for x in tensors)


def samples(group):
    """Returns an operator's small samples, in a shuffled order that is always the same."""
    op = operators()[group]
    if op.has_nondeterministic_output or op.name in _NOT_UNIQUE:
        return []
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    found = list(op.sample_inputs("cpu", torch.float32, set_seed=False))
    random.Random(group).shuffle(found)
    dense = (
        Sample(op, x) for x in found if getattr(x.input, "layout", None) in (None, torch.strided)
    )
    return (x for x in dense if sum(t.numel() for t in x.examples()) <= _LARGEST)


def exported(sample, dynamic_shapes=None):
    """Returns the sample's exported program and the results, if it is fit to be a case."""
    inputs = sample.examples()
    try:
        program = torch.export.export(sample, copies(inputs), dynamic_shapes=dynamic_shapes)
        return program, sample.expected(program.module(), inputs)
    except Outcome:
        raise
    except Exception as error:
        raise Outcome("unfit", first_line(error)) from None


def cases(group):
    chosen = enumerate(itertools.islice(samples(group), _SAMPLES))
    return [(f"{group}/{number}", partial(_check, sample)) for number, sample in chosen]


def _check(sample):
    _, expected = exported(sample)
    model = tessera.compile(sample, copies(sample.examples()), threads=1)
    compare(model(*copies(sample.examples())), expected, **TOLERANCES)
