"""Keeps long cases of a parametrized test out of the default run."""

import pytest


def with_slow(values, *slow, extended=()):
    """Returns `values` as test parameters, with some marked `slow` or `extended`."""
    assert {*slow, *extended} <= set(values), (slow, extended)
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(extended, pytest.mark.extended)
    return [pytest.param(x, marks=marks.get(x, ())) for x in values]
