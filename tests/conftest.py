import gc
import logging

import pytest

from tessera_tvm.errors import TesseraError
from tessera_tvm.frontends import extend
from tests import system_tools

gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    """Gives each test an empty cache folder, so that it sees no one else's tuning records."""
    folder = tmp_path_factory.mktemp("records")
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def files_are_cached(monkeypatch):
    """Forgets that other tests registered converters, which turns off the cache of model files."""
    monkeypatch.setattr(extend, "_EXTENDED", set())


def pytest_addoption(parser):
    help_text = "refuse to run if a missing system tool would make a test skip"
    parser.addoption("--require-tools", action="store_true", help=help_text)


def pytest_configure(config):
    checks = config.getoption("--require-tools") and not hasattr(config, "workerinput")
    if checks and (reasons := [*filter(None, map(system_tools.why_missing, system_tools.TOOLS))]):
        raise pytest.UsageError(*reasons)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except TesseraError as error:
        system_tools.skip_if_caused_by_missing_tool(error)
        raise


pytest_runtest_setup = pytest_runtest_call  # a fixture may be the first to need a tool


def pytest_collection_finish():
    gc.freeze()  # scanning imported objects for cycles would take a seventh of the run
    # pytest listens to loggers that do not propagate, and PyTorch then describes every tensor.
    logging.getLogger("torch.__trace").propagate = True
