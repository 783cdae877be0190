"""Runs jobs in a separate process, since a candidate may crash or hang.

Unlike a child of `base.isolation`, this process is not forked, because CUDA does not survive a
fork. It also serves many jobs, and keeps their large inputs from one job to the next.
"""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

from tessera_tvm.base import affinity
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.tuning.measurement.measure import Job, run_job
from tessera_tvm.tuning.measurement.results import Measurement

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Worker:
    """Runs jobs on the files in `folder`, and restarts its process after any that fails."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: Job) -> Measurement:
        if self._process is None:
            # Its own session keeps Ctrl-C from it, which would look like a candidate's crash.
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
            line = Measurement(error=problem, code="E_TIMEOUT" if hung else "E_CRASH").as_json()
        result = Measurement(**json.loads(line))
        if result.code:  # the process's memory, or its GPU, may now be in any state
            self.close()
        return result

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()


def serve() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the alarm must kill a kernel that never returns
    for line in sys.stdin:
        job, folder = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, job["timeout"])
        try:
            result = run_job(job, Path(folder))
        except TesseraError as error:
            result = Measurement(error=error.message, code=error.code)
        except Exception as error:  # this becomes the note of the candidate's trial
            result = Measurement(error=f"{type(error).__name__}: {error}", code="E_UNKNOWN")
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(result.as_json(), flush=True)
