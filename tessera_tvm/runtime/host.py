"""Whether this machine can run code that was generated for a `Machine`."""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path

from tessera_tvm.errors import ArtifactError
from tessera_tvm.runtime.artifact import Machine

# LLVM's names that Linux spells differently, once both have lost their punctuation.
_LINUX_NAMES = {
    "sse3": "pni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "pclmul": "pclmulqdq",
    "neon": "asimd",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "dotprod": "asimddp",
    "rdm": "asimdrdm",
    "lse": "atomics",
    "complxnum": "fcma",
}
# The extensions that LLVM uses of its own accord in numerical code. Its other "features" are tuning
# switches and system instructions, which Linux does not list reliably.
_COMPUTING = re.compile(
    r"s?sse\d.*|avx.*|amx.*|fma4?|f16c|bmi2|popcnt|movbe|adx|gfni|xop|tbm|sve2?|sme2?|bf16|i8mm"
)


def architecture(triple: str) -> str:
    """The first part of a target triple, as Linux spells it."""
    name = triple.partition("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def is_native(triple: str) -> bool:
    """Whether code for the triple has this machine's instruction set."""
    return architecture(triple) == architecture(platform.machine())


def check_runs_here(machine: Machine) -> None:
    """Raise an error where running the code could hit an illegal instruction."""
    if not is_native(machine.triple):
        problem = f"this machine is {platform.machine()}, not {architecture(machine.triple)}"
    elif missing := [name for name in machine.features if not _has_feature(name)]:
        problem = f"this CPU lacks {', '.join(missing)}"
    else:
        return
    raise ArtifactError(
        f"the model was compiled for {machine.name}, but {problem}",
        code="E_ARTIFACT_WRONG_MACHINE",
        hints='run it on a machine of that kind, or compile it here with target="cpu"',
    )


def _has_feature(feature: str) -> bool:
    name = _plain(feature)
    if name not in _LINUX_NAMES and not _COMPUTING.fullmatch(name):
        return True
    return _LINUX_NAMES.get(name, name) in _cpu_flags()


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError as error:
        raise ArtifactError(
            f"cannot tell what this CPU supports: {error}",
            code="E_ARTIFACT_WRONG_MACHINE",
            hints="compiled models run on Linux, with /proc mounted",
        ) from error
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    return frozenset(map(_plain, line[1].split())) if line else frozenset()
