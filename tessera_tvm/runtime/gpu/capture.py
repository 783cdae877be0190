"""Calls a model while the user captures a stream, as `torch.cuda.graph` does.

Such a call only launches kernels. To wait for the GPU, or for an event from before the capture,
would break the capture, so a model that has to wait is refused before it touches the stream.
"""

from collections.abc import Sequence
from ctypes import byref, c_int, c_uint64

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.runtime.frame import Frame
from tessera_tvm.runtime.gpu import tensors
from tessera_tvm.runtime.gpu.driver import Gpu
from tessera_tvm.runtime.gpu.frame import GpuFrame
from tessera_tvm.runtime.structure import Array

_OUTSIDE = "call it outside the capture; it replays graphs of its own where it can"


def current_capture(gpu: Gpu) -> tuple[int, int] | None:
    """Returns PyTorch's current stream and the number of its capture, if it is being captured."""
    status, number = c_int(), c_uint64()
    if stream := tensors.current_stream(gpu.ordinal):  # the default stream cannot be captured
        with gpu.current():
            gpu.driver.call("capture_info", stream, byref(status), byref(number), *[None] * 4)
    return (stream, number.value) if status else None


class CapturedFrame(GpuFrame):
    """The frame of one capture. No other call may use its memory, since a replay may be running."""

    def call(self, values: Sequence[Array], sizes: list[int], on_gpu: bool) -> list[Array]:
        self._refuse_waits(values)
        self._device.stream = tensors.current_stream(self._gpu.ordinal)
        with self._gpu.current():
            return self.run(sizes)

    def _execute(self) -> int:
        return Frame._execute(self)

    def _refuse_waits(self, values: Sequence[Array]) -> None:
        code = self._model.code
        reasons = (
            (self._artifact.signature.state, "has state", _OUTSIDE),
            (not code.replayable, "has sizes or branches that depend on data", _OUTSIDE),
            (code.checks, "has guards, which a replay cannot report", "compile with guards=False"),
            (self._timeout is not None, "has a timeout", "leave out the timeout"),
            (self._arguments.site_ns, "is being profiled", "profile it outside the capture"),
            (not all(map(tensors.is_on_gpu, values)), "got a scalar on the CPU", "use x.cuda()"),
        )
        for holds, reason, hint in reasons:
            if holds:
                raise LaunchError(
                    f"the model cannot be captured in a graph, since it {reason}",
                    code="E_LAUNCH_INVALID_ARGUMENT",
                    where=self._artifact.name,
                    hints=hint,
                )
