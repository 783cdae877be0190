import os
import select
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pytest

from tessera_tvm.debug.supervision import warm_up_export
from tests.debug import faults


def children():
    tasks = Path(f"/proc/{os.getpid()}/task").iterdir()
    return {pid for task in tasks for pid in (task / "children").read_text().split()}


@pytest.fixture(autouse=True)
def no_process_or_file_is_left(tmp_path_factory, monkeypatch):
    warm_up_export()  # triage does this in its parent process, where no injected fault may fire
    folder, before = tmp_path_factory.mktemp("temporary"), children()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert children() <= before
    assert not list(folder.glob("tessera-*"))


@pytest.fixture
def time_runs_out_at_a_hang(monkeypatch):
    """Advances the clock a day when an injected hang begins, so timeouts ignore machine load."""
    hung, real = os.eventfd(0), time.monotonic

    def monotonic():
        watch = select.poll()
        watch.register(hung, select.POLLIN)
        return real() + 86400 * bool(watch.poll(0))

    monkeypatch.setattr(faults, "HUNG", hung)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", monotonic)
        yield
    os.close(hung)


@pytest.fixture
def converters_are_restored(monkeypatch):
    from tessera_tvm.frontends.onnx import registry
    from tessera_tvm.frontends.torch import converters, table  # noqa: F401

    monkeypatch.setattr(registry, "_CONVERTERS", defaultdict(list))
    before = dict(table.CONVERTERS)
    yield
    table.CONVERTERS.clear()
    table.CONVERTERS.update(before)
