"""`tessera doctor` checks the installation and the toolchains, however broken they are."""

import fnmatch
import json
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata

from tessera_tvm.base import config
from tessera_tvm.base.errors import Severity, TesseraError
from tessera_tvm.codegen.link import compile_runtime, find_compiler
from tessera_tvm.debug.report import package_version

_SECONDS = 300
_REINSTALL = "reinstall Tessera with pip, which brings the versions that it needs"
_NO_GPU = "none was found"
_SEND = "do not use this GPU yet, and send us the output of `tessera doctor --json`"
_ANSWER = "tessera doctor: "


@dataclass(frozen=True)
class Check:
    name: str
    severity: Severity  # INFO if all is well
    message: str
    hint: str = ""


def run_checks() -> list[Check]:
    machine = platform.machine()
    other = "aarch64" if machine == "x86_64" else "x86_64"
    variables = " ".join(f"{name}={value}" for name, value in config.tessera_variables().items())
    resources = f"{config.usable_cores()} cores, {config.free_memory() >> 20:,} MB free"
    return [
        Check("python", Severity.INFO, f"{platform.python_version()} on {platform.platform()}"),
        *_packages(),
        _toolchain("C compiler", machine, Severity.ERROR),
        _toolchain("cross compiler", other, Severity.WARNING),
        Check("resources", Severity.INFO, resources),
        Check("variables", Severity.INFO, variables or "none are set"),
        *_run_probes(),
    ]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _meets(version: str, relation: str, bound: str) -> bool:
    if relation == ">=":
        return _release(version) >= _release(bound)
    return fnmatch.fnmatch(version.partition("+")[0], bound) == (relation == "==")


def _packages() -> Iterator[Check]:
    for requirement in metadata.requires("tessera-tvm") or ():
        if "extra ==" in requirement:
            continue
        name = re.split("[=!>]", requirement)[0]
        version, clauses = package_version(name), re.findall("([=!>]=)([^,]+)", requirement)
        if version and all(_meets(version, *clause) for clause in clauses):
            yield Check(name, Severity.INFO, version)
        else:
            message = f"{version or 'missing'}, and Tessera needs {requirement}"
            yield Check(name, Severity.ERROR, message, _REINSTALL)
    if version := package_version("onnxruntime"):
        yield Check("onnxruntime", Severity.INFO, version)
    else:
        yield Check("onnxruntime", Severity.WARNING, "missing", "ONNX models verify faster with it")


def _toolchain(name: str, architecture: str, severity: Severity) -> Check:
    triple = f"{architecture}-linux-gnu"
    try:
        compile_runtime(triple)
    except TesseraError as error:
        return Check(name, severity, error.message, "; ".join(error.hints))
    return Check(name, Severity.INFO, " ".join(find_compiler(triple)))


def _llvm() -> str:
    from tessera_tvm.base.target import CpuTarget, resolve

    cpu = resolve("cpu", 1)
    assert isinstance(cpu, CpuTarget)
    return f"{cpu.cpu}, {8 * cpu.vector_bytes}-bit vectors"


def _small_model() -> str:
    import torch

    from tessera_tvm.debug.triage import triage

    report = triage(torch.nn.Linear(8, 8).eval(), (torch.ones(2, 8),))
    if not report.ok:
        raise RuntimeError(report.message)
    return report.message


def _gpu_tools(target: str, emulate: bool = False) -> str:
    from tessera_tvm.base.target import GpuTarget
    from tessera_tvm.codegen.gpu.device_code import check_tools
    from tessera_tvm.compiler.options import check_options

    gpu = check_options(target, emulate=emulate).target
    assert isinstance(gpu, GpuTarget)
    return check_tools(gpu)


def _local_vendor() -> str | None:
    from tessera_tvm.base.target import gpu, local_gpu

    return next(filter(local_gpu.find, gpu.VENDORS), None)


def _local_gpu() -> str:
    from tessera_tvm.base.target import local_gpu

    if (vendor := _local_vendor()) is None:
        return _NO_GPU
    _gpu_tools(vendor)
    return "{}:{}, {} multiprocessors, {:,} bytes of shared memory".format(
        vendor, *local_gpu.find(vendor) or ()
    )


def _gpu_kernels() -> str:
    if (vendor := _local_vendor()) is None:
        return _NO_GPU
    from tessera_tvm.debug import gpu_selftest

    passed, lines = gpu_selftest.run_all(vendor)
    if not passed:
        raise TesseraError(lines, code="E_VERIFY_MISMATCH")
    return lines


_GPU = Severity.WARNING, "see docs/gpu.md"
# Each probe has a name, a function, and the severity and hint for its failure. The small model
# forks, so it must come before CUDA starts.
_PROBES: list[tuple[str, Callable[[], str], Severity, str]] = [
    ("TVM's LLVM", _llvm, Severity.ERROR, _REINSTALL),
    ("a small model", _small_model, Severity.ERROR, "fix the errors above first"),
    ("CUDA tools", partial(_gpu_tools, "cuda"), *_GPU),
    ("ROCm tools", partial(_gpu_tools, "rocm"), *_GPU),
    ("GPU emulator", partial(_gpu_tools, "cuda", emulate=True), *_GPU),
    ("GPU", _local_gpu, *_GPU),
    ("GPU kernels", _gpu_kernels, Severity.ERROR, _SEND),  # only if the one before found a GPU
]


def _print_answers(first: int) -> None:
    """Runs the probes from `first` on, in the interpreter that `_run_probes` started."""
    for _, probe, _, _ in _PROBES[first:]:
        try:
            answer = True, probe()
        except TesseraError as error:
            answer = False, ": ".join([error.message, *error.hints])
        except Exception as error:  # a broken library may raise anything, and that is the finding
            answer = False, str(error).strip().rpartition("\n")[2] or repr(error)
        print(f"\n{_ANSWER}{json.dumps(answer)}", flush=True)


def _run_probes() -> Iterator[Check]:
    """Runs the probes in a new interpreter, since importing a broken library may crash it.

    A crash is the answer of the probe that was running, and another interpreter takes the rest.
    """
    answers: list[tuple[bool, str]] = []
    while len(answers) < len(_PROBES):
        script = f"from {__name__} import _print_answers; _print_answers({len(answers)})"
        try:
            done = subprocess.run(
                [sys.executable, "-c", script], capture_output=True, timeout=_SECONDS
            )
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            output, ending = done.stdout, last or f"Python ended with status {done.returncode}"
        except subprocess.TimeoutExpired as late:
            output, ending = late.stdout or b"", f"no answer in {_SECONDS} s"
        printed = re.findall(f"(?m)^{_ANSWER}(.*)", output.decode(errors="replace"))
        answers += [*map(json.loads, printed), (False, ending)]
    can_build, gpu = answers[len(_PROBES) - 2]
    if not can_build or gpu == _NO_GPU:
        del answers[len(_PROBES) - 1 :]
    for (name, _, severity, hint), (passed, message) in zip(_PROBES, answers, strict=False):
        yield Check(name, Severity.INFO if passed else severity, message, "" if passed else hint)
