import gc
import logging

import pytest

# Searching the millions of objects that the imports make for cycles took a seventh of the time.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    """No test sees the user's tuning records, or another test's."""
    folder = tmp_path_factory.mktemp("records")
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(folder))
    return folder


def pytest_collection_finish():
    """pytest listens to loggers that do not propagate, and PyTorch then describes every tensor."""
    logging.getLogger("torch.__trace").propagate = True
