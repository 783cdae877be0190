"""Binds the few GPU driver functions that a model needs. CUDA and HIP have the same ones."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from tessera_tvm.base import config, errors

OUT_OF_MEMORY, NO_BINARY, NOT_READY = 2, 209, 600
_RELAXED = 2  # the capture mode in which a thread may allocate and wait while a stream is captured

# A driver function's name, or a callable, and the argument with which it frees a resource.
Cleanup = tuple[str | Callable[..., object], object]

_P = c_void_p
_COPY = (_P, _P, c_size_t, _P)
# Maps each function's name here to CUDA's symbol, HIP's symbol and the parameter types.
FUNCTIONS: dict[str, tuple[str, str, tuple[type, ...]]] = {
    "init": ("cuInit", "hipInit", (c_uint,)),
    "error_string": ("cuGetErrorString", "hipDrvGetErrorString", (c_int, _P)),
    "find_device": ("cuDeviceGet", "hipDeviceGet", (_P, c_int)),
    "retain_context": ("cuDevicePrimaryCtxRetain", "", (_P, c_int)),
    "push_context": ("cuCtxPushCurrent_v2", "", (_P,)),
    "pop_context": ("cuCtxPopCurrent_v2", "", (_P,)),
    "get_device": ("", "hipGetDevice", (_P,)),
    "set_device": ("", "hipSetDevice", (c_int,)),
    "peek_error": ("", "hipPeekAtLastError", ()),
    "clear_error": ("", "hipGetLastError", ()),
    "load_module": ("cuModuleLoadData", "hipModuleLoadData", (_P, c_char_p)),
    "unload_module": ("cuModuleUnload", "hipModuleUnload", (_P,)),
    "function": ("cuModuleGetFunction", "hipModuleGetFunction", (_P, _P, c_char_p)),
    "set_attribute": ("cuFuncSetAttribute", "", (_P, c_int, c_int)),
    "launch": ("cuLaunchKernel", "hipModuleLaunchKernel", (_P, *[c_uint] * 7, _P, _P, _P)),
    "memory_info": ("cuMemGetInfo_v2", "hipMemGetInfo", (_P, _P)),
    "allocate": ("cuMemAlloc_v2", "hipMalloc", (_P, c_size_t)),
    "release": ("cuMemFree_v2", "hipFree", (_P,)),
    "upload": ("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", _COPY),
    "download": ("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", _COPY),
    "copy": ("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync", _COPY),
    "synchronize": ("cuStreamSynchronize", "hipStreamSynchronize", (_P,)),
    "stream_wait": ("cuStreamWaitEvent", "hipStreamWaitEvent", (_P, _P, c_uint)),
    "create_event": ("cuEventCreate", "hipEventCreateWithFlags", (_P, c_uint)),
    "record_event": ("cuEventRecord", "hipEventRecord", (_P, _P)),
    "query_event": ("cuEventQuery", "hipEventQuery", (_P,)),
    "wait_event": ("cuEventSynchronize", "hipEventSynchronize", (_P,)),
    "destroy_event": ("cuEventDestroy_v2", "hipEventDestroy", (_P,)),
    # HIP's function has only the first three parameters.
    "capture_info": ("cuStreamGetCaptureInfo_v3", "hipStreamGetCaptureInfo", (_P,) * 7),
    "swap_capture_mode": (
        "cuThreadExchangeStreamCaptureMode",
        "hipThreadExchangeStreamCaptureMode",
        (_P,),
    ),
    "create_graph": ("cuGraphCreate", "hipGraphCreate", (_P, c_uint)),
    "add_kernel": ("cuGraphAddKernelNode_v2", "hipGraphAddKernelNode", (_P, _P, _P, c_size_t, _P)),
    "instantiate": (
        "cuGraphInstantiateWithFlags",
        "hipGraphInstantiateWithFlags",
        (_P, _P, c_uint64),
    ),
    "launch_graph": ("cuGraphLaunch", "hipGraphLaunch", (_P, _P)),
    "destroy_graph": ("cuGraphDestroy", "hipGraphDestroy", (_P,)),
    "destroy_executable": ("cuGraphExecDestroy", "hipGraphExecDestroy", (_P,)),
}

_NO_GPU_HINT = "with no GPU, compile with emulate=True to run the kernels on the CPU"
_FAULT_HINT = "the device stays unusable until the process ends; emulate=True finds the kernel"
# The keys are the driver's error numbers, which are the same in CUDA and HIP.
_CODES_AND_HINTS = {
    OUT_OF_MEMORY: ("E_OOM", "use smaller inputs, or free memory with torch.cuda.empty_cache()"),
    3: ("E_DRIVER", "a forked process cannot use a GPU that its parent has used: start a new one"),
    100: ("E_DRIVER", f"check CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES; {_NO_GPU_HINT}"),
    700: ("E_ILLEGAL_ADDRESS", _FAULT_HINT),
    702: ("E_TIMEOUT", "the display's watchdog stopped a kernel: use smaller inputs"),
    716: ("E_MISALIGNED_ACCESS", _FAULT_HINT),
}


class Driver:
    """A loaded driver. The functions in `raw` return a status, which `call` and `make` raise."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.library, self.name = library, name
        self.raw: dict[str, Callable[..., int]] = {}
        for key, (cuda, hip, parameters) in FUNCTIONS.items():
            if symbol := hip if name == "HIP" else cuda:
                try:
                    self.raw[key] = function = library[symbol]
                except AttributeError:
                    if name == "emulated":  # it is stored with a runtime that needs no more of it
                        continue
                    message = f"the {name} driver is too old: it lacks {symbol}"
                    raise errors.RuntimeError(message, code="E_DRIVER", hints="update it") from None
                function.argtypes = parameters
        self.call("init", 0)

    def call(self, function: str, *arguments: object) -> None:
        if code := self.raw[function](*arguments):
            raise self.error(code, str(FUNCTIONS[function][self.name == "HIP"]))

    def address_of(self, function: str) -> c_void_p:
        return ctypes.cast(self.raw[function], c_void_p)  # type: ignore[arg-type]

    def make(self, function: str, *arguments: object) -> int:
        """Calls a function, and returns the handle or address that its first parameter receives."""
        made = c_void_p()
        self.call(function, byref(made), *arguments)
        return made.value or 0

    def error(self, status: int, where: errors.Location | str) -> errors.TesseraError:
        text = c_char_p()
        self.raw["error_string"](status, byref(text))
        default = "E_DRIVER", "look at dmesg, and update the driver"
        code, hint = _CODES_AND_HINTS.get(status, default)
        message = f"{self.name} driver error {status}: {(text.value or b'unknown').decode()}"
        kind = errors.TimeoutError if code == "E_TIMEOUT" else errors.RuntimeError
        return kind(message, code=code, where=where, hints=hint)


class Gpu:
    """One device, in its primary context, which PyTorch uses too."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        device = c_int()
        driver.call("find_device", byref(device), ordinal)
        self._context = driver.make("retain_context", device) if driver.name != "HIP" else None

    def __str__(self) -> str:
        return f"GPU:{self.ordinal}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's current device, as most of the driver's functions require.

        Inside, allocating and waiting do not break a capture of another stream. HIP keeps a
        thread's last error, which PyTorch would take for its own, so one from inside is cleared.
        """
        driver, raw, before, mode = self.driver, self.driver.raw, c_int(), c_int(_RELAXED)
        swap_mode = raw.get("swap_capture_mode", lambda _: 0)
        if self._context is None:
            had_error = raw["peek_error"]()
            driver.call("get_device", byref(before))
            driver.call("set_device", self.ordinal)
        else:
            driver.call("push_context", self._context)
        swap_mode(byref(mode))
        try:
            yield
        finally:
            swap_mode(byref(mode))
            if self._context is None:
                raw["set_device"](before)
                if not had_error:
                    raw["clear_error"]()
            else:
                raw["pop_context"](byref(c_void_p()))

    def allocate(self, size: int, what: str) -> int:
        address = c_void_p()
        fits = size < 1 << 62
        code = self.driver.raw["allocate"](byref(address), max(size, 1)) if fits else OUT_OF_MEMORY
        if code == OUT_OF_MEMORY:
            raise self.out_of_memory(size, what)
        if code:
            raise self.driver.error(code, what)
        return address.value or 0

    def out_of_memory(
        self, size: int, what: str, where: errors.Location | str = ""
    ) -> errors.TesseraError:
        free = c_size_t()
        self.driver.raw["memory_info"](byref(free), byref(c_size_t()))
        return errors.RuntimeError(
            f"cannot allocate {size:,} bytes on {self} for {what}, with {free.value:,} free",
            code="E_OOM",
            where=where,
            hints=_CODES_AND_HINTS[OUT_OF_MEMORY][1],
        )

    def clean_up(self, steps: list[Cleanup]) -> None:
        """Runs the steps in reverse order. Errors are ignored, since the device may have failed."""
        with suppress(errors.TesseraError), self.current():
            for function, argument in reversed(steps):
                (self.driver.raw[function] if isinstance(function, str) else function)(argument)


@cache
def system_driver(vendor: str) -> Driver:
    if vendor == "cuda":
        name, candidates = "CUDA", ["libcuda.so.1"]
        hint = "install NVIDIA's driver, version 580 or later"
    else:
        # PyTorch's ROCm build brings its own copy, and its streams belong to that copy.
        loaded = re.findall(r"/\S*/libamdhip64\.so\S*", Path("/proc/self/maps").read_text())
        installed = sorted(map(str, (config.rocm_root() / "lib").glob("libamdhip64.so*")))
        name, candidates = "HIP", [*loaded, *installed, "libamdhip64.so"]
        hint = "install ROCm 6 or later, or import a ROCm build of PyTorch; TVM needs no rebuild"
    for candidate in candidates:
        with suppress(OSError):
            return Driver(ctypes.CDLL(candidate), name)
    raise errors.RuntimeError(
        f"the model was compiled for {vendor}, and this machine has no {candidates[-1]}",
        code="E_DRIVER",
        hints=[hint, _NO_GPU_HINT],
    )
