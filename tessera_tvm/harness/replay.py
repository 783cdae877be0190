"""Writes crash dumps of a source model, and opens them again."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tessera_tvm.compiler.options import check_options
from tessera_tvm.errors import OptionError, TesseraError
from tessera_tvm.harness import isolation, plugins
from tessera_tvm.harness.feeds import Feed
from tessera_tvm.harness.report import Report
from tessera_tvm.harness.sources import Source, user_code
from tessera_tvm.harness.subject import Subject
from tessera_tvm.harness.trial import Settings
from tessera_tvm.runtime import dumps


def open_subject(
    source: Any, example_inputs: Any, options: Mapping[str, Any]
) -> tuple[Subject, Settings]:
    """What the arguments of the harness's functions describe."""
    options = dict(options)
    dynamic_shapes = options.pop("dynamic_shapes", None)
    if added := plugins.load(options.pop("plugins", ())):
        given = check_options(extra_passes=options.get("extra_passes", ())).extra_passes
        options["extra_passes"] = [*given, *added]
    if isinstance(source, str | os.PathLike) and dumps.is_dump(source):
        subject, stored = _open_dump(Path(source), "extra_passes" in options)
        options = stored | options
    else:
        subject = Subject.of(source, example_inputs, dynamic_shapes)
    return subject, Settings.of(**options)


def _open_dump(folder: Path, has_passes: bool) -> tuple[Subject, dict[str, Any]]:
    dump = dumps.read(folder)
    options = {name: value for name, value in dump.options.items() if value is not None}
    modules = [plugins.open_plugin(path) for path in dump.plugins]
    if "extra_passes" in options and not has_passes:
        options["extra_passes"] = [plugins.find_pass(n, modules) for n in options["extra_passes"]]
    feeds = [Feed(None, array.shape, array=array) for array in dump.inputs]

    def opener() -> tuple[Source, list[Feed]]:
        model: Any = dump.model
        if dump.model.suffix == ".json":
            import tvm

            model = tvm.ir.load_json(dump.model.read_text())
        return Source(folder.resolve().name, model), feeds

    return Subject(folder.resolve().name, opener), options


def _write_model(subject: Subject, folder: Path) -> str:
    model = subject.exported.model if subject.exported else subject.source.model
    if subject.kind == "compiled":
        subject.source.load().save(folder / (name := "model.tessera"))
    elif subject.exported is None:
        raise OptionError("a Program cannot be saved", hints="give its source instead")
    elif subject.kind == "torch":
        import torch

        torch.export.save(model, folder / (name := "model.pt2"))
    elif subject.kind == "onnx":
        import onnx

        from tessera_tvm.harness.onnx_graph import whole_model

        whole, name = whole_model(model), "model.onnx"
        outside = isinstance(model, Path) and any(len(t.dims) for t in whole.graph.initializer)
        onnx.save(whole, folder / name, save_as_external_data=outside, location="weights.bin")
    else:
        import tvm

        (folder / (name := "model.json")).write_text(tvm.ir.save_json(model))
    return name


def write_dump(subject: Subject, settings: Settings, report: Report, folder: Path) -> None:
    """Fill an empty folder. This runs the export, so it belongs in a child."""
    with user_code("saving the model", report.phase or "export", "E_ARTIFACT_IO"):
        name = _write_model(subject, folder)
        inputs = [] if report.phase == "import" else list(subject.arrays.values())
    files = plugins.files_behind(check_options(**settings.options).extra_passes)
    for file in files:
        shutil.copy(file, folder)
    limits = {"timeout": settings.limits.seconds, "memory_limit": settings.limits.memory}
    options = settings.described() | limits | {"tolerance": settings.tolerance}
    dumps.write(folder, name, inputs, options, report.as_dict(), [file.name for file in files])
    report.save(folder / "report.md")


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
