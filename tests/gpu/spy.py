"""Puts the emulated driver in place of the system's, under a model that treats it as real."""

import contextlib
import ctypes
import dataclasses
import subprocess
import tempfile
import types
from collections import Counter
from ctypes import byref, c_void_p
from pathlib import Path

import torch

import tessera_tvm as tessera
from tessera_tvm import runtime
from tessera_tvm.base.tensors import dtype_name
from tessera_tvm.runtime.gpu import device_model, driver, tensors
from tessera_tvm.runtime.library import open_library

NATIVE = Path(runtime.__file__).parent / "native"


def _as_hip(image):
    with tempfile.TemporaryDirectory() as folder:
        cuda, hip = Path(folder, "cuda.so"), Path(folder, "hip.so")
        cuda.write_bytes(image)
        source = Path(__file__).with_name("hip_driver.c")
        flags = "-std=c11", "-shared", "-fPIC", f"-I{NATIVE}"
        subprocess.run(["cc", *flags, source, cuda, "-o", hip], check=True)
        return ctypes.CDLL(str(hip))


class Spy:
    """Counts the driver's calls, and stands in for PyTorch's streams and device memory."""

    def __init__(self, artifact, monkeypatch, name="CUDA", **options):
        self.library = (open_library if name == "CUDA" else _as_hip)(artifact.device.binaries[0])
        self.driver = driver.Driver(self.library, name)
        self.calls, self.arguments, self.stream = Counter(), {}, 0
        for key in ("launch_graph", "create_graph", "stream_wait", "wait_event", "load_module"):
            self.driver.raw[key] = self._counted(key, self.driver.raw[key])
        monkeypatch.setattr(device_model, "system_driver", lambda vendor: self.driver)
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=self.stream)
        )
        monkeypatch.setattr(tensors, "empty", lambda _, spec, shape: self.empty(shape, spec.dtype))
        # Only the emulator's own checks make every emulated call wait.
        code = dataclasses.replace(artifact.device, emulated=False)
        self.model = tessera.CompiledModel(dataclasses.replace(artifact, device=code), **options)
        self.gpu = driver.Gpu(self.driver, 0)

    def _counted(self, name, function):
        def counted(*arguments):
            self.calls[name] += 1
            self.arguments[name] = arguments
            return function(*arguments)

        return counted

    def fail(self, name, code):
        self.driver.raw[name] = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: code)

    def new_stream(self, blocking=False):
        made = c_void_p()
        assert not self.library.cuStreamCreate(byref(made), not blocking)
        return made.value

    @contextlib.contextmanager
    def capture(self):
        """Does what `torch.cuda.graph` does. Yields a function that later replays the graph."""
        before, self.stream, graph = self.stream, self.new_stream(), c_void_p()
        assert not self.library.cuStreamBeginCapture_v2(c_void_p(self.stream), 0)

        def replay(stream=None):
            with self.gpu.current():
                self.driver.call("launch_graph", self.driver.make("instantiate", graph, 0), stream)

        try:
            yield replay
        finally:
            status = self.library.cuStreamEndCapture(c_void_p(self.stream), byref(graph))
            self.stream = before
        assert not status, "the capture was broken"

    def empty(self, shape, dtype, ordinal=0):
        """Returns a fake CUDA tensor whose values are in the emulated device's memory."""
        spy, host = self, torch.zeros(shape, dtype=getattr(torch, dtype))
        with self.gpu.current():
            address = self.gpu.allocate(host.nbytes, "a test")

        class OnGpu(torch.Tensor):
            is_cuda, is_cpu, device = True, False, torch.device("cuda", ordinal)

            def data_ptr(self):
                return address

            def _copy(self, *how):
                with spy.gpu.current():
                    spy.driver.call(*how, host.nbytes, spy.stream)
                    spy.driver.call("synchronize", spy.stream)

            def store(self, values):
                self._copy("upload", address, values.data_ptr())
                return self

            def fetch(self):
                self._copy("download", host.data_ptr(), address)
                return host

        return torch.zeros_like(host).as_subclass(OnGpu)

    def tensor(self, like, ordinal=0):
        return self.empty(like.shape, dtype_name(like), ordinal).store(like)
