"""Decides whether this machine can run code that was generated for a `Machine`."""

import functools
import platform

from tessera_tvm.base import amx
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.shared_definitions import ERRORS
from tessera_tvm.runtime import cpu_features
from tessera_tvm.runtime.artifact import Machine


def architecture(triple: str) -> str:
    """Returns the first part of a target triple, as Linux spells it."""
    name = triple.partition("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def is_native(triple: str) -> bool:
    """Returns whether the triple names this machine's architecture."""
    return architecture(triple) == architecture(platform.machine())


def incompatibility(machine: Machine) -> str:
    """Says why this CPU cannot run code for `machine`, or returns an empty string if it can."""
    if not is_native(machine.triple):
        return f"this machine is {platform.machine()}, not {architecture(machine.triple)}"
    if missing := [name for name in machine.features if name not in _cpu_flags()]:
        return f"this CPU lacks {', '.join(missing)}"
    if "amx-tile" in machine.features and not amx.is_permitted():
        return "the operating system does not let this process use AMX"
    return ""


def check_runs_here(machine: Machine, *others: Machine) -> None:
    """Raises unless this CPU can run `machine`. The error also names the model's other variants."""
    if reason := incompatibility(machine):
        names = ", ".join(x.name for x in (machine, *others))
        raise ERRORS["wrong_machine"](f"target {machine.name}", machines=names, reason=reason)


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        return cpu_features.supported_sets()
    except OSError as error:
        raise ArtifactError(
            f"cannot tell what this CPU supports: {error}",
            code="E_ARTIFACT_WRONG_MACHINE",
            hints="compiled models run on Linux, in a process that may load code",
        ) from error
