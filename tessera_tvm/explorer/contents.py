"""Turns a build into the JSON that the explorer's page draws.

Source locations link the levels. Each is numbered once, and lines, graph nodes and kernels list
the numbers of the locations that they came from.
"""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from html import escape
from itertools import pairwise

from tessera_tvm.base.display import format_si
from tessera_tvm.base.errors import Location, TesseraError
from tessera_tvm.explorer import sections
from tessera_tvm.explorer.builds import Build, Operator, operators
from tessera_tvm.explorer.diffs import diff_lines
from tessera_tvm.explorer.kernel_details import Json, kernel_details
from tessera_tvm.explorer.markup import highlight
from tessera_tvm.explorer.sections import called_name
from tessera_tvm.ir import printer
from tessera_tvm.ir.location import LAYOUT_CHANGE
from tessera_tvm.profiling.runs import Run
from tessera_tvm.runtime.artifact import LEVELS

_FOLDERS = re.compile(r"(?<=[#;] )/[^;:]*/(?=[^;/]*(?::\d| node ))")
_AROUND = 4  # the lines of source to show on each side of a line that the model uses


class Contents:
    """Collects the page's data. `run` is the model's profile, or the reason why it has none."""

    def __init__(self, build: Build, run: Run | str) -> None:
        self.build, self.run = build, run
        self.locations: dict[Location, int] = {}
        self.lines = {level: build.lines(level) for level in LEVELS[:-1]}
        self.kernels = build.kernels()
        self.passes = build.trace.runs if build.trace else []
        self.notes: dict[str, str] = {}  # what to say in place of, or above, each part of the page
        if build.error:
            self._note_failure(build.error)
        elif not build.trace:
            self.notes["passes"] = "A saved model does not record its passes. Explore its source."

    def _note_failure(self, error: TesseraError) -> None:
        """Says what was not reached, and shows the last IR there was at the level that failed."""
        stage = f"The pass {error.pass_name}" if error.pass_name else f"The {error.phase} phase"
        missing = [level for level in LEVELS if not self.lines.get(level)]
        self.notes = dict.fromkeys(missing, f"{stage} failed, so this level was not reached.")
        if not self.passes and not error.pass_name:
            self.notes["passes"] = f"{stage} failed, before any pass ran."
        if not self.kernels:
            self.notes["kernels"] = f"{stage} failed, before any kernel was planned."
        last = next((x for x in reversed(self.passes) if x.module), None)
        finished = self.build.trace.modules.values() if self.build.trace else ()
        if last and missing[0] != "target" and not any(x is last.module for x in finished):
            self.lines[missing[0]] = printer.any_module_lines(last.module)
            self.notes[missing[0]] = f"{stage} failed. This is the IR after the pass {last.name}."

    def _numbers(self, locations: Iterable[Location]) -> list[int]:
        known, unlinked = self.locations, (Location(), LAYOUT_CHANGE)
        return [known.setdefault(x, len(known)) for x in locations if x not in unlinked]

    def _section(self, section: sections.Section, called: set[str]) -> Json:
        shown = [_shortened(line) for line, _ in section.lines]
        links = {
            n: [self._numbers(locations), called_name(line) * (called_name(line) in called)]
            for n, (line, locations) in enumerate(section.lines)
            if locations or called_name(line) in called
        }
        lines = highlight(shown, section.language)
        return {"kernel": section.kernel, "part": section.part, "lines": lines, "links": links}

    def _levels(self) -> dict[str, list[Json]]:
        names = {x.name for x in self.kernels}
        levels = {
            level: [self._section(x, names) for x in sections.of_module(lines, names)]
            for level, lines in self.lines.items()
        }
        text = self.build.artifact.ir("target") if self.build.artifact else ""
        levels["target"] = [self._section(x, set()) for x in sections.of_target(text, self.kernels)]
        return levels

    def _passes(self) -> list[Json]:
        passes, before, error = list[Json](), list[str](), self.build.error
        for run in self.passes:
            after = before
            if run.module:
                after = [_shortened(x) for x, _ in printer.any_module_lines(run.module)]
            rules = ", ".join(f"{rule} \N{MULTIPLICATION SIGN}{n}" for rule, n in run.rules.items())
            diff = list(diff_lines(before, after))
            passes.append({"name": run.name, "ms": 1e3 * run.seconds, "rules": rules, "diff": diff})
            before = after
        if error and error.pass_name:
            failed = f"This pass failed: {error.message}"
            passes += [{"name": error.pass_name, "failed": True, "rules": failed, "diff": []}]
        return passes

    def _sources(self, nodes: list[Operator]) -> list[Json]:
        """Returns excerpts of the model's source. A node with no source line is shown by name."""
        files: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        named: dict[str, list[Json]] = defaultdict(list)
        became: dict[Location, dict[str, None]] = defaultdict(dict)
        for node in nodes:
            for location in node.locations:
                became[location][node.name] = None
        for location, number in self.locations.items():
            if location.line:
                files[location.file][location.line].append(number)
                continue
            name = printer.one_line(replace(location, file="")) or "the whole model"
            note = f"  <i class=c># {escape(', '.join(became[location]))}</i>"
            html = escape(name, False) + note * bool(became[location])
            named[location.file].append({"number": "", "html": html, "locations": [number]})
        found: list[Json] = [{"file": x, "lines": _excerpts(x, used)} for x, used in files.items()]
        return found + [{"file": x or "Nodes", "lines": lines} for x, lines in named.items()]

    def _summary(self) -> str:
        artifact, run = self.build.artifact, self.run
        if artifact is None:
            return "failed"
        time = f"{1e3 * run.seconds:.3f} ms a call" if isinstance(run, Run) else f"not timed: {run}"
        kernels = f"{len(self.kernels)} kernel" + "s" * (len(self.kernels) != 1)
        size = f"{kernels}, {format_si(artifact.weights.nbytes, 'B')} of weights"
        return " \N{MIDDLE DOT} ".join([(artifact.device or artifact.machine).name, size, time])

    def data(self) -> Json:
        error, graph = self.build.error, operators(self.lines["graph"])
        data: Json = {
            "name": self.build.name,
            "summary": self._summary(),
            "nodes": [x._asdict() | {"locations": self._numbers(x.locations)} for x in graph],
            "error": error and str(error),
            "failing": self._numbers([error.location] if error and error.location else []),
            "notes": self.notes,
            "levels": self._levels(),
            "kernels": kernel_details(self.build, self.lines["schedule"], self.run, self._numbers),
            "passes": self._passes(),
        }
        # These come last, when every location has its number.
        return data | {"sources": self._sources(graph), "places": list(map(_place, self.locations))}


def _place(location: Location) -> Json:
    """Returns a location's module, and the rest of it without the file's folders."""
    file = os.path.basename(location.file)
    where = printer.one_line(Location(file, location.line, node=location.node))
    return {"module": location.module or _scope_of(location.node), "where": where}


def _scope_of(node: str) -> str:
    """Returns the module that an ONNX node's name implies: "/a/a.0/b/Conv" is in "a.0.b"."""
    scopes = node.split("/")[1:-1] if node.startswith("/") else []
    return ".".join(x for x, after in pairwise([*scopes, ""]) if not after.startswith(f"{x}."))


def _shortened(line: str) -> str:
    """Removes the folders from the file names in a line's comment."""
    return _FOLDERS.sub("", line) if "  # " in line else line


def _excerpts(file: str, used: dict[int, list[int]]) -> list[Json]:
    is_readable = file in linecache.cache or os.path.isfile(file)
    lines = [line.rstrip("\n") for line in linecache.getlines(file)] if is_readable else []
    marked = highlight(lines, "python") if lines else []
    near = {n for line in used for n in range(line - _AROUND, line + _AROUND + 1)}
    return [
        {
            "number": n,
            "html": marked[n - 1] if 0 < n <= len(marked) else "<i class=c>not readable here</i>",
            "locations": used.get(n, []),
        }
        for n in sorted({n for n in near if 0 < n <= len(marked)} | set(used))
    ]
