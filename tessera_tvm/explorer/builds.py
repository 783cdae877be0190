"""Compiles a model for inspection, and keeps what the compiler produced even if it failed."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tessera_tvm.base.errors import Location, OptionError, TesseraError
from tessera_tvm.base.options import check_names
from tessera_tvm.caching.entries import StoredTrace
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.kernel_info import kernel_facts
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import OPTION_NAMES, check_options
from tessera_tvm.compiler.pass_trace import PassTrace
from tessera_tvm.compiler.program import import_model
from tessera_tvm.driver.api import name_of
from tessera_tvm.explorer.saved_lines import saved_lines
from tessera_tvm.ir.printer import Line, module_lines
from tessera_tvm.profiling.runs import Run, run_of
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact, KernelFacts
from tessera_tvm.runtime.collectives import KINDS
from tessera_tvm.runtime.model import CompiledModel, check_timeout, load
from tessera_tvm.runtime.recording import Recorder
from tessera_tvm.verify.inputs import Example, GivenInput, as_arguments, make_inputs
from tessera_tvm.verify.samples import as_example

_SECONDS, _MOST_CALLS, _TIMEOUT = 0.5, 200, 60.0
_BINDING = re.compile(r"    (v\d+): (.*?) = ([\w.]+)(.*?)(?:  # .*)?$")


class Operator(NamedTuple):
    """An input or a call of `main`, parsed from its line of printed IR."""

    value: str
    type: str
    name: str
    reads: list[str]  # the inputs and the earlier values; weights are left out
    locations: list[Location]


@dataclass
class Build:
    """One compilation, which may have failed or stopped early, and the inputs to time it on."""

    name: str
    artifact: Artifact | None = None
    trace: PassTrace | None = None  # None for a loaded artifact, which has only its levels' text
    error: TesseraError | None = None
    threads: int | None = None
    examples: Example | None = None
    inputs: Sequence[GivenInput] = ()
    seed: int = 0
    timeout: float = _TIMEOUT

    def lines(self, level: str) -> list[Line]:
        """Returns the "graph", "schedule" or "tile" IR, or no lines if it was not reached."""
        if self.trace is not None:
            return module_lines(self.trace.modules[level]) if level in self.trace.modules else []
        return saved_lines(self.artifact, level) if self.artifact else []

    def kernels(self) -> Sequence[KernelFacts]:
        if self.artifact:
            return self.artifact.kernels
        module = self.trace.modules.get("schedule") if self.trace else None
        return () if module is None else kernel_facts(module, None)

    def measure(self) -> Run | str:
        """Profiles a copy of the model, which leaves its state alone, or says why it cannot."""
        artifact = self.artifact
        if artifact is None or (artifact.device and artifact.device.emulated):
            return "it was not compiled" if artifact is None else "it is emulated"
        if any(site.kernel in KINDS for site in artifact.sites):
            return "it needs other ranks; use dist.profile"
        try:
            model = CompiledModel(artifact, self.threads, self.timeout)
            inputs = make_inputs(artifact.signature, self.inputs, self.examples, self.seed)
            positional, named = as_arguments(artifact.signature, inputs)
            for seconds in (_SECONDS / 5, _SECONDS):  # the first round warms up
                stop = time.perf_counter() + seconds
                with Recorder(artifact) as recorder:
                    for _ in range(_MOST_CALLS):
                        model(*positional, **named)
                        if time.perf_counter() > stop:
                            break
            return run_of(recorder.totals()[0])
        except TesseraError as error:
            return f"{error.code}: {error.message}" + f" ({error.where})" * bool(error.where)


def operators(lines: list[Line]) -> list[Operator]:
    """Parses `main` from printed IR, since a loaded artifact has only the text."""
    found, defined = [], set()
    for line, locations in lines:
        if match := _BINDING.match(line):
            value, kind, name, rest = match.groups()
            words = re.findall(r"\b\w+\b(?!=)", re.sub(r"'.*?'", "", f"{name} {rest}"))
            reads = list(dict.fromkeys(word for word in words if word in defined))
            name = "item" if name in defined else name
            found.append(Operator(value, kind, name, reads, locations))
            defined.add(value)
        elif line.startswith("    return"):
            break
        elif match := re.match(r"    (\w+): (.*),$", line):
            found.append(Operator(match[1], match[2], "input", [], []))
            defined.add(match[1])
    return found


def compiled_model(source: object, options: dict[str, Any]) -> CompiledModel | None:
    """Returns the source as a model, if it is compiled already or is the path of an artifact."""
    if isinstance(source, str | os.PathLike) and container.is_artifact(source):
        source = load(source, options.pop("threads", None))
    if not isinstance(source, CompiledModel):
        return None
    if options:
        hint = "give its source, to compile it in another way"
        raise OptionError(f"a compiled model takes no {min(options)}", hints=hint)
    return source


def build(source: object, given: object, options: dict[str, Any], until: str = "") -> Build:
    """Compiles, or lowers to the level `until`. A failure of the model is stored, not raised."""
    examples, options = as_example(given), dict(options)
    if model := compiled_model(source, options):
        artifact = model._artifact
        texts = artifact.ir.trace if isinstance(artifact.ir, StoredTrace) else artifact.ir
        trace = texts if isinstance(texts, PassTrace) else None
        return Build(artifact.name, artifact, trace, None, model.threads, examples)
    check_names(options, ["dynamic_shapes", "timeout", *OPTION_NAMES])
    shapes = options.pop("dynamic_shapes", None)
    timeout = check_timeout(options.pop("timeout", None)) or _TIMEOUT
    checked = check_options(**options)
    threads = options.get("threads")
    result = Build(name_of(source), threads=threads, examples=examples, timeout=timeout)
    try:
        program = import_model(source, examples, dynamic_shapes=shapes)
        lowering = Lowering(program._imported, checked)
        result.name, result.trace = lowering.imported.name, lowering.trace
        if until:
            lowering.module(until)
        else:
            result.artifact = assemble(lowering)
    except OptionError:
        raise
    except TesseraError as error:
        result.error = error
    return result
