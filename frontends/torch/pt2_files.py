"""Reads a `.pt2` file, and tells it apart from PyTorch's other kinds of file."""

from __future__ import annotations

import zipfile
from pathlib import Path

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch.importer import guards

_PICKLE_START = b"\x80"

SAVE_HINT = (
    "build the model, load its weights, and pass the module itself or a file written by "
    "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
)
_CHECKPOINT = "a state dict or another pickled checkpoint, which has weights but no graph"
_DAMAGED_HINT = "copy the file again, or write it again with torch.export.save"


def _other_kind(members: list[str]) -> str | None:
    """What an archive with these members is, if not an exported program."""
    names = {member.partition("/")[2] for member in members}
    if "archive_format" in names:
        return None
    if "constants.pkl" in names:
        return "a TorchScript archive"
    if "data.pkl" in names:
        return _CHECKPOINT
    return "a zip archive of another kind"


def _inspect(path: Path) -> tuple[str | None, str | None]:
    """What other kind of file this is, if any, and otherwise its first damaged member."""
    with path.open("rb") as file:
        if file.read(1) == _PICKLE_START:
            return _CHECKPOINT, None
        with zipfile.ZipFile(file) as archive:
            kind = _other_kind(archive.namelist())
            # PyTorch's reader does not compare checksums, so it would load damaged weights.
            return kind, None if kind else archive.testzip()


def load(path: Path) -> ExportedProgram:
    def failure(problem: str, hint: str) -> ExportError:
        return ExportError(f"{path.name} {problem}", where=str(path), hints=[hint])

    try:
        kind, damaged = _inspect(path)
    except OSError as error:
        raise failure(f"cannot be read: {error.strerror}", "check the path") from None
    except Exception:
        raise failure("is truncated, damaged or not a .pt2 archive", _DAMAGED_HINT) from None
    if kind:
        raise failure(f"is not an exported program: it is {kind}", SAVE_HINT)
    if damaged:
        raise failure(f"is damaged: the checksum of {damaged} is wrong", _DAMAGED_HINT)
    try:
        with path.open("rb") as file:
            programs = load_pt2(file).exported_programs
        for program in programs.values():
            guards.restore(program)
    except Exception as error:
        hint = "import the modules that define its custom operators and output classes first, or "
        reason = str(error).strip().partition("\n")[0]
        raise failure(f"could not be loaded: {reason}", hint + _DAMAGED_HINT) from error
    if len(programs) != 1 and "model" not in programs:
        raise failure(f"holds {len(programs)} exported programs, not one", SAVE_HINT)
    return programs.get("model") or next(iter(programs.values()))
