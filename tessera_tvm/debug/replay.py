"""Writes crash dumps of a source model, and opens them again."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tessera_tvm.base import dumps, isolation
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import Program
from tessera_tvm.debug import plugins
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.settings import COMPILE_OPTIONS, Settings
from tessera_tvm.debug.sources import Source, user_code
from tessera_tvm.debug.subject import Subject
from tessera_tvm.verify.inputs import GivenInput
from tessera_tvm.verify.samples import Sampling


def open_subject(
    source: Any, example_inputs: Any, options: Mapping[str, Any]
) -> tuple[Subject, Settings]:
    """What the arguments of the harness's functions describe."""
    options = dict(options)
    dynamic_shapes = options.pop("dynamic_shapes", None)
    choices = {name: options.pop(name) for name in ("samples", "vary", "seed") if name in options}
    named = plugins.open_all(options.pop("plugins", ()))
    modules = list(named)
    if added := plugins.passes_of(modules):
        given = check_options(extra_passes=options.get("extra_passes", ())).extra_passes
        options["extra_passes"] = [*given, *added]
    is_dump = isinstance(source, str | os.PathLike) and dumps.is_dump(source)
    if is_dump:
        own = {"example_inputs": example_inputs, "dynamic_shapes": dynamic_shapes}
        for name, value in own.items():
            if value is not None:
                message = f"a crash dump has its own {name}"
                raise OptionError(message, where=name, hints="give other calls as samples")
        dump = dumps.read(source)
        modules += plugins.open_all(dump.plugins)
        stored = {name: value for name, value in dump.options.items() if value is not None}
        if "extra_passes" in stored.keys() - options.keys():
            stored["extra_passes"] = [plugins.find_pass(n, modules) for n in stored["extra_passes"]]
        sampling = Sampling.of(**{"vary": False} | choices)
        subject = _subject_of(dump, Path(source).resolve().name, sampling)
    else:
        stored = {}
        subject = Subject.of(source, example_inputs, dynamic_shapes, Sampling.of(**choices))
    settings = Settings.of(**stored | options)
    asked = options | choices | {"dynamic_shapes": dynamic_shapes, "plugins": named or None}
    _refuse_unused(subject, source, example_inputs is not None or is_dump, asked)
    return subject, dataclasses.replace(settings, plugins=tuple(modules))


def _refuse_unused(
    subject: Subject, source: object, has_inputs: bool, options: Mapping[str, Any]
) -> None:
    given = {name for name, value in options.items() if value is not None}
    for name in (*COMPILE_OPTIONS, "dynamic_shapes", "tolerance", "plugins"):
        if name in given and name != "threads":
            subject.require_source(name)
    if options.get("vary"):
        subject.require_source("vary")
    if "dynamic_shapes" in given and isinstance(source, Program):
        message = "dynamic_shapes has no effect on a Program, whose sizes are decided"
        raise OptionError(message, where="dynamic_shapes", hints="give it to import_model")
    varies = subject.sampling.vary and not subject.is_artifact
    if "seed" in given and not varies and (has_inputs or subject.sampling.samples):
        message = "seed has no effect where the inputs are given and not varied"
        raise OptionError(message, where="seed", hints="leave it out")


def _subject_of(dump: dumps.Dump, name: str, sampling: Sampling) -> Subject:
    def opener() -> tuple[Source, list[GivenInput]]:
        model: Any = dump.model
        if model.suffix == ".onnx":
            return Source(name, model, tuple(dump.inputs) or None), []
        if model.suffix == ".json":
            model = tvm.ir.load_json(model.read_text())
        elif dump.operators:
            from tessera_tvm.verify.torch_graph import define_operators

            define_operators(dump.operators)
        return Source(name, model), [GivenInput(None, x.shape, array=x) for x in dump.inputs]

    subject = Subject(name, opener, sampling)
    subject.is_artifact = dump.model.suffix == ".tessera"
    return subject


def _write_model(subject: Subject, folder: Path, has_run: bool) -> tuple[str, list[str]]:
    """The file's name, and the schemas of the custom operators in it."""
    model = subject.exported.model if subject.exported else subject.source.model
    if subject.kind == "compiled":
        subject.source.load().save(folder / "model.tessera")
        return "model.tessera", []
    if subject.exported is None:
        raise OptionError("a Program cannot be saved", hints="give its source instead")
    if subject.kind == "language":
        model = subject.program._imported.with_constants()
    if subject.kind == "torch":
        from tessera_tvm.verify.torch_graph import save_alone

        model = subject.traced_at(subject.sample, dynamic=True) if has_run else model
        return "model.pt2", save_alone(model, folder / "model.pt2")
    if subject.kind == "onnx":
        import onnx

        from tessera_tvm.verify.onnx_graph import whole_model

        outside = {"save_as_external_data": isinstance(model, Path), "location": "weights.bin"}
        onnx.save(whole_model(model), folder / "model.onnx", **outside)  # type: ignore[arg-type]
        return "model.onnx", []
    (folder / "model.json").write_text(tvm.ir.save_json(model))
    return "model.json", []


def _inputs(subject: Subject, report: Report) -> list[np.ndarray]:
    if report.phase != "import":
        return [array for _, array in sorted(subject.arrays.items())]
    given: Any = subject.source.example_inputs  # of which only an ONNX import looks at any
    if subject.kind != "onnx" or given is None or subject.exported is None:
        return []
    if isinstance(given, Mapping):
        from tessera_tvm.verify.onnx_graph import whole_model

        names = (info.name for info in whole_model(subject.exported.model).graph.input)
        given = [given[name] for name in names if name in given]
    return list(map(to_numpy, given if isinstance(given, tuple | list) else [given]))


def write_dump(subject: Subject, settings: Settings, report: Report, folder: Path) -> None:
    """Fill an empty folder. This runs the export and alters its result, so it is for a child."""
    with user_code("saving the model", report.phase or "export", "E_ARTIFACT_IO"):
        plugins.activate(settings.plugins)
        inputs = _inputs(subject, report)
        name, operators = _write_model(subject, folder, report.phase in ("run", "verify"))
    files = plugins.files_behind(settings.plugins, check_options(**settings.options).extra_passes)
    for file in files:
        shutil.copy(file, folder)
    limits = {"timeout": settings.limits.seconds, "memory_limit": settings.limits.memory}
    options = settings.described() | limits | {"tolerance": settings.tolerance}
    dumps.write(folder, name, inputs, options, report.as_dict(), [f.name for f in files], operators)
    for file_name in ("report.md", "report.json"):
        report.save(folder / file_name)


def save_dump(
    subject: Subject, settings: Settings, report: Report, path: str | os.PathLike[str]
) -> str:
    """Write a dump, and return a hint that says how to replay it, or why there is none."""

    def work(folder: Path) -> TesseraError | None:
        try:
            write_dump(subject, settings, report, folder)
        except TesseraError as error:
            return error
        return None

    try:
        with dumps.new_folder(path) as folder:
            outcome = isolation.isolated(lambda: work(folder), isolation.Limits(None, None))
            if outcome.death or outcome.value:
                raise outcome.value or TesseraError(f"saving it ended in {outcome.death}")
    except TesseraError as error:
        return f"no dump was written: {error.message}"
    return f"replay it with: tessera triage {os.fspath(path)}"
