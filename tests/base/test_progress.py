"""Tests the status line of a long compilation, in a pseudo-terminal and in a notebook's kernel."""

import contextlib
import io
import logging
import os
import pdb
import pty
import re
import select
import sys
import threading

import nbformat
import numpy as np
import onnx
import pytest
from nbclient import NotebookClient

import tessera_tvm as tessera
from tessera_tvm.base import progress
from tessera_tvm.base.status_line import TerminalLine
from tessera_tvm.cli import main

MODEL = """<ir_version: 10, opset_import: ["" : 20]>
negate (float[3] x) => (float[3] y) { y = Neg(x) }"""


class Terminal:
    """A pseudo-terminal, and the little of a screen that the status line needs."""

    def __init__(self):
        self._reader, writer = pty.openpty()
        self.stream = os.fdopen(writer, "w", buffering=1)
        self.received = b""

    @contextlib.contextmanager
    def attached(self):
        with contextlib.redirect_stdout(self.stream), contextlib.redirect_stderr(self.stream):
            yield

    def screen(self):
        printed = status = ""  # what is before the cursor, and what is after it
        for part in re.split(r"(\x1b\[K|\x1b7.*?\x1b8)", self.received.decode()):
            if part.startswith("\x1b"):
                status = re.sub(r"\x1b(\[K|\[\?7.|7|8)", "", part)
            elif part:
                assert not status, f"{part!r} was printed over the status line"
                printed += part
        return (printed + status).replace("\r\n", "\n")

    def wait_until(self, condition):
        while not condition(self.screen()):
            assert select.select([self._reader], [], [], 60)[0], self.screen()
            self.received += os.read(self._reader, 1 << 16)

    def wait_for(self, text):
        self.wait_until(lambda screen: text in screen)

    def final_screen(self):
        print("<end>", file=self.stream)
        self.wait_for("<end>\n")
        return self.screen().removesuffix("<end>\n")

    def close(self):
        self.stream.close()
        os.close(self._reader)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("TESSERA_DISABLE_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.002)
    with contextlib.closing(Terminal()) as opened:
        yield opened


def is_showing():
    return any(thread.name == "tessera-progress" for thread in threading.enumerate())


def test_a_blocked_step_is_shown_and_an_error_erases_it(terminal):
    with terminal.attached(), pytest.raises(KeyboardInterrupt), progress.shown("[b]a\x1b[2J\n"):
        progress.report("compile", "generate_code")
        progress.counter(7, "kernels")(3)
        terminal.wait_for("[b]a?[2J?: compile: generate_code, 3 of 7 kernels")
        progress.report("compile", "link")
        terminal.wait_until(lambda screen: screen.endswith("link"))
        raise KeyboardInterrupt
    assert terminal.final_screen() == "" and not is_showing()
    assert "write" not in vars(terminal.stream)


def test_a_quick_compilation_writes_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 1000)
    with terminal.attached(), progress.shown("model"):
        progress.report("compile", "link")
    terminal.final_screen()
    assert terminal.received == b"<end>\r\n"


@pytest.mark.parametrize("setting", ["TESSERA_DISABLE_PROGRESS=1", "TERM=dumb", "LOCAL_RANK=1"])
def test_the_environment_turns_it_off(terminal, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    with terminal.attached(), progress.shown("model"):
        assert not is_showing()


def test_a_file_gets_nothing(terminal, tmp_path):
    with (tmp_path / "log").open("w") as file:
        for stream in file, io.StringIO(), None:
            with contextlib.redirect_stderr(stream), progress.shown("model"):
                assert not is_showing()


def test_prints_and_logs_stay_whole(terminal):
    handler = logging.StreamHandler(terminal.stream)
    with terminal.attached():
        print("loading...", end="", flush=True)
        with progress.shown("model"):
            terminal.wait_for("model")
            print("done")
            terminal.wait_until(lambda screen: re.search("done\n.*model", screen))
            handler.emit(logging.makeLogRecord({"msg": "logged"}))
    assert terminal.final_screen() == "loading...done\nlogged\n"


def test_it_makes_way_for_a_debugger_and_for_another_bar(terminal):
    class Keyboard:
        def readline(self):
            terminal.wait_until(lambda screen: "model" not in screen)
            return "continue\n"

    tracer = sys.gettrace()
    with terminal.attached(), progress.shown("model"):
        terminal.wait_for("model")
        pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False).run("pass")
        sys.settrace(tracer)
        terminal.wait_for("model")
        with progress.hidden():
            terminal.wait_until(lambda screen: "model" not in screen)
        terminal.wait_for("model")


def test_nested_and_concurrent_compilations_share_one_line(terminal):
    def compile_another():
        with progress.shown("second"):
            started.set()
            released.wait()

    started, released = threading.Event(), threading.Event()
    other = threading.Thread(target=compile_another, daemon=True)
    with terminal.attached():
        with progress.shown("first"), progress.shown("nested"):
            terminal.wait_for("first")
            other.start()
            started.wait()
            progress.report("compile", "link")
            terminal.wait_for("first: compile: link")
            assert b"second" not in terminal.received and b"nested" not in terminal.received
        terminal.wait_for("second")
        released.set()
        other.join()
    assert terminal.final_screen() == ""


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_leaves_the_line_alone(terminal):
    with terminal.attached(), contextlib.ExitStack() as block:
        block.enter_context(progress.shown("model"))
        terminal.wait_for("model")
        if not (child := os.fork()):
            try:
                sys.stderr.write("")
                block.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        progress.report("compile", "link")
        terminal.wait_for("link")
    assert terminal.final_screen() == ""


def test_a_terminal_that_has_gone_is_no_error():
    gone = Terminal()
    line = TerminalLine(gone.stream)
    gone.close()
    line.show("model")
    line.close()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TESSERA_DISABLE_CACHE", "1")
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "negate.onnx")
    return str(tmp_path / "negate.onnx")


ENTRY_POINTS = {
    "command": lambda path: main(["ir", path]),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_points_show_their_steps(terminal, path, name):
    def wait(phase, step):
        if step == "simplify":
            terminal.wait_until(lambda screen: re.search("negate.*: compile: simplify", screen))

    with contextlib.redirect_stderr(terminal.stream), progress.listen(wait):
        ENTRY_POINTS[name](path)
    assert terminal.final_screen() == "" and b"simplify" in terminal.received


def test_the_log_has_one_line_for_each_phase(path, caplog):
    with caplog.at_level("INFO", "tessera_tvm"):
        tessera.compile(path)(np.ones(3, "float32"))
    phases = [line.split(" took ")[0] for line in caplog.messages if " took " in line]
    levels = [f"the {level} passes" for level in ("Graph", "Schedule", "Tile")]
    expected = [*levels, "code generation", "linking", "computing the weights"]
    assert sorted(phases[-6:]) == sorted(expected)


CELL = """
import threading
from tessera_tvm.base import progress

def publish_and_notice(data, **rest):
    publish(data, **rest)
    if "link" in str(data):
        shown.set()

progress.DELAY_SECONDS, shown = 0, threading.Event()
publisher = get_ipython().display_pub
publish, publisher.publish = publisher.publish, publish_and_notice
with progress.shown("<b>model</b>"):
    progress.report("compile", "link")
    assert shown.wait(60)
"""


@pytest.mark.extended
def test_a_notebook_shows_plain_text_and_erases_it():
    sent = []

    class Client(NotebookClient):
        def process_message(self, message, *rest):
            sent.extend(message["content"].get("data", {}).items())
            return super().process_message(message, *rest)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    Client(notebook).execute()
    assert any(text.endswith("<b>model</b>: compile: link") for _, text in sent)
    assert {kind for kind, _ in sent} == {"text/plain"}
    assert [output["data"] for output in notebook.cells[0].outputs] == [{"text/plain": ""}]
