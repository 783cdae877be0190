"""Fits a report's advice and hints to its failure, so that none suggests what cannot help."""

import re
from collections.abc import Iterable

from tessera_tvm.debug.categories import ADVICE

_BY_BLAME = {
    "inputs": "Fix the inputs or the model. No compiler option can help.",
    "pass": "Fix your pass, or leave it out of extra_passes.",
    "converter": "Fix your converter.",
}
_BAD_CALL = "Fix the call: its inputs do not fit the model."
_BAD_VALUES = "Check the inputs' values. If the source model accepts them, suspect a pass."
_BY_CODE = {
    "E_LAUNCH_INVALID_ARGUMENT": _BAD_CALL,
    "E_LAUNCH_INVALID_SHAPE": _BAD_CALL,
    "E_LAUNCH_INVALID_DTYPE": _BAD_CALL,
    "E_LAUNCH_BAD_LAYOUT": _BAD_CALL,
    "E_ILLEGAL_ADDRESS": _BAD_VALUES,
    "E_DIVISION_BY_ZERO": _BAD_VALUES,
    "E_ASSERTION_FAILED": _BAD_VALUES,
    "E_OOM": "Give it more memory, or less work.",
    "E_TOOLCHAIN": "Fix the installation. `tessera doctor` checks it.",
    "E_REFERENCE_FAILED": "Fix the model or the inputs, until its own framework runs it.",
}
_BY_PHASE = {
    ("export", "unsupported_op"): "Rewrite the line so that it can be traced, or skip and name it.",
    ("export", "native_error"): "Fix the model: it fails before the compiler sees it.",
    ("export", "assertion"): "Fix the model: it fails before the compiler sees it.",
    ("import", "assertion"): "Fix the model if it is malformed, and otherwise report this.",
}


def advice_for(code: str, phase: str, category: str, blame: str, where: str) -> str:
    """Says whether to fix or to skip a failure, by the most specific thing that is known of it."""
    if where == "precision" and phase == "verify":
        return "Keep more layers in float32, or accept the loss."
    if category in ("environment", "timeout") and code not in _BY_CODE:
        return ADVICE[category]
    specific = _BY_BLAME.get(blame) or _BY_CODE.get(code) or _BY_PHASE.get((phase, category))
    return specific or ADVICE.get(category, "")


def without_tools(hints: Iterable[str], *tools: str) -> tuple[str, ...]:
    """Drops the hints that suggest a tool, such as "bisect", which has run or cannot be used."""
    return tuple(x for x in hints if not any(re.match(rf"`?tessera[ .]{t}\b", x) for t in tools))


def crash_hints(phase: str, blame: str) -> list[str]:
    """Returns what to try after the process crashed in a phase."""
    if blame == "pass":
        return ["the pass is your own: a report's details have the Python stack at the crash"]
    return {
        "export": ["check that the model runs on these inputs without Tessera"],
        "import": ["`tessera reduce`, or tessera.minimize, finds the operator that crashes"],
        "compile": ["`tessera bisect` finds the rewrite behind it"],
        "run": [
            "`tessera bisect` finds the pass or the converter behind it",
            "compile with TESSERA_KERNEL_ASSERT=1 to check the kernels' accesses to memory",
        ],
        "verify": ["the reference may have crashed: run the model in its own framework"],
    }[phase]
