"""Finds the GPU that a model would run on here: PyTorch's current one, or the first visible one."""

import ctypes
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tessera_tvm.base import config
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.target import cuda_probe
from tessera_tvm.base.tensors import current_gpu

_CUDA_DRIVER = "libcuda.so.1"
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_PROBE_SECONDS = 60


class LocalGpu(NamedTuple):
    arch: str
    sms: int
    shared_bytes: int  # the most that a block may use


def find(vendor: str) -> LocalGpu | None:
    return (_nvidia if vendor == "cuda" else _amd)(current_gpu())


def _nvidia(ordinal: int) -> LocalGpu | None:
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER)
    except OSError:
        return None
    choice = map(config.variable, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))
    values = cuda_probe.attributes(driver, ordinal) or _probed(ordinal, *choice)
    return LocalGpu(f"sm_{values[0]}{values[1]}", values[2], values[3]) if values else None


@cache
def _probed(ordinal: int, *_variables: str) -> list[int]:
    """Starts CUDA in another process, since one that has started it cannot use it after a fork."""
    command = [sys.executable, "-I", "-S", cuda_probe.__file__, _CUDA_DRIVER, str(ordinal)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PROBE_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise OptionError(
            "NVIDIA's driver did not say which GPU this machine has",
            where="target",
            hints='name it, as in target="cuda:sm_90"',
        ) from error
    return list(map(int, done.stdout.split()))


def _amd(ordinal: int) -> LocalGpu | None:
    """Reads the kernel's list of GPUs, and filters it as ROCr and then HIP do."""
    nodes = sorted(_AMD_NODES.glob("*/properties"), key=lambda path: int(path.parent.name))
    gpus = [x for x in map(_properties, nodes) if x.get("gfx_target_version")]
    hip = config.variable("HIP_VISIBLE_DEVICES") or config.variable("CUDA_VISIBLE_DEVICES")
    for listed in filter(None, (config.variable("ROCR_VISIBLE_DEVICES"), hip)):
        named = {str(n): x for n, x in enumerate(gpus)}
        named |= {f"GPU-{x.get('unique_id', 0):016x}": x for x in gpus}
        gpus = [named[name] for name in map(str.strip, listed.split(",")) if name in named]
    if ordinal >= len(gpus):
        return None
    gpu = gpus[ordinal]
    version = gpu["gfx_target_version"]
    arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    return LocalGpu(arch, gpu["simd_count"] // gpu["simd_per_cu"], gpu["lds_size_in_kb"] << 10)


def _properties(path: Path) -> dict[str, int]:
    try:
        text = path.read_text()
    except OSError:  # a container may read only its own GPUs
        return {}
    return {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", text)}
