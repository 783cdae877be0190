"""A Python archive that carries Tessera's runtime to a machine that has only NumPy."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping

from tessera_tvm.base import PACKAGE
from tessera_tvm.base.files import atomic_write

_CARRIED = (
    "*.py",
    "base/*.py",
    "include/*.def",
    "runtime/**/*.py",
    "generation/*.py",
    "tuning/__init__.py",
    "tuning/measurement/*.py",
    "ir/__init__.py",
    "ir/weights.py",
)


def write_bundle(path: str | os.PathLike[str], main: str, files: Mapping[str, bytes]) -> None:
    """`python PATH` then calls `main()` of the module `main`, with the archive's path."""
    sources = [source for pattern in _CARRIED for source in PACKAGE.glob(pattern)]
    contents = {f"tessera_tvm/{x.relative_to(PACKAGE)}": x.read_bytes() for x in sources}
    start = f"import os\nfrom {main} import main\n\nmain(os.path.dirname(__file__))\n"
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {**contents, **files, "__main__.py": start.encode()}.items():
            archive.writestr(name, data)
