"""Describes a GPU by the properties that kernel plans are derived from."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import tvm

from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.target import cpu, local_gpu
from tessera_tvm.base.target.cpu import CpuTarget

VENDORS = ("cuda", "rocm")


class Mma(NamedTuple):
    """A matrix instruction. It accumulates in float32, and reads float32 operands as TF32."""

    dtype: str
    m: int
    n: int
    k: int

    @property
    def shape(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"


@dataclass(frozen=True)
class GpuTarget:
    """A GPU. Plans read its sizes and instructions, never its name."""

    vendor: str
    arch: str
    host: CpuTarget  # runs the code that launches kernels
    warp: int
    shared_bytes: int  # the shared memory that one thread block may use
    sms: int  # streaming multiprocessors, which AMD calls compute units
    bandwidth: float  # of global memory, in bytes per second
    mmas: tuple[Mma, ...]
    async_copy: bool  # whether it can copy from global to shared memory, bypassing registers
    max_threads: int = 1024
    tf32: bool = False  # whether float32 GEMM operands may be rounded to TF32
    pipeline: bool = True
    emulated: bool = False
    strict: bool = False  # see `CpuTarget.strict`

    @property
    def triple(self) -> str:
        return self.host.triple

    @property
    def llvm(self) -> tvm.target.Target:
        return self.host.llvm

    @property
    def has_tf32(self) -> bool:
        return any(mma.dtype == "float32" for mma in self.mmas)

    def typical(self) -> Self:
        """Returns the target with a typical card's multiprocessors, in place of this machine's."""
        return replace(self, sms=_ARCHITECTURES[self.vendor][self.arch][1])

    def mma(self, dtype: str) -> Mma | None:
        """Returns the matrix instruction for GEMMs of this dtype, if one may be used."""
        found = (mma for mma in self.mmas if mma.dtype == dtype)
        return next(found, None) if dtype != "float32" or self.tf32 else None

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> float:
        """Returns the share of a multiprocessor's threads that blocks with these needs can fill."""
        most_threads, most_blocks, all_registers = _RESIDENT.get(self.arch) or (
            (2048, 32, 131072) if self.warp == 64 else (1024, 32, 65536)
        )
        threads, reserved = -(-threads // self.warp) * self.warp, 1024 * (self.vendor == "cuda")
        blocks = min(
            most_blocks,
            most_threads // threads,
            all_registers // (threads * 8 * max(-(-registers // 8), 1)),
            (self.shared_bytes + reserved) // max(shared_bytes + reserved, 1),
        )
        return max(blocks, 1) * threads / most_threads


# The threads, blocks and registers that one streaming multiprocessor holds. For most AMD GPUs,
# these follow from the wavefront size.
_RESIDENT = {
    "sm_75": (1024, 16, 65536),
    **dict.fromkeys(("sm_80", "sm_90", "sm_100", "sm_103"), (2048, 32, 65536)),
    **dict.fromkeys(("sm_86", "sm_87"), (1536, 16, 65536)),
    **dict.fromkeys(("sm_89", "sm_110", "sm_120", "sm_121"), (1536, 24, 65536)),
    "gfx908": (2560, 40, 65536),
}


_TENSOR_CORES = (Mma("float16", 16, 8, 16), Mma("bfloat16", 16, 8, 16), Mma("float32", 16, 8, 8))
_MATRIX_CORES = (Mma("float16", 16, 16, 16), Mma("bfloat16", 16, 16, 16), Mma("float32", 16, 16, 8))

# A block's shared memory in KB, a typical card's multiprocessors and GB/s, and matrix instructions.
_ARCHITECTURES: dict[str, dict[str, tuple[int, int, int, tuple[Mma, ...]]]] = {
    "cuda": {
        "sm_75": (64, 40, 320, ()),
        "sm_80": (163, 108, 2039, _TENSOR_CORES),
        "sm_86": (99, 84, 936, _TENSOR_CORES),
        "sm_87": (163, 16, 205, _TENSOR_CORES),
        "sm_89": (99, 128, 1008, _TENSOR_CORES),
        "sm_90": (227, 132, 3350, _TENSOR_CORES),
        "sm_100": (227, 148, 8000, _TENSOR_CORES),
        "sm_103": (227, 148, 8000, _TENSOR_CORES),
        "sm_120": (99, 170, 1792, _TENSOR_CORES),
        "sm_121": (99, 48, 273, _TENSOR_CORES),
    },
    "rocm": {
        "gfx90a": (64, 104, 1638, _MATRIX_CORES[:2]),
        "gfx942": (64, 304, 5300, _MATRIX_CORES),
    },
}
_PORTABLE_KB = 99  # the shared memory that every NVIDIA GPU from sm_80 on gives a block


def named(vendor: str, name: str) -> GpuTarget:
    """Describes a GPU. An empty name means this machine's, or else the most portable one."""
    known, is_cuda = _ARCHITECTURES[vendor], vendor == "cuda"
    local = None if name else local_gpu.find(vendor)
    asked = local.arch if local else name
    asked = asked.removesuffix("a") if is_cuda else asked  # no kernel needs what sm_90a adds
    arch = (_ptx_arch(asked) if is_cuda else asked) or ("sm_80" if is_cuda else "gfx942")
    if arch not in known:
        raise OptionError(
            f"there is no back end for the GPU {vendor}:{asked}",
            where="target",
            hints=f"the {vendor} targets are {', '.join(known)}",
        )
    kilobytes, sms, gigabytes, mmas = known[arch]
    shared_bytes = (kilobytes if arch == asked else min(kilobytes, _PORTABLE_KB)) << 10
    return GpuTarget(
        vendor,
        arch,
        cpu.from_llvm({}, 1),
        warp=32 if is_cuda else 64,
        shared_bytes=min(kilobytes << 10, local.shared_bytes) if local else shared_bytes,
        sms=local.sms if local else sms,
        bandwidth=gigabytes * 1e9,
        mmas=mmas,
        async_copy=is_cuda and bool(mmas),
    )


def _ptx_arch(arch: str) -> str:
    """Returns the newest listed architecture whose PTX runs on `arch`, or else `arch` itself."""
    number = int(arch[3:]) if re.fullmatch("sm_[0-9]{2,3}", arch) else 0
    older = [name for name in _ARCHITECTURES["cuda"] if int(name[3:]) <= number]
    return older[-1] if older else arch
