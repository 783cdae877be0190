"""Checks that a refactoring changed no generated code.

    python -m tools.compare_kernels main            # against the working tree
    python -m tools.compare_kernels v1 v2 --cases bert-int8 resnet-cuda

Each commit compiles the cases of `kernel_cases.py` to assembly, PTX or AMDGCN. The functions are
then compared with their names and comments left out. The exit status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import difflib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
CASES = Path(__file__).with_name("kernel_cases.py")

_SECTION = re.compile(r"^(?:; Assembly|// PTX|// AMDGCN)$", re.M)
_COMMENT = re.compile(r"(//|# |;\s|;$(?<=\s;)).*")
_NAMING = re.compile(r"\.(asci[iz]|globl|hidden|ident|protected|size|type|weak)\b")
_DEFINITION = re.compile(r"^([\w.$]+):|\.(?:entry|func|b8|u8) ([\w$]+)|\.param \.\w+ (\w+)", re.M)
_END = re.compile(r"\.Lfunc_end\d+:|}")


def functions(listing: str) -> dict[str, str]:
    """Split the text of Target IR into functions, by name, with every symbol in them numbered."""
    code = _SECTION.split(listing, maxsplit=1)[1]
    defined = {"".join(groups) for groups in _DEFINITION.findall(code)}
    found: dict[str, str] = {}
    lines: list[str] = []
    for line in code.splitlines():
        words = " ".join(_COMMENT.sub("", line).split())
        if _END.fullmatch(line):
            body = "\n".join(lines)
            name = re.search(r"^(?:.*\.entry )?([a-zA-Z_][\w.]*)[:(]", body, re.M)
            found[f"{name[1] if name else 'function'} #{len(found)}"] = _numbered(body, defined)
            lines = []
        elif words and not _NAMING.match(words):
            lines.append(words)
    return found


def _numbered(text: str, symbols: set[str]) -> str:
    numbers: dict[str, int] = {}

    def number(word: re.Match[str]) -> str:
        return f"${numbers.setdefault(word[0], len(numbers))}" if word[0] in symbols else word[0]

    return re.sub(r"[\w.$]+", number, text)


def differences(before: str, after: str) -> list[str]:
    """Describe the functions that only one of two listings has. The order does not matter."""
    old, new = functions(before), functions(after)
    gone, added = (
        {name: code for name, code in ours.items() if code in surplus}
        for ours, theirs in ((old, new), (new, old))
        for surplus in [Counter(ours.values()) - Counter(theirs.values())]
    )
    if not (gone or added):
        return []
    first = (next(iter(side.values()), "").splitlines() for side in (gone, added))
    diff = list(difflib.unified_diff(*first, "before", "after", lineterm="", n=1))
    return [f"only before: {', '.join(gone)}", f"only after: {', '.join(added)}", *diff[:30]]


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def _listings(commit: str | None, cases: list[str], keep: Path, scratch: Path) -> Path:
    """Compile the cases at a commit, or in the working tree. Return the folder of their text."""
    tree, folder = ROOT, scratch / "working-tree"
    if commit:
        full = _git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
        version = hashlib.sha256(CASES.read_bytes()).hexdigest()[:8]
        tree, folder = scratch / full, keep / f"{full[:12]}-{version}"
        tree.mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", tree], input=_git("archive", full), check=True)
    if missing := [case for case in cases if not (folder / f"{case}.txt").exists()]:
        folder.mkdir(parents=True, exist_ok=True)
        # The installed entry points may name modules that this commit does not have.
        quiet = "ignore:Failed to autoload"
        variables = {"PYTHONPATH": str(tree), "TESSERA_CACHE_DIR": str(scratch / "cache")}
        command = [sys.executable, "-W", quiet, str(CASES), str(folder), *missing]
        subprocess.run(command, cwd=tree, env=os.environ | variables, check=True)
    return folder


def main() -> int:
    names = subprocess.check_output([sys.executable, CASES], text=True).split()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("before", help="a commit")
    parser.add_argument("after", nargs="?", help="a commit; by default the working tree")
    parser.add_argument("--cases", nargs="+", choices=names, default=names, metavar="CASE")
    parser.add_argument("--keep", type=Path, help="a folder that keeps commits' code between runs")
    args = parser.parse_args()
    changed = 0
    with tempfile.TemporaryDirectory(prefix="tessera-kernels-") as scratch:
        places = (args.keep or Path(scratch)).absolute(), Path(scratch)
        folders = [_listings(commit, args.cases, *places) for commit in (args.before, args.after)]
        for case in args.cases:
            before, after = ((folder / f"{case}.txt").read_text() for folder in folders)
            found = differences(before, after)
            verdict = "DIFFERS" if found else "same"
            print(f"{verdict:8}{case}: {len(functions(after))} functions", *found, sep="\n    ")
            changed += bool(found)
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
