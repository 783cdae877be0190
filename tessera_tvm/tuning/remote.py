"""Runs jobs on another machine, through TVM's RPC server there.

Where Tessera is installed, importing TVM registers the function that a job calls.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from tessera_tvm.base.errors import AutotuneError, OptionError
from tessera_tvm.tuning.measurement import RPC_FUNCTION
from tessera_tvm.tuning.measurement.measure import Job

_HINT = "there, install Tessera and run `python -m tvm.exec.rpc_server --host ADDRESS --port PORT`"


class Remote:
    """As `Worker`. `address` is "host:port" of a server, or "host:port/key" of a tracker."""

    def __init__(self, folder: Path, address: str) -> None:
        from tvm import rpc

        if not (found := re.fullmatch(r"(.+):(\d+)(?:/(.+))?", str(address))):
            hint = 'give "host:port" of a server, or "host:port/key" of a tracker'
            raise OptionError(f"{address!r} is not an address", where="rpc", hints=hint)
        self.folder, self._address = folder, address
        self._sent: set[str] = set()
        host, port, key = found[1], int(found[2]), found[3]
        try:
            self._session = (
                rpc.connect_tracker(host, port).request(key) if key else rpc.connect(host, port)
            )
            self._measure = self._session.get_function(RPC_FUNCTION)
        except Exception as error:
            raise self._lost(error) from error

    def _lost(self, error: Exception) -> AutotuneError:
        detail = str(error).strip().partition("\n")[0][:200]
        return AutotuneError(
            f"cannot measure on {self._address}: {detail}", where="rpc", hints=_HINT
        )

    def run(self, job: Job) -> dict[str, Any]:
        files = (spec["file"] for specs in job["calls"] for spec in specs if "file" in spec)
        try:
            for name in {*job["models"], *files} - self._sent:
                self._session.upload(str(self.folder / name), name)
                self._sent.add(name)
            return dict(json.loads(self._measure(json.dumps(job))))
        except Exception as error:
            raise self._lost(error) from error

    def close(self) -> None:
        self._session = self._measure = None
