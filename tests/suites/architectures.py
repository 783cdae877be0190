"""Each architecture of `transformers` that builds from a small config and passes `torch.export`."""

import inspect
from functools import partial

import torch
import transformers as hf
from torch.export import Dim
from torch.utils import _pytree as pytree
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import tessera_tvm as tessera
from tessera_tvm.errors import TesseraError
from tests.suites import small_models
from tests.suites.kit import Outcome, agree, compare, first_line

_EXAMPLE, _OTHER = (2, 8), (3, 13)  # a batch and a length


class _Tensors(torch.nn.Module):
    """Calls a model without a cache, and returns the tensors among its results."""

    def __init__(self, model):
        super().__init__()
        self.model, self.training = model, False
        has_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if has_cache else {}

    def forward(self, inputs):
        results = self.model(**inputs, **self.options)
        return [x for x in pytree.tree_leaves(results) if torch.is_tensor(x)]


def groups():
    return sorted(MODEL_MAPPING_NAMES)


def cases(group, is_dynamic=False):
    return [(group, partial(_check, group, is_dynamic))]


def _working_model(group, points):
    """Returns a model, and its inputs and results at each of the points."""
    hf.logging.set_verbosity_error()
    problems = []
    for build in small_models.candidates(group):
        try:
            model = _Tensors(build())
            given = [small_models.inputs(model.model, *point)[0] for point in points]
            calls = [(x, model(x)) for x in given]
            if agree(model(given[0]), calls[0][1], 0, 0):
                return model, calls
            problems.append("its results are random")
        except Exception as error:
            problems.append(first_line(error))
    raise Outcome("unfit", problems[0])


def _tolerances(expected):
    """Random weights give results of any size, so errors are relative to the largest."""
    finite = expected[expected.isfinite()].abs().double()
    return {"rtol": 1e-3, "atol": 1e-3 * float(finite.max()) if finite.numel() else 0}


@torch.no_grad()
def _check(group, is_dynamic):
    model, calls = _working_model(group, [_EXAMPLE, _OTHER][: 1 + is_dynamic])
    example, lengths = small_models.inputs(model.model, *_EXAMPLE)
    axes = {name: [0, *([lengths[name]] if name in lengths else [])] for name in example}
    shapes = ({x: dict.fromkeys(axes[x], Dim.DYNAMIC) for x in example},) if is_dynamic else None
    try:
        batch, text = Dim("batch", min=2, max=64), Dim("length", min=4, max=32)
        sizes = {x: (batch, Dim.DYNAMIC if example[x].is_floating_point() else text) for x in axes}
        named = ({x: dict(zip(axes[x], sizes[x], strict=False)) for x in example},)
        compiled = tessera.compile(model, (example,), dynamic_shapes=shapes and named, threads=1)
        for inputs, results in calls:
            for found, expected in zip(compiled(inputs), results, strict=True):
                compare(found, expected, **_tolerances(expected))
    except (TesseraError, Outcome):
        _require_exportable(model, calls, shapes)
        raise


def _require_exportable(model, calls, shapes):
    """A failure counts only if PyTorch's own export of the model gives the right results."""
    try:
        program = torch.export.export(model, (calls[0][0],), dynamic_shapes=shapes).module()
        pairs = [x for inputs, results in calls for x in zip(program(inputs), results, strict=True)]
    except Exception as error:
        raise Outcome("unfit", first_line(error)) from None
    if not all(agree(found, expected, **_tolerances(expected)) for found, expected in pairs):
        raise Outcome("unfit", "the exported program differs")
