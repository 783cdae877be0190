"""Keeps one line of text up to date in a terminal or a notebook, and then erases it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, TextIO

from tessera_tvm.base import config
from tessera_tvm.base.notebook import notebook_shell

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_ERASE = "\x1b[K"  # from the cursor to the end of its line
# Saves the cursor and turns wrapping off, writes the text, and undoes both.
_DRAW = _ERASE + "\x1b7\x1b[?7l {}\x1b[?7h\x1b8"
_FIRST_PROCESS = os.getpid()


class StatusLine(Protocol):
    def show(self, text: str) -> None:
        """Replaces the line's text. An empty text erases the line."""

    def close(self) -> None:
        """Erases the line, and undoes anything else that showing it has changed."""


class TerminalLine:
    """A line that stands to the right of the cursor, so that it covers nothing that was printed.

    While it is shown, each write to a standard stream erases it first. The streams stay the same
    objects, since log handlers and debuggers hold on to them.
    """

    def __init__(self, terminal: TextIO) -> None:
        self._descriptor, self._encoding = terminal.fileno(), terminal.encoding
        self._text = ""
        self._process, self._lock = os.getpid(), threading.RLock()
        self._hooks: list[tuple[TextIO, Callable[[str], int]]] = []

    def show(self, text: str) -> None:
        with self._lock:
            if text == self._text or not self._is_in_foreground():
                return
            if text and not self._hooks:
                self._hook_streams()
            self._text = text
            # The stream is bypassed, because a fork could leave its lock held in the child.
            with contextlib.suppress(OSError):
                codes = _DRAW.format(text) if text else _ERASE
                os.write(self._descriptor, codes.encode(self._encoding, "replace"))

    def close(self) -> None:
        self.show("")
        while self._hooks:
            stream, hook = self._hooks.pop()
            if vars(stream).get("write") is hook:
                del vars(stream)["write"]

    def _is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._descriptor) == os.getpgrp()
        except OSError:  # it is not the controlling terminal, so there is no job control
            return True

    def _hook_streams(self) -> None:
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            if stream and _is_terminal(stream) and "write" not in getattr(stream, "__dict__", {}):
                hook = partial(self._erase_and_write, stream.write)
                with contextlib.suppress(TypeError):  # the stream takes no new attributes
                    vars(stream)["write"] = hook
                    self._hooks.append((stream, hook))

    def _erase_and_write(self, write: Callable[[str], int], text: str) -> int:
        if os.getpid() != self._process:  # the thread that may hold the lock is in the parent
            return write(text)
        with self._lock:
            self.show("")
            return write(text)


class NotebookLine:
    """An output of plain text in the current cell, which is created when it is first shown."""

    def __init__(self) -> None:
        self._text = ""
        self._handle: DisplayHandle | None = None

    def show(self, text: str) -> None:
        from IPython.display import display

        if text == self._text:
            return
        self._text, forms = text, {"text/plain": text}
        if self._handle is None:
            self._handle = display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)

    def close(self) -> None:
        self.show("")


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):  # it is closed, or only resembles a file
        return False


def status_line() -> StatusLine | None:
    """Returns a line that is not yet shown, or None if this process has nowhere to show one."""
    if config.is_set("TESSERA_DISABLE_PROGRESS") or config.variable("LOCAL_RANK") not in ("", "0"):
        return None
    if notebook_shell():  # the child of a fork must not use the kernel's sockets
        return NotebookLine() if os.getpid() == _FIRST_PROCESS else None
    is_capable = _is_terminal(sys.stderr) and config.variable("TERM") != "dumb"
    return TerminalLine(sys.stderr) if is_capable else None
