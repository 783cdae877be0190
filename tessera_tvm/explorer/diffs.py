"""Finds the differences between two listings of IR."""

import difflib
import re
from collections.abc import Iterator, Sequence

_NUMBERING = re.compile(r"\bv\d+\b|(?<=\w)_+\d+\b|  # .*")
_CONTEXT = 2


def diff_lines(before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    """Yields a unified diff that ignores comments, and the numbering of values and kernels."""
    old, new = ([_NUMBERING.sub("", line) for line in side] for side in (before, after))
    if old == new:
        return
    for hunk in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = hunk[0], hunk[-1]
        yield f"@@ -{a + 1},{a_end - a} +{b + 1},{b_end - b} @@"
        for kind, a, a_end, b, b_end in hunk:
            if kind != "equal":
                yield from (f"-{line}" for line in before[a:a_end])
            yield from (f"{' ' if kind == 'equal' else '+'}{line}" for line in after[b:b_end])
