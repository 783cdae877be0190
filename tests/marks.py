import pytest


def with_slow(values, *slow):
    """Parameters of a test, of which these run only under `-m slow`."""
    assert set(slow) <= set(values), slow
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in values]
