"""Rewrites api.md from the code."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import tessera_tvm

PAGE = Path(__file__).with_name("api.md")
# Each public module, and the page that explains it.
MODULES = {
    "op": "language.md#operators",
    "tensor": "language.md#tensors",
    "graph": "language.md#modules",
    "schedule": "language.md#hints-and-checks",
    "dist": "distributed.md",
    "numerics": "numerics.md",
    "autotune": "tuning.md#one-operator",
    "profile": "profiling.md",
    "profiler": "profiling.md",
    "errors": "errors.md",
    "logging": "errors.md#logging-and-variables",
    "session": "onnx-runtime.md#inferencesession",
    "onnx_backend": "onnx-runtime.md#the-onnx-backend",
}
# Result classes that no public function's return annotation names.
RESULTS = ["lang.modules:Module"]
# Members and constructors that only the package itself should call.
INTERNAL = {
    "BackendRep",
    "CompiledModel",
    "Program",
    "Report.of_error",
    "Router.gates",
    "Session",
    "Stream.admit",
    "Stream.synchronize_awaited",
    "Tensor",
    "TesseraError.place",
}
HEAD = """# API reference

<!-- Written by docs/list_api.py. Edit the docstrings, and run it. -->

Every public name, with the first paragraph of its docstring. `help()` has the rest, and the types.
A name that is not on this page is internal, and may change.
"""


def _ours(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("tessera_tvm")


def _imported_inside(function: Any) -> dict[str, Any]:
    """Returns the contents of the modules of ours that a function imports when it is called."""
    names = (x for x in function.__code__.co_names if x.startswith("tessera_tvm."))
    return {k: v for name in names for k, v in vars(importlib.import_module(name)).items()}


def _summary(value: Any) -> str:
    text = value.__doc__ or ""
    made_up = dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(")
    if made_up or not _ours(value):
        return ""
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split()).replace("|", r"\|")


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    if isinstance(default, enum.Enum):
        default = _Verbatim(default.name)
    elif isinstance(default, str):
        default = _Verbatim(f'"{default}"')
    return parameter.replace(annotation=parameter.empty, default=default)


class _Verbatim(str):
    __repr__ = str.__str__


def _fields(cls: type) -> list[str]:
    """Returns a class's public fields: those that it annotates, and those that `__init__` sets."""
    names = []
    for base in filter(_ours, reversed(cls.__mro__)):
        names += inspect.get_annotations(base)
        if "__init__" in vars(base) and not dataclasses.is_dataclass(base):
            names += [
                part.attr
                for part in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base.__init__))))
                if isinstance(part, ast.Attribute)
                and isinstance(part.ctx, ast.Store)
                and ast.unparse(part.value) == "self"
            ]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


class Reference:
    def __init__(self) -> None:
        self.listed: dict[Any, str] = {}
        self.returned: list[type] = []

    def call(self, name: str, value: Any, is_method: bool = False) -> str:
        signature = inspect.signature(value)
        parameters = [p for p in signature.parameters.values() if not p.name.startswith("_")]
        text = f"{name}{inspect.Signature([_bare(p) for p in parameters[is_method:]])}"
        result = self.result(value) if inspect.isroutine(value) else None
        return f"`{text} -> {result}`" if result else f"`{text}`"

    def result(self, function: Any) -> str | None:
        """Returns the return annotation if it names a Tessera class, and queues that class."""
        function = inspect.unwrap(function)
        annotation = function.__annotations__.get("return")
        if not isinstance(annotation, str):  # drop the modules, as in `pathlib.Path`
            annotation = re.sub(r"(\w+\.)+", "", inspect.formatannotation(annotation))
        known = _imported_inside(function) | function.__globals__
        named = [known.get(word) for word in re.findall(r"\w+", annotation)]
        classes = [value for value in named if inspect.isclass(value) and _ours(value)]
        self.returned += classes
        return annotation.replace("|", r"\|") if classes and annotation != "Tensor" else None

    def of_class(self, name: str, cls: type, is_made: bool = True) -> list[tuple[str, str]]:
        if issubclass(cls, enum.Enum):
            values = ", ".join(f"`{member}`" for member in cls.__members__)
            return [(f"`{name}`", f"{_summary(cls)} One of {values}.".strip())]
        base = next((base for base in cls.__mro__[1:] if base in self.listed), None)
        has_init = any("__init__" in vars(each) for each in filter(_ours, cls.__mro__))
        is_made = is_made and has_init and not (base and cls.__init__ is base.__init__)
        is_made = is_made and name not in INTERNAL
        about = [_summary(cls), f"Extends `{self.listed[base]}`." if base else ""]
        if fields := [field for field in _fields(cls) if not (base and field in _fields(base))]:
            about.append(f"Has {', '.join(f'`{field}`' for field in fields)}.")
        rows = [(self.call(name, cls) if is_made else f"`{name}`", " ".join(filter(None, about)))]

        members: dict[str, Any] = {}
        for each in filter(_ours, reversed(cls.__mro__)):
            if not (base and issubclass(base, each)):
                members |= vars(each)
        for key, member in sorted(members.items()):
            if (key.startswith("_") and key != "__call__") or f"{name}.{key}" in INTERNAL:
                continue
            if isinstance(member, property | functools.cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                self.result(getter)
                rows.append((f"`{name}.{key}`", _summary(getter)))
            elif inspect.isroutine(member) and _ours(member):
                method = getattr(cls, key)
                call = self.call(f"{name}.{key}", method, inspect.isfunction(member))
                rows.append((call, _summary(method)))
        return rows

    def of_module(self, module: Any) -> list[tuple[str, str]]:
        values = {name: getattr(module, name) for name in module.__all__}
        # Functions first, then each class after its bases.
        order = sorted(values, key=lambda name: len(getattr(values[name], "__mro__", ())) > 0)
        order.sort(key=lambda name: sum(map(_ours, getattr(values[name], "__mro__", ()))))
        rows = []
        for name in order:
            value = values[name]
            if inspect.ismodule(value):
                if name not in MODULES:
                    sys.exit(f"add the public module {name} to MODULES in docs/list_api.py")
            elif not callable(value):
                rows.append((f"`{name}`", f"A `{type(value).__name__}`."))
            elif value in self.listed:
                rows.append((f"`{name}`", f"The same as `{self.listed[value]}`."))
            else:
                is_class = inspect.isclass(value)
                rows += (
                    self.of_class(name, value)
                    if is_class
                    else [(self.call(name, value), _summary(value))]
                )
                prefix = module.__name__.partition(".")[2] or "tessera"
                self.listed[value] = f"{prefix}.{name}"
        return rows

    def of_results(self) -> list[tuple[str, str]]:
        for path in RESULTS:
            module, _, name = path.partition(":")
            self.returned.append(getattr(importlib.import_module(f"tessera_tvm.{module}"), name))
        rows = []
        for cls in list(dict.fromkeys(self.returned)):
            if cls not in self.listed:
                rows += self.of_class(cls.__name__, cls, is_made=False)
                self.listed[cls] = cls.__name__
        return rows


def _section(heading: str, lead: str, rows: list[tuple[str, str]]) -> str:
    lines = ["", f"## {heading}", "", lead, "", "| Name | About |", "|---|---|"]
    plain: list[str] = []  # adjacent names without a docstring share a row
    for name, about in [*rows, ("", "end")]:
        if not about:
            plain.append(name)
            continue
        if plain:
            lines.append(f"| {', '.join(plain)} | |")
            plain = []
        if name:
            lines.append(f"| {name} | {about} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    reference = Reference()
    lead = "`import tessera_tvm as tessera`. Its modules follow."
    text = HEAD + _section("`tessera_tvm`", lead, reference.of_module(tessera_tvm))
    for name, link in MODULES.items():
        module = importlib.import_module(f"tessera_tvm.{name}")
        title = PAGE.with_name(link.partition("#")[0]).read_text().partition("\n")[0][2:]
        text += _section(f"`{name}`", f"See [{title}]({link}).", reference.of_module(module))
    lead = "What the functions above return. These classes are not imported or made by name."
    return text + _section("Results", lead, reference.of_results())


if __name__ == "__main__":
    PAGE.write_text(page())
