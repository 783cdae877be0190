"""Runs the benchmarks, and writes their tables into docs/performance.md.

    python -m benchmarks.report

The page is written only if every benchmark succeeds, so its tables come from one machine and one
commit. A table that needs instructions which this CPU lacks is left as it is, under the name of
the machine that made it.
"""

from __future__ import annotations

import argparse
import datetime
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.common import cpu_flags, cpu_name, progress
from tessera_tvm.base.config import usable_cores

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"


@dataclass(frozen=True)
class Section:
    command: str  # a module of `benchmarks`, and its arguments
    needs: str = ""  # a flag in /proc/cpuinfo


_LATENCY = "compare --turns 3"
SECTIONS = {
    "latency": Section(_LATENCY),
    "generation": Section("generation"),
    "tuning": Section("tuning models --budget 30 --only minilm-short resnet50"),
    "language": Section("language"),
    "distributed": Section("distributed"),
    "dynamo": Section("dynamo"),
    "startup": Section("startup"),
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
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def _provenance() -> str:
    peers = ", ".join(f"{x} {metadata.version(x)}" for x in ("torch", "onnxruntime", "openvino"))
    return (
        f"Measured on {cpu_name()} with {usable_cores()} cores, at commit `{_commit()}` on"
        f" {datetime.date.today()}, beside {peers}."
    )


def _output(command: str, folder: Path) -> str:
    """Runs a benchmark with empty caches, and returns its output, which is saved for --resume."""
    kept = folder / f"{_commit()} {command}.md"
    if not kept.exists():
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
            raise SystemExit(f"{done.stdout}\n`{command}` failed. To go on: --resume {folder}")
        kept.write_text(done.stdout)
    return kept.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--resume", type=Path, help="the folder that an interrupted run named")
    folder = parser.parse_args().resume or Path(tempfile.mkdtemp(prefix="tessera-report-"))
    progress(f"Keeping each benchmark's output in {folder}")
    sections = {name: x for name, x in SECTIONS.items() if not x.needs or x.needs in cpu_flags()}
    blocks = {"machine": _provenance()}
    with_blocks(PAGE.read_text(), dict.fromkeys(sections, ""))  # find a missing block now
    for name, section in sections.items():
        lead = f"`python -m benchmarks.{section.command}`"
        lead += f". {blocks['machine']}" if section.needs else ":"
        blocks[name] = f"{lead}\n\n{_output(section.command, folder)}"
    PAGE.write_text(with_blocks(PAGE.read_text(), blocks))


if __name__ == "__main__":
    main()
