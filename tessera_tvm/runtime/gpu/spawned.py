"""Runs a GPU model in a new process, for a forked child, which cannot use its parent's driver.

Triage compiles and verifies in forked children. The new process gets only the artifact's file and
flat NumPy arrays, so it needs none of the user's code. State goes back and forth like an input.
"""

import io
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.frame import Frame
from tessera_tvm.runtime.gpu.device_model import DeviceModel
from tessera_tvm.runtime.gpu.frame import GpuFrame
from tessera_tvm.runtime.library import Library, finalize
from tessera_tvm.runtime.structure import Array


class SpawnedFrame(Frame):
    """Stands in for a `GpuFrame` whose inputs are on the host."""

    def __init__(self, library: Library, artifact: Artifact, timeout: float | None) -> None:
        super().__init__(library, artifact, timeout)
        self._pipe, theirs = Pipe()
        script = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve()"
        with theirs:
            command = [sys.executable, "-c", script, str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        finalize(self, _stop, self._process)
        container.write_contents(artifact, file := io.BytesIO())
        self._ask(file.getvalue(), timeout)

    def call(self, values: Sequence[Array], sizes: list[int], on_gpu: bool) -> list[Array]:
        return self._ask([to_numpy(value) for value in values], sizes)

    def _ask(self, *request: object) -> list[Array]:
        try:
            self._pipe.send(request)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise errors.RuntimeError(
                f"the process that ran the model ended with status {self._process.wait()}",
                code="E_DRIVER",
                where=self._artifact.name,
                hints="look at dmesg; emulate=True checks the kernels without the driver",
            ) from None
        if isinstance(answer, errors.TesseraError):
            raise answer
        return answer


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def serve() -> None:
    """Answers a `SpawnedFrame`, in the new process, until that frame goes away."""
    pipe, frame = Connection(int(sys.argv[1])), None
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            if frame is None:
                frame = _open(*request)
                pipe.send([])
            else:
                pipe.send(_call(frame, *request))
        except errors.TesseraError as error:
            pipe.send(error)


def _open(contents: bytes, timeout: float | None) -> GpuFrame:
    artifact = container.read_contents(io.BytesIO(contents), "the model")
    assert artifact.device is not None
    model = DeviceModel(artifact.device, artifact.weights, {}, 0)
    return GpuFrame(Library(artifact.library, 1), artifact, timeout, model)


def _call(frame: GpuFrame, values: list[np.ndarray], sizes: list[int]) -> list[np.ndarray]:
    dense = [np.asarray(value, order="C") for value in values]
    frame.inputs[:] = [value.ctypes.data for value in dense]
    return [to_numpy(result) for result in frame.call(dense, sizes, False)]
