import re

import pytest
from torch.utils import _pytree as pytree

import tessera_tvm as tessera
from benchmarks.kit.judge import error_of
from tessera_tvm.schedules.families import FAMILIES
from tests.gpu import cases
from tests.marks import with_slow

SLOW = "matmuls-bf16 matmuls-f64 attention-bf16 attention-tf32 bert-mixed llama llama-f16 resnet"
EXTENDED = "symbolic convolutions-f16 bert matmuls-tf32 attention-f16 fallbacks"


@pytest.mark.parametrize("name", with_slow(cases.NAMES, *SLOW.split(), extended=EXTENDED.split()))
def test_both_vendors_match_the_reference(name):
    case = cases.make(name)
    program = tessera.import_model(case.module, case.calls[0], dynamic_shapes=case.dynamic_shapes)
    for target in ("cuda:sm_90", "rocm:gfx942"):
        model = tessera.compile(program, target=target, emulate=True, **case.options)
        assert case.families <= set(re.findall(r"# plan: (\w+)", str(model.inspect("schedule"))))
        for inputs in case.calls:
            pairs = zip(pytree.tree_leaves(model(*inputs)), case.expected(inputs), strict=True)
            errors = [error_of(*pair) for pair in pairs]
            assert max(errors) <= case.tolerance, (target, errors)


def test_the_cases_cover_every_family():
    covered = set().union(*(cases.make(name).families for name in cases.NAMES))
    assert covered == {name for name, family in FAMILIES.items() if family.gpu}


@pytest.mark.parametrize("opt_level", [0, 1])
def test_plain_levels(opt_level):
    case = cases.make("attention")
    model = tessera.compile(
        case.module, *case.calls, target="cuda", emulate=True, opt_level=opt_level
    )
    for pair in zip(model(*case.calls[0]), case.expected(case.calls[0]), strict=True):
        assert error_of(*pair) <= case.tolerance
