"""Loads a model onto a GPU."""

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_uint32, c_void_p

import numpy as np

from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.runtime.artifact import DeviceCode
from tessera_tvm.runtime.gpu.driver import NO_BINARY, Cleanup, Driver, Gpu, system_driver
from tessera_tvm.runtime.library import close_library, finalize, open_library

_MAX_DYNAMIC_SHARED_BYTES = 8  # the number of this attribute in CUDA
_DEFAULT_SHARED_BYTES = 48 << 10  # a kernel that needs more must opt in


class Kernel(ctypes.Structure):
    """Mirrors `Kernel` in native/runtime.h."""

    _fields_ = (("function", c_void_p), ("threads", c_uint32), ("shared_bytes", c_uint32))


def _driver(code: DeviceCode) -> Driver:
    if not code.emulated:
        return system_driver(code.vendor)
    driver = Driver(open_library(code.binaries[0]), "emulated")
    finalize(driver, close_library, driver.library._handle)
    return driver


class DeviceModel:
    """The kernels, weights and state that a model keeps on its GPU, shared by all threads."""

    def __init__(
        self, code: DeviceCode, weights: np.ndarray, state: Mapping[int, np.ndarray], ordinal: int
    ) -> None:
        self.code, self.gpu = code, Gpu(_driver(code), ordinal)
        self._cleanup: list[Cleanup] = []
        finalize(self, self.gpu.clean_up, self._cleanup)
        driver = self.gpu.driver
        with self.gpu.current():
            modules = [self._load(number) for number in range(len(code.binaries))]
            self.kernels = (Kernel * len(code.kernels))()
            for n, kernel in enumerate(code.kernels):
                function = driver.make("function", modules[kernel.binary], kernel.name.encode())
                if kernel.shared_bytes > _DEFAULT_SHARED_BYTES and "set_attribute" in driver.raw:
                    limit = _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes
                    if driver.raw["set_attribute"](function, *limit):
                        raise self._wrong_machine("has too little shared memory")
                self.kernels[n] = Kernel(function, kernel.threads, kernel.shared_bytes)
            self.weights = self._upload(weights, "the weights")
            self.state = {n: self._upload(value, "the model's state") for n, value in state.items()}
            driver.call("synchronize", None)

    def _load(self, number: int) -> int:
        """Loads a binary. On a GPU that is newer than the target, the driver compiles the PTX."""
        driver, module = self.gpu.driver, c_void_p()
        status = driver.raw["load_module"](byref(module), self.code.binaries[number])
        if status == NO_BINARY:
            ptx = self.code.ptx[number : number + 1]
            if not ptx or driver.raw["load_module"](byref(module), ptx[0]):
                raise self._wrong_machine("is of another kind")
        elif status:
            raise driver.error(status, "loading the kernels")
        self._cleanup.append(("unload_module", module.value))
        return module.value or 0

    def _wrong_machine(self, problem: str) -> ArtifactError:
        return ArtifactError(
            f"the model was compiled for {self.code.name}, but {self.gpu} {problem}",
            code="E_ARTIFACT_WRONG_MACHINE",
            hints=f'compile it here with target="{self.code.vendor}"',
        )

    def _upload(self, array: np.ndarray, what: str) -> int:
        address = self.gpu.allocate(array.nbytes, what)
        self._cleanup.append(("release", address))
        if array.nbytes:
            self.gpu.driver.call("upload", address, array.ctypes.data, array.nbytes, None)
        return address

    def read_state(self, state: Mapping[int, np.ndarray]) -> None:
        """Downloads the current state into the host's arrays."""
        driver = self.gpu.driver
        with self.gpu.current():
            for n, array in state.items():
                if array.nbytes and n in self.state:
                    driver.call("download", array.ctypes.data, self.state[n], array.nbytes, None)
            driver.call("synchronize", None)
