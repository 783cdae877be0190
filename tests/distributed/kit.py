"""Starts ranks on the loopback address."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def python(*arguments, timeout=900, **variables):
    """Runs Python, which must succeed, and returns its output. No child process survives."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path} | variables
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.terminate()  # which torchrun passes on to its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output[-6000:]
    return output


def torchrun(count, *arguments, **variables):
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={count}", *address
    return python(*launcher, *arguments, **variables)
