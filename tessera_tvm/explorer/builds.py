"""One compilation, finished or not, as everything that shows a model needs it."""

from __future__ import annotations

import inspect
import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tessera_tvm.base.errors import Location, OptionError, TesseraError
from tessera_tvm.profiling.runs import Run, run_of
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.collectives import KINDS
from tessera_tvm.runtime.model import CompiledModel, check_timeout, load
from tessera_tvm.runtime.recording import Recorder
from tessera_tvm.verify.inputs import GivenInput, as_arguments, make_inputs

Line = tuple[str, list[Location]]

_SECONDS, _MOST_CALLS, _TIMEOUT = 0.5, 200, 60.0
_BINDING = re.compile(r"    (v\d+): (.*?) = ([\w.]+)(.*?)(?:  # .*)?$")


class Operator(NamedTuple):
    """A line of `main`."""

    value: str
    type: str
    name: str
    reads: list[str]  # the inputs and the earlier values; weights are left out
    places: list[Location]
    line: int


@dataclass
class Build:
    name: str
    artifact: Artifact | None = None
    trace: Any = None  # a loaded artifact has only the text of its levels
    error: TesseraError | None = None
    threads: int | None = None
    examples: Any = None
    feeds: Sequence[GivenInput] = ()
    seed: int = 0
    timeout: float = _TIMEOUT
    plan: Any = None  # of a program that is sharded over a mesh

    def lines(self, level: str) -> list[Line]:
        """Of "graph", "schedule" or "tile"; none if the compiler did not get there."""
        if self.trace is not None:
            from tessera_tvm.ir.printer import module_lines

            return module_lines(self.trace.modules[level]) if level in self.trace.modules else []
        if self.artifact is None:
            return []
        known: dict[str, list[Location]] = defaultdict(list)
        for place in dict.fromkeys(x for site in self.artifact.sites for x in site.locations):
            known[str(place)].append(place)
        return [
            (line, [x for note in line.partition("  # ")[2].split("; ") for x in known[note]])
            for line in self.artifact.ir(level).splitlines()
        ]

    def measure(self) -> Run | str:
        """Time a copy of the model, whose own state stays as it is; or say why that cannot be."""
        artifact = self.artifact
        if artifact is None or (artifact.device and artifact.device.emulated):
            return "it was not compiled" if artifact is None else "it is emulated"
        if any(site.kernel in KINDS for site in artifact.sites):
            return "it needs other ranks; use dist.profile"
        try:
            model = CompiledModel(artifact, self.threads, self.timeout)
            inputs = make_inputs(artifact.signature, self.feeds, self.examples, self.seed)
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
    found, defined = [], set()
    for number, (line, places) in enumerate(lines):
        if match := _BINDING.match(line):
            value, kind, name, rest = match.groups()
            words = re.findall(r"\b\w+\b(?!=)", re.sub(r"'.*?'", "", f"{name} {rest}"))
            reads = list(dict.fromkeys(word for word in words if word in defined))
            name = "item" if name in defined else name
            found.append(Operator(value, kind, name, reads, places, number))
            defined.add(value)
        elif line.startswith("    return"):
            break
        elif match := re.match(r"    (\w+): (.*),$", line):
            found.append(Operator(match[1], match[2], "input", [], [], number))
            defined.add(match[1])
    return found


def as_examples(given: Any) -> Any:
    """A lone tensor stands for a tuple of one."""
    if isinstance(given, Mapping):
        return dict(given)
    return given if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)


def compiled_model(source: Any, options: dict[str, Any]) -> CompiledModel | None:
    """The source, if it is compiled already or is the path of an artifact."""
    is_saved = isinstance(source, str | os.PathLike) and container.is_artifact(source)
    model = load(source, options.pop("threads", None)) if is_saved else source
    if not isinstance(model, CompiledModel):
        return None
    if options:
        hint = "give its source, to compile it in another way"
        raise OptionError(f"a compiled model takes no {min(options)}", hints=hint)
    return model


def build(source: Any, examples: Any, options: dict[str, Any], until: str = "") -> Build:
    """Compile, or lower to the level `until`. A model's failure is kept, not raised."""
    from tessera_tvm.compiler.assemble import assemble
    from tessera_tvm.compiler.lowering import Lowering
    from tessera_tvm.compiler.options import check_options
    from tessera_tvm.compiler.pass_trace import PassTrace
    from tessera_tvm.compiler.program import import_model

    examples, options = as_examples(examples), dict(options)
    if model := compiled_model(source, options):
        artifact = model._artifact
        trace = artifact.ir.load() if isinstance(artifact.ir, PassTrace) else None
        return Build(artifact.name, artifact, trace, None, model.threads, examples)
    shapes, names = options.pop("dynamic_shapes", None), inspect.signature(check_options).parameters
    timeout = check_timeout(options.pop("timeout", None)) or _TIMEOUT
    if unknown := set(options) - set(names):
        hint = f"use dynamic_shapes, timeout, {', '.join(names)}"
        raise OptionError(f"there is no option {min(unknown)!r}", hints=hint)
    checked = check_options(**options)
    result = Build(
        type(source).__name__, threads=options.get("threads"), examples=examples, timeout=timeout
    )
    try:
        lowering = Lowering(
            import_model(source, examples, dynamic_shapes=shapes)._imported, checked
        )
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


def sound_build(source: Any, examples: Any, options: dict[str, Any], until: str = "") -> Build:
    result = build(source, examples, options, until)
    if result.error:
        raise result.error
    return result
