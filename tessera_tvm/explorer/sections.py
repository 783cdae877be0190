"""Cuts the text of each level into the parts that belong to each kernel."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tessera_tvm.codegen.listing import UNIT
from tessera_tvm.ir.printer import Line
from tessera_tvm.runtime.artifact import KernelFacts

_PARTS = {
    "; LLVM IR": ("LLVM IR", "llvm"),
    "; Assembly": ("Assembly", "gas"),
    "// Source": ("Source", "cpp"),
    "// PTX": ("PTX", "ptx"),
    "// AMDGCN": ("AMDGCN", "gas"),
}
_DEFINITION = re.compile(r"(?:define .*?@|KERNEL\(\d+\) |.*\.entry )(\w+)\(|(\w+):")


@dataclass
class Section:
    kernel: str  # empty for host code
    part: str = ""  # for target code, its form, such as "Assembly"
    language: str = "python"
    lines: list[Line] = field(default_factory=list)


def called_name(line: str) -> str:
    """Returns the name of the kernel or operator that a line of IR calls."""
    name, _, arguments = line.partition(" = ")[2].partition("(")
    return arguments.partition(",")[0] if name == "call_tir" else name


def of_module(lines: Sequence[Line], kernels: set[str]) -> Iterator[Section]:
    """Splits a module's IR into its functions, each of which ends with two empty lines."""
    section, named = Section(""), False
    for line in lines:
        if not named and (match := re.match(r"def (\w+)\(", line[0])):
            section.kernel, named = match[1] if match[1] in kernels else "", True
        section.lines.append(line)
        if [text for text, _ in section.lines[-2:]] == ["", ""]:
            yield section
            section, named = Section(""), False
    yield from [section] * bool(section.lines)


def of_target(text: str, kernels: Sequence[KernelFacts]) -> Iterator[Section]:
    """Splits target code by symbol, not by name, since kernels with equal code share a symbol."""
    symbols = {symbol: x.symbols[0] for x in kernels for symbol in x.symbols}
    section = Section("", "Source", "cpp")
    for line in text.splitlines():
        match = _DEFINITION.match(line)
        owner = symbols.get(match[1] or match[2]) if match else None
        if line in _PARTS or line == UNIT or (owner and section.kernel not in ("", owner)):
            yield from [section] * bool(section.lines)
            section = Section("", *_PARTS.get(line, (section.part, section.language)))
        if line not in _PARTS and line != UNIT:
            section.kernel = section.kernel or owner or ""
            section.lines.append((line, []))
    yield from [section] * bool(section.lines)
