"""Saves a failing model's source, sample, options and report as a crash dump."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import tvm

from tessera_tvm.base import dumps, isolation
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug import plugins, saved_code, saved_database
from tessera_tvm.debug.cases import DebugCase, describe_options
from tessera_tvm.debug.report import Report
from tessera_tvm.frontends import user_converters
from tessera_tvm.verify.inputs import as_example
from tessera_tvm.verify.model_under_test import ModelUnderTest
from tessera_tvm.verify.samples import SampleSpec
from tessera_tvm.verify.user_errors import result_or_error, wrap_errors


def save_dump(
    case: DebugCase, spec: SampleSpec, report: Report, path: str | os.PathLike[str]
) -> list[str]:
    """Writes a dump from a child process. Returns hints: how to replay it, or why it failed."""
    try:
        with dumps.new_folder(path) as folder:
            work = partial(write_dump, case, spec, report, folder)
            outcome = isolation.isolated(
                lambda: result_or_error(work), isolation.Limits(None, None)
            )
            if outcome.death or isinstance(outcome.value, TesseraError):
                raise outcome.value or TesseraError(f"saving it ended in {outcome.death}")
    except TesseraError as error:
        return [f"no dump was written: {error.message}"]
    return [*outcome.value, f"replay it with: tessera triage {shlex.quote(os.fspath(path))}"]


def write_dump(case: DebugCase, spec: SampleSpec, report: Report, folder: Path) -> list[str]:
    """Fills an empty folder, and returns notes on what it holds and what a replay will lack.

    Call this in a child, since it modifies the exported model.
    """
    checked = check_options(**case.options)
    with wrap_errors("saving the model", report.phase or "export", "E_ARTIFACT_IO"):
        plugins.activate(case.plugins)
        if report.phase == "import":
            inputs = _inputs_for_import(case.model)
        else:
            inputs = [array for _, array in sorted(case.model.sampler.sample(spec).arrays.items())]
        if checked.database and not case.is_artifact and report.phase not in ("export", "import"):
            saved_database.save(folder, case.model.imported, checked, case.limits)
        has_run = report.phase in ("run", "verify")
        name, operators = _write_model(case.model, spec if has_run else None, folder)
        modules = [x for x in dict.fromkeys(case.plugins) if Path(x.__file__ or "").is_file()]
        files = [Path(shutil.copy(str(module.__file__), folder)) for module in modules]
        custom = [schema.partition("(")[0] for schema in operators]
        converters = _converters_to_save(case.model, custom, modules)
        verified = custom if report.phase == "verify" else []
        caveats = saved_code.save(folder, checked.extra_passes, converters, verified, modules)
    limits = {"timeout": case.limits.seconds, "memory_limit": case.limits.memory}
    options = describe_options(case.options) | limits | {"tolerance": case.tolerance}
    if not case.is_artifact:  # an enclosing PassContext may have set these
        options |= {"opt_level": checked.opt_level} if checked.opt_level != 2 else {}
        options |= {"disabled_passes": sorted(checked.disabled)} if checked.disabled else {}
    dumps.write(folder, name, inputs, options, report.as_dict(), [f.name for f in files], operators)
    for file_name in ("report.md", "report.json"):
        report.save(folder / file_name)
    return caveats


def _converters_to_save(
    tested: ModelUnderTest, custom: Sequence[str], modules: Sequence[ModuleType]
) -> list[user_converters.UserConverter]:
    """Returns the user's converters that the model may use, except those of the plugins.

    Any standard operator counts, since a decomposition may bring it in.
    """
    if tested.kind == "onnx" and tested.exported:
        from tessera_tvm.verify.onnx_reference import load_model

        domains = {"", *(x.domain for x in load_model(tested.exported.model).opset_import)}

        def is_used(operator: str) -> bool:
            return operator.rpartition("::")[0] in domains
    else:
        prefixes = "aten.", *(f"{name.replace('::', '.')}." for name in custom)

        def is_used(operator: str) -> bool:
            return f"{operator}.".startswith(prefixes)

    plugin_names = {module.__name__ for module in modules}
    return [
        replace(x, operators=used)
        for x in user_converters.registered(tested.kind)
        if (used := tuple(filter(is_used, x.operators)))
        and getattr(x.function, "__module__", None) not in plugin_names
    ]


def _inputs_for_import(tested: ModelUnderTest) -> list[np.ndarray]:
    """Returns the example inputs that the import phase reads, which only ONNX's does."""
    given = as_example(tested.source.example_inputs)
    if tested.kind != "onnx" or given is None or tested.exported is None:
        return []
    if isinstance(given, Mapping):
        from tessera_tvm.verify.onnx_reference import load_model

        names = (info.name for info in load_model(tested.exported.model).graph.input)
        given = tuple(given[name] for name in names if name in given)
    return list(map(to_numpy, given))


def _write_model(
    tested: ModelUnderTest, spec: SampleSpec | None, folder: Path
) -> tuple[str, list[str]]:
    """Returns the name of the file written, and the schemas of the custom operators in it."""
    if tested.kind == "compiled":
        tested.source.load().save(folder / "model.tessera")
        return "model.tessera", []
    if tested.exported is None:
        raise OptionError("a Program cannot be saved", hints="give its source instead")
    model = tested.exported.model
    if tested.kind == "torch":
        from tessera_tvm.debug.torch_graph import save_standalone

        model = tested.traced_at(tested.sampler.sample(spec), dynamic=True) if spec else model
        return "model.pt2", save_standalone(model, folder / "model.pt2")
    if tested.kind == "onnx":
        import onnx

        from tessera_tvm.verify.onnx_reference import load_model

        path, is_file = folder / "model.onnx", isinstance(model, Path)
        onnx.save(load_model(model), path, save_as_external_data=is_file, location="weights.bin")
        return "model.onnx", []
    module = tested.imported.with_constants() if tested.kind == "language" else model
    (folder / "model.json").write_text(tvm.ir.save_json(module))
    return "model.json", []
