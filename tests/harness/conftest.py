import os
import tempfile
from pathlib import Path

import pytest


def children():
    tasks = Path(f"/proc/{os.getpid()}/task").iterdir()
    return {pid for task in tasks for pid in (task / "children").read_text().split()}


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path_factory, monkeypatch):
    folder, before = tmp_path_factory.mktemp("temporary"), children()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert children() <= before
    assert not list(folder.glob("tessera-*"))
