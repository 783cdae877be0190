"""Tests the threads that compilation spreads its work over."""

import threading
from contextvars import ContextVar

import pytest

from tessera_tvm.base import config
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.base.scopes import scoped


@pytest.fixture(autouse=True, params=[1, 3])
def cores(request, monkeypatch):
    monkeypatch.setattr(config, "usable_cores", lambda: request.param)


def test_results_keep_their_order_and_see_the_context():
    offset = ContextVar("offset")
    with scoped(offset, 10):
        assert parallel_map(lambda n: n + offset.get(), range(9)) == list(range(10, 19))


def test_the_earliest_error_is_raised_and_no_thread_is_left():
    before = threading.active_count()
    with pytest.raises(ValueError, match="first"):
        parallel_map(int, ["1", "first", "second"])
    assert threading.active_count() == before
