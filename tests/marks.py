import pytest


def with_slow(values, *slow):
    """Returns `values` as test parameters, and marks those in `slow` to run only under -m slow."""
    assert set(slow) <= set(values), slow
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in values]
