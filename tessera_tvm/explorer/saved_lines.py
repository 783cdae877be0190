"""Recovers the source locations of a loaded artifact's IR, of which it holds only the text.

A line's comment names the file, the line and the module. Call sites also name the exporter's node,
which tells apart the operators that one line of source applies.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tessera_tvm.base.errors import Location
from tessera_tvm.explorer.sections import called_name
from tessera_tvm.ir.printer import Line, one_line
from tessera_tvm.runtime.artifact import Artifact, Site

_PLACE = re.compile(r"(.+):(\d+)(?: in (.+))?")


def _notes(line: str) -> list[str]:
    return line.partition("  # ")[2].split("; ")


def _stem(operator: str) -> str:
    """Returns the part of an operator's name that its forms at every level have in common."""
    return re.sub(r"\dd$", "", operator.rpartition(".")[2]).rpartition("_")[2]


def saved_lines(artifact: Artifact, level: str) -> list[Line]:
    """Returns the lines of the "graph", "schedule" or "tile" IR, with their locations."""
    texts = artifact.ir(level).splitlines()
    stems = {x.name: set(map(_stem, x.operators)) for x in artifact.kernels}
    by_note: dict[str, list[Site]] = defaultdict(list)
    by_kernel: dict[str, list[Site]] = defaultdict(list)
    for site in artifact.sites:
        by_kernel[site.kernel].append(site)
        for note in dict.fromkeys(map(one_line, site.locations)):
            by_note[note].append(site)
    totals = Counter((note, called_name(x)) for x in texts for note in _notes(x))
    calls, seen = Counter(map(called_name, texts)), Counter[object]()

    def in_turn(sites: list[Site], total: int, key: object) -> list[Site]:
        """Pairs lines with call sites in order, if there are as many of each."""
        seen[key] += 1
        return [sites[seen[key] - 1]] if len(sites) == total else sites

    def of_note(note: str, operator: str) -> Sequence[Location]:
        if note not in by_note:  # no kernel computes it
            place = _PLACE.fullmatch(note)
            return [Location(place[1], int(place[2]), place[3] or "")] if place else []
        able = [x for x in by_note[note] if _stem(operator) in stems.get(x.kernel, ())]
        sites = in_turn(able, totals[note, operator], (note, operator)) or by_note[note]
        return [x for site in sites for x in site.locations if one_line(x) == note]

    def of_line(line: str) -> list[Location]:
        name = called_name(line)
        if name in stems and len(by_kernel[name]) == calls[name]:
            (site,) = in_turn(by_kernel[name], calls[name], name)
            if not site.locations or one_line(site.locations[0]) in line:
                return list(site.locations)
        return list(dict.fromkeys(x for note in _notes(line) for x in of_note(note, name)))

    return [(line, of_line(line) if "  # " in line else []) for line in texts]
