import pytest

TESTS = """
import pytest
import torch

X = torch.ones(3)

def test_good(assert_compiles):
    assert assert_compiles(torch.exp, (X,)).ok

def test_bad(assert_compiles):
    assert_compiles(lambda x: x if x.sum() else -x, (X,))

def test_known(assert_compiles):
    assert_compiles(lambda x: x if x.sum() else -x, (X,), skip={"unsupported_op": "it branches"})
"""


@pytest.mark.slow
def test_failures_are_summed_up(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*by phase and category*", "*1 export/unsupported_op: *test_bad"])
