"""Runs measurement jobs, in a local worker process or on another machine through TVM's RPC server.

On the other machine, importing TVM registers Tessera's `RPC_FUNCTION`, which runs each job.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tessera_tvm.base.errors import AutotuneError, OptionError
from tessera_tvm.tuning.measurement import RPC_FUNCTION
from tessera_tvm.tuning.measurement.measure import Job
from tessera_tvm.tuning.measurement.results import Measurement
from tessera_tvm.tuning.measurement.worker import Worker

_HINT = "there, install Tessera and run `python -m tvm.exec.rpc_server --host ADDRESS --port PORT`"


class RpcRunner:
    """Runs jobs as `Worker` does, on the server "host:port" or via the tracker "host:port/key"."""

    def __init__(self, folder: Path, address: str) -> None:
        from tvm import rpc

        if not (found := re.fullmatch(r"(.+):(\d+)(?:/(.+))?", str(address))):
            hint = 'give "host:port" of a server, or "host:port/key" of a tracker'
            raise OptionError(f"{address!r} is not an address", where="rpc", hints=hint)
        self.folder, self._address = folder, address
        self._uploaded: set[str] = set()
        host, port, key = found[1], int(found[2]), found[3]
        with self._as_tuning_error():
            self._session = (
                rpc.connect_tracker(host, port).request(key) if key else rpc.connect(host, port)
            )
            self._measure = self._session.get_function(RPC_FUNCTION)

    @contextlib.contextmanager
    def _as_tuning_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TVM raises the server's errors under their own classes
            detail = str(error).strip().partition("\n")[0][:200]
            message = f"cannot measure on {self._address}: {detail}"
            raise AutotuneError(message, where="rpc", hints=_HINT) from error

    def run(self, job: Job) -> Measurement:
        files = (spec["file"] for specs in job["calls"] for spec in specs if "file" in spec)
        with self._as_tuning_error():
            for name in {*job["models"], *files} - self._uploaded:
                self._session.upload(str(self.folder / name), name)
                self._uploaded.add(name)
            return Measurement(**json.loads(self._measure(json.dumps(job))))

    def close(self) -> None:
        self._session = self._measure = None


Runner = Worker | RpcRunner


@contextlib.contextmanager
def open_runner(rpc: str | None = None) -> Iterator[Runner]:
    """Yields a runner, with a temporary `folder` for the files that its jobs name."""
    with tempfile.TemporaryDirectory(prefix="tessera-") as name:
        runner: Runner = Worker(Path(name)) if rpc is None else RpcRunner(Path(name), rpc)
        with contextlib.closing(runner):
            yield runner
