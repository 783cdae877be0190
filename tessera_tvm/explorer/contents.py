"""Turns a build into the JSON that the explorer's page draws.

Source locations link the levels. Each is numbered once, and lines, graph nodes and kernels list
the numbers of the locations that they came from.
"""

import linecache
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from tessera_tvm.base.display import format_si
from tessera_tvm.base.errors import Location
from tessera_tvm.explorer import sections
from tessera_tvm.explorer.builds import Build, operators
from tessera_tvm.explorer.diffs import diff_lines
from tessera_tvm.explorer.markup import highlight
from tessera_tvm.ir import printer
from tessera_tvm.profiling.profiles import METRICS
from tessera_tvm.profiling.runs import Run
from tessera_tvm.runtime.artifact import LEVELS

_FOLDERS = re.compile(r"(?<=[#;] )/[^;:]*/(?=[^;/]*:\d)")
_AROUND = 4  # the lines of source to show on each side of a line that the model uses

Json = dict[str, object]


class Contents:
    """Collects the page's data. `run` is the model's profile, or the reason why it has none."""

    def __init__(self, build: Build, run: Run | str) -> None:
        self.build, self.run = build, run
        self.locations: dict[Location, int] = {}
        self.lines = {level: build.lines(level) for level in LEVELS[:-1]}
        self.kernels = build.kernels()
        self.passes = build.trace.runs if build.trace else []
        with_ir = [x for x in self.passes if x.module]
        self.notes = dict.fromkeys((x for x in LEVELS if not self.lines.get(x)), "not reached")
        if (level := next(iter(self.notes))) != "target" and with_ir:
            self.lines[level] = printer.any_module_lines(with_ir[-1].module)
            self.notes[level] = f"as far as the pass {with_ir[-1].name}"
        if build.artifact:
            self.notes.clear()

    def _numbers(self, locations: Iterable[Location]) -> list[int]:
        known = self.locations
        return [known.setdefault(x, len(known)) for x in locations if x != Location()]

    def _section(self, section: sections.Section, called: set[str]) -> Json:
        shown = [_shortened(line) for line, _ in section.lines]
        links = {
            n: [self._numbers(locations), _called(line) * (_called(line) in called)]
            for n, (line, locations) in enumerate(section.lines)
            if locations or _called(line) in called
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

    def _kernels(self) -> list[Json]:
        """Describes each kernel, from the slowest to the fastest."""
        locations, launches = defaultdict[str, list[int]](list), Counter[str]()
        for line, found in self.lines["schedule"]:
            if call := _called(line):
                locations[call] += self._numbers(found)
                launches[call] += 1
        for site in self.build.artifact.sites if self.build.artifact else ():
            locations[site.kernel] += self._numbers(site.locations)
        rows = self.run.by_kernel() if isinstance(self.run, Run) else {}
        cells = {title: cell for metric in METRICS.values() for title, cell in metric.items()}
        kernels: list[Json] = []
        for x in sorted(self.kernels, key=lambda x: -rows[x.name].seconds if x.name in rows else 0):
            row = rows.get(x.name)
            metrics = {title: cell(row) for title, cell in cells.items()} if row else {}
            metrics["occupancy"] = "-" if x.occupancy is None else f"{x.occupancy:.0%}"
            kernels.append(
                {
                    "name": x.name,
                    "symbol": next(iter(x.symbols), ""),
                    "plan": x.plan,
                    "reason": x.reason,
                    "launches": launches[x.name],
                    "locations": list(dict.fromkeys(locations[x.name])),
                    "ms": 1e3 * row.seconds if row else None,
                    "metrics": {title: cell for title, cell in metrics.items() if cell != "-"},
                }
            )
        return kernels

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
            passes += [{"name": error.pass_name, "failed": True, "rules": str(error), "diff": []}]
        return passes

    def _sources(self) -> list[Json]:
        """Returns excerpts of the model's source. A node with no source line is shown by name."""
        files: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        nodes = []
        for location, number in self.locations.items():
            if location.line:
                files[location.file][location.line].append(number)
            else:
                (html,) = highlight([printer.one_line(location)], "text")
                nodes.append({"number": "", "html": html, "locations": [number]})
        found: list[Json] = [{"file": x, "lines": _excerpts(x, used)} for x, used in files.items()]
        return [*found, {"file": "Nodes", "lines": nodes}] if nodes else found

    def _summary(self) -> str:
        artifact, run = self.build.artifact, self.run
        if artifact is None:
            return "failed"
        time = f"{1e3 * run.seconds:.3f} ms a call" if isinstance(run, Run) else f"not timed: {run}"
        size = f"{len(self.kernels)} kernels, {format_si(artifact.weights.nbytes, 'B')} of weights"
        return " \N{MIDDLE DOT} ".join([(artifact.device or artifact.machine).name, size, time])

    def data(self) -> Json:
        error = self.build.error
        nodes = [
            x._asdict() | {"locations": self._numbers(x.locations)}
            for x in operators(self.lines["graph"])
        ]
        data: Json = {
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
        # These come last, when every location has its number.
        return data | {"sources": self._sources(), "modules": [x.module for x in self.locations]}


def _shortened(line: str) -> str:
    """Removes the folders from the file names in a line's comment."""
    return _FOLDERS.sub("", line) if "  # " in line else line


def _called(line: str) -> str:
    """Returns the name of the kernel or operator that a line of Schedule IR calls."""
    name, _, arguments = line.partition(" = ")[2].partition("(")
    return arguments.partition(",")[0] if name == "call_tir" else name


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
