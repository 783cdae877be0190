"""The `tessera` command. It imports PyTorch and TVM only when a model has to be compiled."""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.cli import output
from tessera_tvm.cli.arguments import parse
from tessera_tvm.cli.diagnosis import GIT_ABORT, GIT_SKIP

__all__ = ["main"]

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


@contextlib.contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM raise KeyboardInterrupt, so that children and temporary files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = parse(words)
        # Whatever the user's model prints must not mix with the command's output.
        with contextlib.redirect_stdout(sys.stderr), _treat_sigterm_as_interrupt():
            result = args.command(args)
        status = result.pop("status", 0)
        print(
            json.dumps({"ok": True, **result}) if args.json else output.render(result), flush=True
        )
    except TesseraError as error:
        if "--traceback" in words:
            raise
        if "--json" in words:
            print(json.dumps({"ok": False, "error": error.as_dict()}))
        else:
            print(error, file=sys.stderr)
        if "--git-bisect" in words:  # to git, any status below 125 means that the commit is bad
            return GIT_ABORT if isinstance(error, OptionError) else GIT_SKIP
        return MISUSED if isinstance(error, OptionError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `tessera ir model.onnx | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return status


def _alias(command: str) -> Callable[[], int]:
    return lambda: main([command, *sys.argv[1:]])


# The entry points of `tessera-mlir`, `tessera-tune` and `tessera-prof`.
ir_main, tune_main, prof_main = _alias("ir"), _alias("tune"), _alias("prof")
