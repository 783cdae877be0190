"""Everything that a view shows, as the data that its page reads."""

from __future__ import annotations

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tessera_tvm.base.display import format_si
from tessera_tvm.base.errors import Location
from tessera_tvm.compiler.kernel_info import kernel_facts
from tessera_tvm.explorer import sections
from tessera_tvm.explorer.builds import Build, Line, operators
from tessera_tvm.explorer.diffs import diff_lines
from tessera_tvm.explorer.markup import highlight
from tessera_tvm.ir import printer
from tessera_tvm.profiling.profiles import METRICS
from tessera_tvm.profiling.runs import Run
from tessera_tvm.runtime.listing import LEVELS

_FOLDERS = re.compile(r"(?<=[#;] )/[^;:]*/(?=[^;/]*:\d)")
_AROUND = 4  # lines of source on each side of one that is used


class Contents:
    def __init__(self, build: Build, run: Run | str) -> None:
        self.build, self.run = build, run
        self.places: dict[Location, int] = {}
        self.lines = {level: build.lines(level) for level in LEVELS[:-1]}
        self.facts = build.artifact.kernels if build.artifact else ()
        if not build.artifact and self.lines["schedule"]:
            self.facts = kernel_facts(build.trace.modules["schedule"], None)
        self.stages = [x for x in build.trace.runs if x.module] if build.trace else []
        self.notes = dict.fromkeys((x for x in LEVELS if not self.lines.get(x)), "not reached")
        if (level := next(iter(self.notes))) != "target" and self.stages:
            self.lines[level] = _any_lines(self.stages[-1].module)
            self.notes[level] = f"as far as the pass {self.stages[-1].name}"
        if build.artifact:
            self.notes.clear()

    def _numbers(self, places: Iterable[Location]) -> list[int]:
        return [self.places.setdefault(x, len(self.places)) for x in places if x != Location()]

    def _section(self, section: sections.Section, called: set[str]) -> dict[str, Any]:
        shown = [_shortened(line) for line, _ in section.lines]
        links = {
            n: [self._numbers(places), _called(line) * (_called(line) in called)]
            for n, (line, places) in enumerate(section.lines)
            if places or _called(line) in called
        }
        lines = highlight(shown, section.language)
        return {"kernel": section.kernel, "part": section.part, "lines": lines, "links": links}

    def _levels(self) -> dict[str, Any]:
        names = {x.name for x in self.facts}
        levels = {
            level: [self._section(x, names) for x in sections.of_module(lines, names)]
            for level, lines in self.lines.items()
        }
        target = self.build.artifact.ir("target") if self.build.artifact else ""
        return levels | {
            "target": [self._section(x, set()) for x in sections.of_target(target, self.facts)]
        }

    def _kernels(self) -> list[dict[str, Any]]:
        places, launches = defaultdict[str, list[int]](list), defaultdict[str, int](int)
        for line, found in self.lines["schedule"]:
            if call := _called(line):
                places[call] += self._numbers(found)
                launches[call] += 1
        for site in self.build.artifact.sites if self.build.artifact else ():
            places[site.kernel] += self._numbers(site.locations)
        rows = self.run.by_kernel() if isinstance(self.run, Run) else {}
        cells = {title: cell for metric in METRICS.values() for title, cell in metric.items()}
        kernels = []
        for x in self.facts:
            row = rows.get(x.name)
            metrics = {title: cell(row) for title, cell in cells.items()} if row else {}
            metrics["occupancy"] = "-" if x.occupancy is None else f"{x.occupancy:.0%}"
            kernels.append(
                {
                    "name": x.name,
                    "symbol": next(iter(x.symbols), ""),
                    "operators": x.operators,
                    "plan": x.plan,
                    "reason": x.reason,
                    "launches": launches[x.name],
                    "places": list(dict.fromkeys(places[x.name])),
                    "ms": 1e3 * row.seconds if row else None,
                    "metrics": {title: cell for title, cell in metrics.items() if cell != "-"},
                }
            )
        return sorted(kernels, key=lambda kernel: -(kernel["ms"] or 0))

    def _passes(self) -> list[dict[str, Any]]:
        passes, before, error = [], list[str](), self.build.error
        for stage in self.build.trace.runs if self.build.trace else ():
            after = before
            if stage.module:
                after = [_shortened(line) for line, _ in _any_lines(stage.module)]
            rules = ", ".join(
                f"{rule} \N{MULTIPLICATION SIGN}{n}" for rule, n in stage.rules.items()
            )
            diff = list(diff_lines(before, after))
            passes.append(
                {"name": stage.name, "ms": 1e3 * stage.seconds, "rules": rules, "diff": diff}
            )
            before = after
        if error and error.pass_name:
            passes.append(
                {"name": error.pass_name, "failed": True, "rules": str(error), "diff": []}
            )
        return passes

    def _sources(self) -> list[dict[str, Any]]:
        """Only the lines around those that are used. A node with no line stands for itself."""
        files: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        nodes = []
        for place, number in self.places.items():
            if place.line:
                files[place.file][place.line].append(number)
            else:
                nodes.append(
                    {
                        "number": "",
                        "html": highlight([printer.one_line(place)], "text")[0],
                        "places": [number],
                    }
                )
        found = [{"file": file, "lines": _excerpts(file, used)} for file, used in files.items()]
        return found + [{"file": "Nodes", "lines": nodes}] * bool(nodes)

    def _summary(self) -> str:
        artifact, run = self.build.artifact, self.run
        if artifact is None:
            return "failed"
        time = f"{1e3 * run.seconds:.3f} ms a call" if isinstance(run, Run) else f"not timed: {run}"
        size = f"{len(self.facts)} kernels, {format_si(artifact.weights.nbytes, 'B')} of weights"
        return " \N{MIDDLE DOT} ".join([(artifact.device or artifact.machine).name, size, time])

    def data(self) -> dict[str, Any]:
        error = self.build.error
        nodes = [
            x._asdict() | {"places": self._numbers(x.places)}
            for x in operators(self.lines["graph"])
        ]
        data = {
            "name": self.build.name,
            "summary": self._summary(),
            "error": error and str(error),
            "failing": self._numbers([error.location] if error and error.location else []),
            "notes": self.notes,
            "nodes": nodes,
            "levels": self._levels(),
            "kernels": self._kernels(),
            "passes": self._passes(),
        }
        return data | {"sources": self._sources(), "modules": [x.module for x in self.places]}


def _shortened(line: str) -> str:
    """Without the folders of the files that its comment names."""
    return _FOLDERS.sub("", line) if "  # " in line else line


def _called(line: str) -> str:
    """The kernel, if this is a line of Schedule IR that calls one."""
    name, _, arguments = line.partition(" = ")[2].partition("(")
    return arguments.partition(",")[0] if name == "call_tir" else name


def _any_lines(module: Any) -> list[Line]:
    try:
        return printer.module_lines(module)
    except Exception:  # what a user's pass gives need not be flat
        return [(line, []) for line in printer.any_module_text(module).splitlines()]


def _excerpts(file: str, used: dict[int, list[int]]) -> list[dict[str, Any]]:
    is_readable = file in linecache.cache or os.path.isfile(file)
    lines = [line.rstrip("\n") for line in linecache.getlines(file)] if is_readable else []
    marked = highlight(lines, "python") if lines else []
    near = {n for line in used for n in range(line - _AROUND, line + _AROUND + 1)}
    return [
        {
            "number": n,
            "html": marked[n - 1] if 0 < n <= len(marked) else "<i class=c>not readable here</i>",
            "places": used.get(n, []),
        }
        for n in sorted({n for n in near if 0 < n <= len(marked)} | set(used))
    ]
