"""Writes Python archives that carry Tessera's runtime to a machine that has only NumPy."""

import json
import os
import zipfile
from collections.abc import Iterable, Mapping

from tessera_tvm.base import PACKAGE, tuning_records
from tessera_tvm.base.files import atomic_write
from tessera_tvm.tuning.measurement import kit
from tessera_tvm.tuning.measurement.results import fastest_first
from tessera_tvm.tuning.scheduler import TaskState

_CARRIED = (
    "*.py",
    "base/*.py",
    "include/*.def",
    "runtime/**/*.py",
    "generation/*.py",
    "tuning/__init__.py",
    "tuning/measurement/*.py",
    "verify/*.py",
    "ir/__init__.py",
    "ir/weights.py",
)
_MOST_KIT_BYTES = 192 << 20  # of candidates, which compress to under a quarter of their size


def write_bundle(path: str | os.PathLike[str], main: str, files: Mapping[str, bytes]) -> None:
    """Writes an archive for which `python PATH` calls `main(PATH)` in the module named `main`."""
    sources = [source for pattern in _CARRIED for source in PACKAGE.glob(pattern)]
    contents = {f"tessera_tvm/{x.relative_to(PACKAGE)}": x.read_bytes() for x in sources}
    start = f"import os\nfrom {main} import main\n\nmain(os.path.dirname(__file__))\n"
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {**contents, **files, "__main__.py": start.encode()}.items():
            archive.writestr(name, data)


def write_kit(path: str, states: Iterable[TaskState]) -> None:
    """Writes an archive that measures the candidates of a search, the most promising first."""
    files: dict[str, bytes] = {}
    manifest = []
    for state in states:
        folder, candidates = state.evaluator.runner.folder, []
        for trial in fastest_first(state.trials):
            if sum(map(len, files.values())) < _MOST_KIT_BYTES:
                candidates.append([trial.plan, job := state.evaluator.job(trial.plan)])
                files |= {name: (folder / name).read_bytes() for name in job["models"]}
        if candidates:
            record = tuning_records.encode(tuning_records.TuningRecord(state.task.key))
            manifest.append([record, state.task.sizes_text, candidates])
    write_bundle(path, kit.__name__, files | {kit.MANIFEST: json.dumps(manifest).encode()})
