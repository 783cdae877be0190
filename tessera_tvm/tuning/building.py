"""MetaSchedule's builder, for plans.

TVM's own starts new interpreters for every batch, whose imports take longer than our builds. This
one forks, so a build may still crash or hang.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base import config, progress
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.forking import fork
from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.codegen.link import prepare_runtime
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.tuning.strategy import plan_in
from tessera_tvm.tuning.tasks import Task

_SECONDS = 60


def save_bare(artifact: Artifact, path: Path) -> None:
    """Without the IR, which nothing will read."""
    container.write(dataclasses.replace(artifact, ir=lambda level: ""), path)


def _child(work: Callable[[], None], pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS)
    problem = ""
    try:
        with progress.listen(lambda *_: None):
            work()
    except TesseraError as error:
        problem = f"{error.code}: {error.message}"
    except BaseException as error:
        problem = f"E_UNKNOWN: {type(error).__name__}: {error}"
    finally:
        pipe.send(problem[:500])
        os._exit(0)


def in_children(works: Sequence[Callable[[], None]]) -> list[str]:
    """What went wrong with each; empty where nothing did."""
    problems, waiting = [""] * len(works), list(enumerate(works))
    running: dict[Any, tuple[int, int]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < config.usable_cores():
                (number, work), (reader, writer) = waiting.pop(0), multiprocessing.Pipe(False)
                if not (pid := fork()):
                    _child(work, writer)
                writer.close()
                running[reader] = number, pid
            for ready in wait(list(running)):
                number, pid = running.pop(ready)
                problems[number] = _outcome(ready, pid)
    finally:
        for _, pid in running.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return problems


def _outcome(reader: Any, pid: int) -> str:
    with reader:
        try:
            return str(reader.recv())
        except EOFError:
            return "E_CRASH: its build crashed or hung"
        finally:
            os.waitpid(pid, 0)


@derived_object
class Builder(ms.builder.PyBuilder):
    def __init__(self, task: Task, folder: Path) -> None:
        self.task, self.folder = task, folder
        self.names: dict[str, str] = {}
        prepare_runtime(task.options.target.triple)

    def file_of(self, plan: Fields) -> Path:
        name = f"{self.task.key.file_name[:12]}-{len(self.names)}.tessera"
        return self.folder / self.names.setdefault(TrialResult(plan).identity, name)

    def _build(self, plan: Fields, path: Path) -> None:
        if not path.exists():
            save_bare(self.task.build(plan), path)

    def build(self, inputs: Any) -> list[Any]:
        pairs = [(plan, self.file_of(plan)) for plan in (plan_in(x.mod) for x in inputs)]
        problems = in_children([partial(self._build, *pair) for pair in pairs])
        return [
            ms.builder.BuilderResult(None if problem else str(path), problem or None)
            for (_, path), problem in zip(pairs, problems, strict=True)
        ]
