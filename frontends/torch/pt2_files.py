"""Reads a `.pt2` file, and tells it apart from PyTorch's other kinds of file."""

import math
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.programs import example_of, user_inputs

_PICKLE_START = b"\x80"

SAVE_HINT = (
    "build the model, load its weights, and pass the module itself or a file written by "
    "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
)
_CHECKPOINT = "a state dict or another pickled checkpoint, which has weights but no graph"
_DAMAGED_HINT = "copy the file again, or write it again with torch.export.save"


def _other_kind(members: list[str]) -> str | None:
    """Says what an archive with these members is, or returns None for an exported program."""
    names = {member.partition("/")[2] for member in members}
    if "archive_format" in names:
        return None
    if "constants.pkl" in names:
        return "a TorchScript archive"
    if "data.pkl" in names:
        return _CHECKPOINT
    return "a zip archive of another kind"


def _inspect(path: Path) -> tuple[str | None, str | None]:
    """Returns what other kind of file this is, if any, and otherwise its first damaged member."""
    with path.open("rb") as file:
        if file.read(1) == _PICKLE_START:
            return _CHECKPOINT, None
        with zipfile.ZipFile(file) as archive:
            kind = _other_kind(archive.namelist())
            # PyTorch's reader does not compare checksums, so it would load damaged weights.
            return kind, None if kind else archive.testzip()


def _restore_guards(program: ExportedProgram) -> None:
    """Puts a program's guards, which a file holds as Python text, back in its shape environment.

    This trusts the file no further than loading did: PyTorch evaluates its sizes too.
    """
    if not (guards := internals.guards_code(program)):
        return
    args, kwargs = program.call_spec.in_spec.unflatten(list(map(example_of, user_inputs(program))))
    call = program.module_call_graph[0].signature
    names = (call and call.forward_arg_names) or ()
    inputs = dict(zip(names, args, strict=False)) | kwargs
    # A variadic parameter's elements are saved as name_0, name_1 and so on.
    for stem in {name.removesuffix("_0") for name in names} - set(inputs):
        inputs[stem] = [x for name, x in inputs.items() if name.rpartition("_")[0] == stem]
    scope = {"L": inputs, "math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    for text in guards:
        bool(eval(text, scope))  # asking for a symbolic condition's truth records it


def load(path: Path) -> ExportedProgram:
    def failure(problem: str, hint: str) -> ExportError:
        return ExportError(f"{path.name} {problem}", where=str(path), hints=[hint])

    try:
        kind, damaged = _inspect(path)
    except OSError as error:
        raise failure(f"cannot be read: {error.strerror}", "check the path") from None
    except Exception as error:  # zipfile and its decompressors raise many kinds
        raise failure("is truncated, damaged or not a .pt2 archive", _DAMAGED_HINT) from error
    if kind:
        raise failure(f"is not an exported program: it is {kind}", SAVE_HINT)
    if damaged:
        raise failure(f"is damaged: the checksum of {damaged} is wrong", _DAMAGED_HINT)
    try:
        with path.open("rb") as file:
            programs = internals.load_programs(file)
        for program in programs.values():
            _restore_guards(program)
    except Exception as error:
        hint = "import the modules that define its custom operators and output classes first, or "
        reason = str(error).strip().partition("\n")[0]
        raise failure(f"could not be loaded: {reason}", hint + _DAMAGED_HINT) from error
    if len(programs) != 1 and "model" not in programs:
        raise failure(f"holds {len(programs)} exported programs, not one", SAVE_HINT)
    return programs.get("model") or next(iter(programs.values()))
