import pickle
import traceback

import pytest

from tessera_tvm import errors

CLASSES = [name for name in errors.__all__ if name.endswith("Error")]


@pytest.mark.parametrize("name", CLASSES)
def test_an_error_is_shown_and_pickled_under_its_public_name(name):
    error = getattr(errors, name)("no", where=errors.Location("net.py", 3), hints="try")
    assert traceback.format_exception_only(error)[0].startswith(f"tessera_tvm.errors.{name}: ")
    pickled = pickle.dumps(error)
    assert b"tessera_tvm.errors" in pickled and b"tessera_tvm.base" not in pickled
    copy = pickle.loads(pickled)
    assert (type(copy), vars(copy)) == (type(error), vars(error))
