"""Runs jobs in another process, which a candidate may crash or hang."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from tessera_tvm.base import affinity
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.tuning.measurement.measure import Job, run_job

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Worker:
    """`run` gives what `run_job` does, or an "error" and its "code"."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: Job) -> dict[str, Any]:
        """The job's `timeout` is in seconds."""
        if self._process is None:
            # In a session of its own, Ctrl-C does not pass for the candidate's fault.
            self._process = affinity.unpinned(subprocess.Popen)(
                [sys.executable, "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,
            )
        process, line = self._process, ""
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([job, str(self.folder)]), file=process.stdin, flush=True)
            line = process.stdout.readline()
        if not line:
            status = process.wait()
            name = signal.Signals(-status).name if status < 0 else f"status {status}"
            hung = status == -signal.SIGALRM
            problem = f"it took over {job['timeout']:.0f} s" if hung else f"it crashed with {name}"
            line = json.dumps({"error": problem, "code": "E_TIMEOUT" if hung else "E_CRASH"})
        result: dict[str, Any] = json.loads(line)
        if "error" in result:  # its memory, or its GPU, may be in any state
            self.close()
        return result

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()


def serve() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends a kernel that never returns
    for line in sys.stdin:
        job, folder = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, job["timeout"])
        try:
            result = run_job(job, Path(folder))
        except TesseraError as error:
            result = {"error": error.message, "code": error.code}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}", "code": "E_UNKNOWN"}
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(result), flush=True)
