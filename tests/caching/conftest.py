import logging

import pytest

import tessera_tvm as tessera
from tessera_tvm.driver import build


@pytest.fixture(autouse=True)
def misses_are_logged(caplog):
    caplog.set_level(logging.INFO, "tessera_tvm")


@pytest.fixture
def compiled(monkeypatch, caplog):
    """Gives a `compile` whose result says if it `is_new`. The log holds only that call's lines."""
    built, original = [], build.assemble
    monkeypatch.setattr(build, "assemble", lambda x: built.append(x) or original(x))

    def compile(*arguments, entry=tessera.compile, **options):
        built.clear()
        caplog.clear()
        model = entry(*arguments, **options)
        model.is_new = bool(built)
        return model

    return compile
