"""Whether this machine can run code that was generated for a `Machine`."""

from __future__ import annotations

import functools
import platform

from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.runtime import cpu_features
from tessera_tvm.runtime.artifact import Machine


def architecture(triple: str) -> str:
    """The first part of a target triple, as Linux spells it."""
    name = triple.partition("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def is_native(triple: str) -> bool:
    """Whether code for the triple has this machine's instruction set."""
    return architecture(triple) == architecture(platform.machine())


def obstacle(machine: Machine) -> str:
    """Why running the code could hit an illegal instruction; empty if it cannot."""
    if not is_native(machine.triple):
        return f"this machine is {platform.machine()}, not {architecture(machine.triple)}"
    missing = [name for name in machine.features if name not in _cpu_flags()]
    return f"this CPU lacks {', '.join(missing)}" if missing else ""


def check_runs_here(machine: Machine, *others: Machine) -> None:
    """`others` are the rest of the model's CPUs, which fit no better."""
    if problem := obstacle(machine):
        raise ArtifactError(
            f"the model was compiled for {', '.join(x.name for x in (machine, *others))},"
            f" but {problem}",
            code="E_ARTIFACT_WRONG_MACHINE",
            where=f"target {machine.name}",
            hints='run it on a machine of that kind, or compile it here with target="cpu"',
        )


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        return cpu_features.present()
    except OSError as error:
        raise ArtifactError(
            f"cannot tell what this CPU supports: {error}",
            code="E_ARTIFACT_WRONG_MACHINE",
            hints="compiled models run on Linux, in a process that may load code",
        ) from error
