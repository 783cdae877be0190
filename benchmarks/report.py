"""Runs the benchmarks, and writes their tables into docs/performance.md.

    python -m benchmarks.report [SECTION ...]

Each table is written as soon as it is measured, under the name of its machine and its commit. One
that needs instructions which this CPU lacks is left as it is.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.common import cpu_flags, cpu_name, progress
from tessera_tvm.base.config import usable_cores

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"


@dataclass(frozen=True)
class Section:
    command: str  # a module of `benchmarks`, and its arguments
    needs: str = ""  # a flag in /proc/cpuinfo


_LATENCY = f"compare {' '.join(CASES)} mobilenet_v2 efficientnet --turns 3"
_KINDS = (
    "compare swin t5 mixtral lstm unet detector recommender graph_network minilm-int8 piper"
    " --turns 3 --runners tessera tessera-onnx eager onnxruntime openvino"
)
SECTIONS = {
    "latency": Section(_LATENCY),
    "kinds": Section(_KINDS),
    "generation": Section("generation"),
    "perplexity": Section("perplexity"),
    "encoding": Section("encoding"),
    "tuning": Section("tuning models --budget 30 --only minilm-short resnet50"),
    "language": Section("language"),
    "distributed": Section("distributed"),
    "dynamo": Section("dynamo"),
    "startup": Section("startup"),
    "loading": Section("loading"),
    "memory": Section("memory"),
    "overheads": Section("overheads"),
    "avx512": Section(_LATENCY, needs="avx512f"),
    "int8": Section("precision int8", needs="avx512_vnni"),
    "bf16": Section("precision bf16", needs="avx512_bf16"),
}


def with_blocks(page: str, blocks: Mapping[str, str]) -> str:
    """Replaces the text between `<!-- report: NAME -->` and `<!-- end -->`, for each name."""
    for name, text in blocks.items():
        found = re.search(rf"(?s)<!-- report: {name} -->\n(.*?)<!-- end -->", page)
        if found is None:
            raise SystemExit(f"{PAGE.name} has no block called {name}")
        page = f"{page[: found.start(1)]}\n{text.strip()}\n\n{page[found.end(1) :]}"
    return page


def _commit() -> str:
    """Returns the commit, marked if any file but the page has changed since."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=ROOT, text=True).strip()

    changed = git("diff", "--name-only", "HEAD", "--", ".", f":!{PAGE.relative_to(ROOT)}")
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if changed else "")


def _provenance() -> str:
    peers = ", ".join(f"{x} {metadata.version(x)}" for x in ("torch", "onnxruntime", "openvino"))
    return (
        f"Measured on {cpu_name()} with {usable_cores()} cores, at commit `{_commit()}`,"
        f" beside {peers}."
    )


def _output(command: str) -> str:
    """Runs a benchmark with empty caches, and returns what it prints."""
    progress(f"== {command}")
    module, *arguments = command.split()
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{module}", *arguments],
            cwd=ROOT,
            env=os.environ | {"TESSERA_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            text=True,
        )
    if done.returncode:
        raise SystemExit(f"{done.stdout}\n`{command}` failed")
    return done.stdout


def main() -> None:
    possible = [name for name, x in SECTIONS.items() if not x.needs or x.needs in cpu_flags()]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "names", nargs="*", metavar="SECTION", help=f"default: {' '.join(possible)}"
    )
    names = parser.parse_args().names or possible
    if unknown := set(names) - set(possible):
        parser.error(f"cannot measure {', '.join(unknown)} here; there are {', '.join(possible)}")
    with_blocks(PAGE.read_text(), dict.fromkeys(names, ""))  # find a missing block now
    for name in names:
        command = SECTIONS[name].command
        block = f"`python -m benchmarks.{command}`. {_provenance()}\n\n{_output(command)}"
        PAGE.write_text(with_blocks(PAGE.read_text(), {name: block}))


if __name__ == "__main__":
    main()
