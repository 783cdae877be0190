import gc
import logging

import pytest

gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    """No test sees the user's tuning records, or another test's."""
    folder = tmp_path_factory.mktemp("records")
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(folder))
    return folder


def pytest_collection_finish():
    gc.freeze()  # searching what the imports made for cycles would take a seventh of the time
    # pytest listens to loggers that do not propagate, and PyTorch then describes every tensor.
    logging.getLogger("torch.__trace").propagate = True
