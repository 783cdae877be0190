import pytest


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    """No test sees the user's tuning records, or another test's."""
    folder = tmp_path_factory.mktemp("records")
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(folder))
    return folder
