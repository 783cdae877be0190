"""Triages many models at once: the submodules of a model, or the files in a folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tessera_tvm.base import display
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.files import write_text
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.options import check_number
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug.cases import CODE_OPTIONS, DebugCase, open_case
from tessera_tvm.debug.model_files import open_source
from tessera_tvm.debug.report import PHASES, Report
from tessera_tvm.debug.supervision import supervise
from tessera_tvm.debug.trial import run_trial
from tessera_tvm.verify.inputs import Arguments, Example, as_example, split_example
from tessera_tvm.verify.model_under_test import ModelUnderTest, Source
from tessera_tvm.verify.samples import GivenCall, SampleSpec, Sampling
from tessera_tvm.verify.verification import WITHOUT_PRECISION

if TYPE_CHECKING:
    from torch import nn

_Call = tuple["nn.Module", Example]

_WHOLE = "(whole)"  # the name of the row for the model itself
_SUFFIXES = (".onnx", ".pt2", ".py", ".tessera")
_DEFINES_MODEL = re.compile(rb"^(def |class |from \S+ import .*)?\bmodel\b", re.MULTILINE)


class Table(dict[str, Report]):
    """Maps the name of each model or submodule to its report, and prints as a table."""

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.values())

    def _rows(self) -> list[list[str]]:
        rows = [["", *PHASES, "cause"]]
        for name, report in self.items():
            passed = PHASES.index(report.phase) if report.phase else len(PHASES)
            cells = [*["ok"] * passed, "FAIL", *["-"] * len(PHASES)][: len(PHASES)]
            cause = "" if report.ok else f"{report.category}: {report.message.splitlines()[0][:80]}"
            rows.append([name, *cells, cause])
        return rows

    def summary(self) -> str:
        failures = Counter(f"{r.phase}/{r.category}" for r in self.values() if not r.ok)
        kinds = "".join(f"; {count} {kind}" for kind, count in failures.most_common())
        return f"{len(self) - failures.total()} of {len(self)} ok{kinds}"

    def __repr__(self) -> str:
        head, *rows = self._rows()
        return f"{display.Table(head, rows)}\n{self.summary()}"

    def to_markdown(self) -> str:
        head, *rows = ([cell.replace("|", "\\|") for cell in row] for row in self._rows())
        lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
        return "\n".join(lines) + f"\n\n{self.summary()}\n"

    def _repr_html_(self) -> str:
        head, *rows = self._rows()
        return display.Document(self.summary(), display.Table(head, rows))._repr_html_()

    def as_dict(self) -> dict[str, object]:
        reports = {name: report.as_dict() for name, report in self.items()}
        return {"format": "tessera-table", "version": 1, "ok": self.ok, "reports": reports}

    def to_junit(self) -> str:
        failures = sum(not report.ok for report in self.values())
        suite = Element("testsuite", name="tessera", tests=str(len(self)), failures=str(failures))
        for name, report in self.items():
            seconds = f"{sum(report.seconds.values()):.3f}"
            case = SubElement(suite, "testcase", classname="tessera", name=name, time=seconds)
            if not report.ok:
                kind = f"{report.phase}/{report.category}"
                SubElement(case, "failure", type=kind, message=report.message).text = repr(report)
        indent(suite)
        text = tostring(suite, "unicode", xml_declaration=True)
        return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", text) + "\n"  # XML cannot hold these

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JUnit XML to a .xml file, Markdown to a .md file, and JSON to any other."""
        write = {".xml": self.to_junit, ".md": self.to_markdown}.get(Path(path).suffix.lower())
        write_text(path, write() if write else json.dumps(self.as_dict(), indent=2))


def triage_folder(folder: str | os.PathLike[str], **options: object) -> Table:
    """Triages each .onnx, .pt2, .tessera and .py file below a folder. See `triage` for options."""
    for name in {"dynamic_shapes", "samples"} & set(options):
        hint = "give it to triage, with that model"
        raise OptionError(f"{name} is for one model, not a folder", where=name, hints=hint)
    template = open_case(None, None, options)
    if not (files := sorted(filter(_is_model_file, Path(folder).rglob("*")))):
        hint = f"name files {', '.join(_SUFFIXES)}"
        raise OptionError(f"there is no model in {os.fspath(folder)}", hints=hint)

    def report(file: Path) -> Report:
        model = ModelUnderTest(lambda: open_source(str(file)), template.model.sampling)
        case = replace(template, name=str(file.relative_to(folder)), model=model)
        return run_trial(
            case.without(*CODE_OPTIONS) if Source.of(file).is_compiled else case
        ).report

    return Table({found.model: found for found in map(report, files)})


def _is_model_file(file: Path) -> bool:
    if file.suffix.lower() not in _SUFFIXES or not file.is_file():
        return False
    return file.suffix.lower() != ".py" or bool(_DEFINES_MODEL.search(file.read_bytes()))


def triage_components(
    source: object, example_inputs: object = None, *, depth: int = 1, **options: object
) -> Table:
    """Triages each submodule of a PyTorch model, on the inputs that one run gives it.

    This goes `depth` levels down, and further into whatever fails. See `triage` for the options.
    """
    return triage_submodules(open_case(source, example_inputs, options), depth)


def triage_submodules(case: DebugCase, depth: int) -> Table:
    check_number("depth", depth, 1, whole=True)

    def work() -> Table:
        import torch

        model, example = case.model.source.model, as_example(case.model.source.example_inputs)
        if not isinstance(model, torch.nn.Module) or example is None:
            hint = "give one, with example inputs"
            raise OptionError("only an nn.Module has components", hints=hint)
        whole = run_trial(case)
        table, failing = Table({_WHOLE: whole.report}), {}
        calls = _record_calls(model, split_example(example))
        if whole.report.inputs and not whole.report.ok:
            sample = case.model.sampler.sample(whole.sample)
            if sample.example is None or whole.sample != SampleSpec():
                failing = _record_calls(model, case.model.caller.arguments(sample, is_eager=True))

        def visit(path: str, module: nn.Module, level: int) -> None:
            for name, child in _called_children(path, module, calls):
                prefix = "" if calls[child][0] is child else "module."
                tested = _submodule_under_test(calls[child], failing.get(child))
                part = replace(case, name=name, model=tested, is_fragment=True)
                table[name] = run_trial(_rebase_kept_layers(part, prefix)).report
                if level < depth or not table[name].ok:
                    visit(f"{name}.", child, level + 1)

        visit("", model, 1)
        return table

    found = supervise(case, work, prepare="source")
    return Table({_WHOLE: found}) if isinstance(found, Report) else found


def _rebase_kept_layers(part: DebugCase, prefix: str) -> DebugCase:
    """Renames the layers in `keep_float32` for a submodule, in which they start with `prefix`."""
    kept, path = check_options(**part.options).keep_float32, f"{part.name}."
    if any(path.startswith(f"{name}.") for name in kept):
        return part.without(*WITHOUT_PRECISION)
    inner = [prefix + name.removeprefix(path) for name in kept if name.startswith(path)]
    return part.with_options(keep_float32=inner) if inner else part.without("keep_float32")


def _called_children(
    path: str, module: nn.Module, calls: Mapping[nn.Module, _Call]
) -> Iterator[tuple[str, nn.Module]]:
    """Yields the submodules that were called, looking inside any that were not, such as lists."""
    for name, child in module.named_children():
        if child in calls:
            yield path + name, child
        else:
            yield from _called_children(f"{path}{name}.", child, calls)


def _submodule_under_test(call: _Call, failing: _Call | None) -> ModelUnderTest:
    """Adds the call from the model's failing sample, and makes the sizes that differ dynamic."""
    import torch

    (module, example), samples, shapes = call, [], None
    if failing:
        samples, shapes = [GivenCall(failing[1])], torch.export.AdditionalInputs()
        for inputs in (example, failing[1]):
            shapes.add(*((), inputs) if isinstance(inputs, dict) else (inputs,))
    return ModelUnderTest(lambda: Source.of(module, example, shapes), Sampling(samples, vary=False))


def _record_calls(model: nn.Module, arguments: Arguments) -> dict[nn.Module, _Call]:
    """Runs the model, and returns the first call of each submodule that it reaches."""
    import torch

    from tessera_tvm.verify.torch_arguments import copy_tensors

    calls: dict[nn.Module, _Call] = {}

    class Wrapper(torch.nn.Module):
        """Makes a call with positional and named arguments, which example inputs cannot express."""

        def __init__(self, module: nn.Module) -> None:
            super().__init__()
            self.module, self.training = module, module.training

        def forward(self, args: tuple[object, ...], named: dict[str, object]) -> object:
            return self.module(*args, **named)

    def record(module: nn.Module, args: tuple[object, ...], named: dict[str, object]) -> None:
        if module not in calls:
            call = (Wrapper(module), (args, named)) if args and named else (module, named or args)
            calls[module] = call[0], copy_tensors(call[1])

    args, named = copy_tensors(arguments)
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        try:
            model(*args, **named)
        except Exception as error:  # a model may raise anything, and its own rows report that
            LOG.info("the model raised %r, so its later submodules have no rows", error)
    return calls
