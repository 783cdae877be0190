import pytest

import tessera_tvm as tessera
from tests.explorer.kit import example


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_CACHE_DIR", str(tmp_path_factory.mktemp("records")))
        return tessera.compile(*example(), threads=1)
