"""The parts of kernels that are the same on every device: indices, vectors, math and fusion."""

from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Combine, Emitter, Register
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.kernel import Kernel
from tessera_tvm.schedules.common.vector import Vector

# What nearly every emitter needs.
__all__ = ["Combine", "Coord", "Emitter", "Index", "Kernel", "Register", "Vector", "ix", "vec"]
