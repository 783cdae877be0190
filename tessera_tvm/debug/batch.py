"""Triage of many models at once: the submodules of one, or the files in a folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from tessera_tvm.base import display
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug.replay import open_subject
from tessera_tvm.debug.report import PHASES, Report
from tessera_tvm.debug.settings import COMPILE_OPTIONS, Settings
from tessera_tvm.debug.sources import Source, open_source
from tessera_tvm.debug.subject import Subject
from tessera_tvm.debug.trial import run_trial, supervise
from tessera_tvm.verify.inputs import Example
from tessera_tvm.verify.samples import Given, Recipe, Sampling, as_example

if TYPE_CHECKING:
    from torch import nn

_Call = tuple["nn.Module", Example]

_SUFFIXES = (".onnx", ".pt2", ".py", ".tessera")
_DEFINES_MODEL = re.compile(rb"^(def |class |from \S+ import .*)?\bmodel\b", re.MULTILINE)


class Table(dict[str, Report]):
    """Reports by name."""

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

    def as_dict(self) -> dict[str, Any]:
        reports = {name: report.as_dict() for name, report in self.items()}
        return {"format": "tessera-table", "version": 1, "ok": self.ok, "reports": reports}

    def to_junit(self) -> str:
        failures = sum(not report.ok for report in self.values())
        suite = ElementTree.Element(
            "testsuite", name="tessera", tests=str(len(self)), failures=str(failures)
        )
        for name, report in self.items():
            seconds = f"{sum(report.seconds.values()):.3f}"
            case = ElementTree.SubElement(
                suite, "testcase", classname="tessera", name=name, time=seconds
            )
            if not report.ok:
                kind = f"{report.phase}/{report.category}"
                ElementTree.SubElement(
                    case, "failure", type=kind, message=report.message
                ).text = repr(report)
        ElementTree.indent(suite)
        text = ElementTree.tostring(suite, "unicode", xml_declaration=True)
        return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", text) + "\n"  # which XML cannot hold

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JUnit XML if the name ends in .xml, Markdown if in .md, and otherwise JSON."""
        write = {".xml": self.to_junit, ".md": self.to_markdown}.get(Path(path).suffix.lower())
        with atomic_write(path) as file:
            file.write((write() if write else json.dumps(self.as_dict(), indent=2)).encode())


def triage_folder(folder: str | os.PathLike[str], **options: Any) -> Table:
    """A report for each .onnx, .pt2, .tessera and .py file below a folder, as by `triage`."""
    for name in {"dynamic_shapes", "samples"} & set(options):
        hint = "give it to triage, with that model"
        raise OptionError(f"{name} is for one model, not a folder", where=name, hints=hint)
    blank, settings = open_subject(None, None, options)
    files = sorted(
        f for f in Path(folder).rglob("*") if f.suffix.lower() in _SUFFIXES and f.is_file()
    )
    files = [
        file
        for file in files
        if file.suffix.lower() != ".py" or _DEFINES_MODEL.search(file.read_bytes())
    ]
    if not files:
        raise OptionError(
            f"there is no model in {os.fspath(folder)}", hints=f"name files {', '.join(_SUFFIXES)}"
        )

    def report(file: Path) -> Report:
        subject = Subject(
            str(file.relative_to(folder)), lambda: (open_source(str(file)), ()), blank.sampling
        )
        if Source.of(file, None, None).is_compiled:  # whose report shows that it had no options
            return run_trial(subject, settings.without(*set(COMPILE_OPTIONS) - {"threads"})).report
        return run_trial(subject, settings).report

    return Table({found.model: found for found in map(report, files)})


def triage_components(
    source: Any, example_inputs: Any = None, *, depth: int = 1, **options: Any
) -> Table:
    """A report for each submodule of a PyTorch model, on the inputs that one run gives it.

    It goes `depth` levels down, and further into whatever fails. `options` are as for `triage`.
    """
    return components(*open_subject(source, example_inputs, options), depth)


def components(subject: Subject, settings: Settings, depth: int) -> Table:
    if isinstance(depth, bool) or not isinstance(depth, int) or depth < 1:
        hint = "give a number of levels, from 1 up"
        raise OptionError(f"depth cannot be {depth!r}", where="depth", hints=hint)

    def work() -> Table:
        model, example = _module_of(subject)
        whole = run_trial(subject, settings)
        table, calls = Table({"(whole)": whole.report}), _capture(model, example)
        failing = {}
        if whole.report.inputs and not whole.report.ok:
            sample = subject.sampler.sample(whole.recipe)
            if sample.example is None or whole.recipe != Recipe():
                args, named = subject.caller.arguments(sample, is_eager=True)
                failing = _capture(model, tuple(args), named)

        def visit(path: str, module: nn.Module, level: int) -> None:
            for name, child in _called_children(path, module, calls):
                part = _component(name, calls[child], failing.get(child))
                inner = "" if calls[child][0] is child else "module."
                table[name] = run_trial(part, _settings_within(settings, name, inner)).report
                if level < depth or not table[name].ok:
                    visit(f"{name}.", child, level + 1)

        visit("", model, 1)
        return table

    found = supervise(subject, settings, work, exporting=False)
    return Table({"(whole)": found}) if isinstance(found, Report) else found


def _settings_within(settings: Settings, path: str, prefix: str) -> Settings:
    """The settings for the submodule at `path`, whose layers' names then start with `prefix`."""
    kept = check_options(**settings.options).keep_float32
    if any(f"{path}.".startswith(f"{name}.") for name in kept):
        return settings.without_precision()
    inner = [prefix + name.removeprefix(f"{path}.") for name in kept if name.startswith(f"{path}.")]
    return settings.changed(keep_float32=inner) if inner else settings.without("keep_float32")


def _called_children(path: str, module: Any, captured: Any) -> Iterator[tuple[str, Any]]:
    """Lists and dicts of modules are never called themselves, so they are looked through."""
    for name, child in module.named_children():
        if child in captured:
            yield path + name, child
        else:
            yield from _called_children(f"{path}{name}.", child, captured)


def _module_of(subject: Subject) -> tuple[nn.Module, Example]:
    import torch

    model, example = subject.source.model, as_example(subject.source.example_inputs)
    if not isinstance(model, torch.nn.Module) or example is None:
        raise OptionError(
            "components are those of an nn.Module", hints="give one, with example inputs"
        )
    return model, example


def _component(name: str, call: _Call, failing: _Call | None) -> Subject:
    """A submodule, whose sizes are dynamic where the model's failing sample changes them."""
    import torch

    (module, example), sampling, shapes = call, Sampling(vary=False), None
    if failing:
        sampling, shapes = (
            Sampling([Given(failing[1])], vary=False),
            torch.export.AdditionalInputs(),
        )
        for inputs in (example, failing[1]):
            shapes.add(*((), inputs) if isinstance(inputs, dict) else (inputs,))
    part = Subject.of(module, example, shapes, sampling)
    part.name, part.is_piece = name, True
    return part


def _capture(
    model: nn.Module, example: Example, named: dict[str, Any] | None = None
) -> dict[nn.Module, _Call]:
    """Each submodule with its first call's arguments. If the model raises, those reached."""
    import torch

    from tessera_tvm.verify.torch_arguments import copy_tensors

    captured: dict[nn.Module, _Call] = {}

    class Called(torch.nn.Module):
        """For a call with both kinds of argument, which example inputs cannot express."""

        def __init__(self, module: Any) -> None:
            super().__init__()
            self.module, self.training = module, module.training

        def forward(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
            return self.module(*args, **named)

    def record(module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        if module not in captured:
            call = (Called(module), (args, named)) if args and named else (module, named or args)
            captured[module] = call[0], copy_tensors(call[1])

    hooks = [m.register_forward_pre_hook(record, with_kwargs=True) for m in model.modules()]
    given = copy_tensors(example)
    with torch.no_grad(), contextlib.suppress(Exception):  # the rows show what went wrong
        model(**given) if isinstance(given, Mapping) else model(*given, **named or {})
    for hook in hooks:
        hook.remove()
    return captured
