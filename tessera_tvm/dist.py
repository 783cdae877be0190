"""Tensors and training across a mesh of processes, which torchrun starts."""

from tessera_tvm.distributed.creation import from_local, local, shard, tensor, tensor_like
from tessera_tvm.distributed.mesh import Mesh
from tessera_tvm.distributed.pipeline import pipeline
from tessera_tvm.distributed.ranks import barrier, deterministic, init, rank, world_size
from tessera_tvm.distributed.reports import inspect
from tessera_tvm.distributed.sharding import ShardSpec
from tessera_tvm.distributed.timeline import profile

__all__ = [
    "Mesh",
    "ShardSpec",
    "barrier",
    "deterministic",
    "from_local",
    "init",
    "inspect",
    "local",
    "pipeline",
    "profile",
    "rank",
    "shard",
    "tensor",
    "tensor_like",
    "world_size",
]
