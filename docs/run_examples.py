"""Runs the examples of README.md and docs/, and fails with the page and line of any that fails.

    python docs/run_examples.py [PAGE.md ...]

A page's blocks run in order, in a process of their own and an empty folder.

- A `python` block is executed, and a `c` block is checked by the compiler.
- Each line of an `sh` block is a command. It must succeed, or end in `# exits with N`.
- A block whose first line is a comment with a file's name is saved, for a later block to use.
- A `text` block is output.

Code after one of the comments in `ELSEWHERE` cannot run here. It is skipped, and listed at the end.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGE_SECONDS = 900

# The rest of a block is skipped after one of these comments.
ELSEWHERE = {
    "# On a machine with a GPU": "needs a GPU",
    "# On each of two machines": "needs several machines",
}
# The README's install and test commands, which .ci/run has already run.
_INSTALL_OR_TEST = re.compile(r"(pip install [^&]+(&& |$))+(python -m pytest$)?")
_FILE_NAME = re.compile(r"(?:#|//) (\w+\.(?:py|cpp|txt))\n")
_FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.M)

_ENCODER = """
<ir_version: 9, opset_import: ["": 18]>
encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 64] hidden)
<int64[1] last = {-1}> {
    embedded = Gather(table, ids)
    projected = MatMul(embedded, weight)
    kept = Cast<to = 1>(mask)
    column = Unsqueeze(kept, last)
    hidden = Mul(projected, column)
}
"""


class Failure(Exception):
    """An example failed. The message starts with its page and line."""


@dataclass(frozen=True)
class Step:
    """A block, a part of one, or a command. `kind` is its language, "file", or "not run"."""

    page: Path
    line: int
    kind: str
    text: str
    note: str = ""  # the file's name, or why it is not run

    @property
    def where(self) -> str:
        return f"{os.path.relpath(self.page, ROOT)}:{self.line}"


def steps_of(page: Path) -> list[Step]:
    text, steps = page.read_text(), []
    for fence in _FENCE.finditer(text):
        indent, language, body = fence.groups()
        line = text.count("\n", 0, fence.start(3)) + 1
        steps += _split(Step(page, line, language, re.sub(f"(?m)^{indent}", "", body)))
    for index, step in enumerate(steps):
        use = "cmake -S . " if step.note == "CMakeLists.txt" else step.note.removesuffix(".py")
        later = [other.text for other in steps[index + 1 :] if other.kind != "not run"]
        if step.kind == "file" and not any(use in other for other in later):
            raise Failure(f"{step.where}: no later block uses {step.note}")
    return steps


def _split(block: Step) -> list[Step]:
    page, first = block.page, block.line
    if name := _FILE_NAME.match(block.text):
        return [Step(page, first, "file", block.text, name[1])]
    if block.kind not in ("python", "sh", "c", "text"):
        raise Failure(f"{block.where}: a `{block.kind}` block must start with its file's name")

    lines, steps = block.text.splitlines(), []
    for index, line in enumerate(lines):
        if reasons := [why for comment, why in ELSEWHERE.items() if line.startswith(comment)]:
            steps.append(Step(page, first + index, "not run", "\n".join(lines[index:]), reasons[0]))
            lines = lines[:index]
            break
    if block.kind == "sh":
        for number, line in enumerate(lines, first):
            if done := _INSTALL_OR_TEST.match(line):
                steps.append(Step(page, number, "not run", done[0], "installs, as .ci/run does"))
                line = line[done.end() :]
            if line.strip() and not line.startswith("#"):
                steps.append(Step(page, number, "sh", line))
    elif lines:
        steps.append(Step(page, first, block.kind, "\n".join(lines)))
    return sorted(steps, key=lambda step: step.line)


def _provide(step: Step, steps: list[Step]) -> None:
    """Creates a stand-in for a reader's file, such as model.onnx, when a step first names it."""

    def wanted(name: str) -> bool:
        return bool(re.search(rf"(?<![\w/]){re.escape(name)}", step.text)) and not (
            Path(name).exists() or step.kind == "file"
        )

    if wanted("examples/"):
        Path("examples").symlink_to(ROOT / "examples")
    if wanted("train.py"):
        Path("train.py").write_text(next(s.text for s in steps if s.kind == "python"))
    if wanted("model.onnx") and not re.search(r"#.*model\.onnx", step.text):
        import numpy as np
        import onnx

        model, random = onnx.parser.parse_model(_ENCODER), np.random.default_rng(0)
        for name, shape in {"table": (1000, 64), "weight": (64, 64)}.items():
            values = random.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(model, "model.onnx")
        np.save("ids.npy", random.integers(1000, size=(1, 16)))
        np.save("mask.npy", np.ones((1, 16), np.int64))


def _run_step(step: Step, names: dict[str, object]) -> None:
    if step.kind == "file":
        Path(step.note).write_text(step.text)
    elif step.kind == "python":
        # Padded, so that tracebacks and the compiler's own locations are the page's lines.
        source = "\n" * (step.line - 1) + step.text
        exec(compile(source, str(step.page), "exec", dont_inherit=True), names)
    elif step.kind == "c":
        check = ["cc", "-fsyntax-only", "-include", "stdint.h", "-xc", "-"]
        subprocess.run(check, input=step.text, text=True, check=True)
    elif step.kind == "sh":
        stated = re.search(r"# exits with (\d+)", step.text)
        expected = int(stated[1]) if stated else 0
        status = subprocess.run(["bash", "-o", "pipefail", "-c", step.text]).returncode
        if status != expected:
            raise Failure(f"{step.where}: the command exited with {status}, and not {expected}")


def _run_here(page: Path) -> None:
    steps, names = steps_of(page), {"__name__": "__main__"}
    sys.path[0] = os.getcwd()
    for step in steps:
        print(f"-- {step.where}", flush=True)
        try:
            _provide(step, steps)
            _run_step(step, names)
        except Failure as failure:
            sys.exit(str(failure))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            frames = traceback.extract_tb(error.__traceback__)
            line = next((f.lineno for f in frames if f.filename == str(page)), step.line)
            sys.exit(f"{os.path.relpath(page, ROOT)}:{line}: {type(error).__name__}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_apart(page: Path, scratch: Path) -> None:
    os.setpgid(0, 0)
    log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    (scratch / "page").mkdir()
    os.chdir(scratch / "page")
    os.environ.update(
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        PYTHONPATH=str(ROOT),
        TESSERA_CACHE_DIR=str(scratch / "cache"),
        # torchrun's ranks meet on the loopback address, at a port of their own.
        GLOO_SOCKET_IFNAME="lo",
        PET_MASTER_ADDR="127.0.0.1",
        PET_MASTER_PORT=str(_free_port()),
    )
    _run_here(page)


def run_page(page: Path) -> bool:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        child = multiprocessing.Process(target=_run_apart, args=(page, Path(scratch)))
        child.start()
        child.join(PAGE_SECONDS)
        if child.is_alive():
            os.killpg(child.pid, signal.SIGKILL)
            child.join()
        output = Path(scratch, "log").read_text(errors="replace")

    verdict = f"ok     {os.path.relpath(page, ROOT)}"
    if child.exitcode:
        # The last step that began. After a crash or a hang, nothing else names the line.
        begun = list(re.finditer(r"^-- (\S+:\d+)$", output, re.M))
        where, tail = (begun[-1][1], output[begun[-1].start() :]) if begun else (page, output)
        verdict = f"{tail}\nFAILED {where}, with status {child.exitcode}"
    print(f"{verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    return child.exitcode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages", nargs="*", type=lambda name: Path(name).resolve(), default=PAGES)
    parser.add_argument("--here", action="store_true", help="run in this process and folder")
    args = parser.parse_args()
    if args.here:
        for page in args.pages:
            _run_here(page)
        return 0

    steps = {page: found for page in args.pages if (found := steps_of(page))}
    multiprocessing.set_start_method("forkserver")
    if len(steps) > 1:  # these take longer to import than most pages take to run
        multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.export", "tvm.relax"])
    # Commands take longest, and a long page that starts last would leave a core idle.
    order = sorted(steps, key=lambda page: -sum(step.kind == "sh" for step in steps[page]))
    with ThreadPoolExecutor(2) as pool:
        failed = list(pool.map(run_page, order)).count(False)

    every = [step for found in steps.values() for step in found]
    for step in every:
        if step.kind == "not run":
            print(f"not run: {step.where} {step.note}")
    counts = ", ".join(f"{n} {kind}" for kind, n in Counter(s.kind for s in every).most_common())
    print(f"{len(steps)} pages, of which {failed} failed: {counts}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
