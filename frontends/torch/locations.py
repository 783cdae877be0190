"""Finds the line of the user's own code behind a graph node or an exception."""

from __future__ import annotations

import os
import re
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer

from tessera_tvm.base import PACKAGE
from tessera_tvm.base.errors import Location

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{PACKAGE}/")
_STANDARD = sysconfig.get_path("stdlib")
TRACING = threading.RLock()
# A child must not inherit PyTorch half patched by another thread's export.
os.register_at_fork(
    before=TRACING.acquire, after_in_parent=TRACING.release, after_in_child=TRACING.release
)


def is_users(file: str, line: int | None) -> bool:
    if (file, line) == ("<string>", 1):  # a wrapper that PyTorch generates
        return False
    standard = file.startswith(_STANDARD) and "-packages" not in file
    return not (standard or file.startswith((*_LIBRARIES, "<eval_with_key>", "<frozen")))


def is_library(file: str) -> bool:
    """Whether a file belongs to Python or to any installed package."""
    return "-packages" in file or not is_users(file, 0)


def _users(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if is_users(frame.filename, frame.lineno)]


@contextmanager
def recording_user_lines() -> Iterator[None]:
    """Make export record the user's innermost frame, not only those of methods named forward."""

    def innermost(_: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list(_users(frames)[-1:])

    tracer: Any = _ModuleStackTracer
    with TRACING:
        previous, tracer._filter_traceback_frames = tracer._filter_traceback_frames, innermost
        try:
            yield
        finally:
            tracer._filter_traceback_frames = previous


def of_node(node: torch.fx.Node) -> Location:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = next((at for at in reversed(frames) if is_users(at[0], int(at[1]))), ("", 0))
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Location(file, int(line), modules[-1] if modules else "", node.name)


def of_exception(error: BaseException) -> Location:
    frames = _users(traceback.extract_tb(error.__traceback__))
    return Location(frames[-1].filename, frames[-1].lineno or 0) if frames else Location()
