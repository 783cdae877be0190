"""The private APIs of `torch.distributed` that have no public form on a bare Gloo or NCCL backend.

PyTorch's other private APIs are in `frontends/torch/internals.py`, which the runtime may not import
because it needs TVM. `tests/frontends/torch/test_internals.py` tests both modules.
"""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch.distributed import Store, Work, distributed_c10d

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend, ProcessGroup


def default_store() -> Store:
    """Returns the store that `init_process_group` made."""
    return distributed_c10d._get_default_store()


def set_options_timeout(options: Backend.Options, timeout: timedelta) -> None:
    options._timeout = timeout


def all_gather_flat(group: ProcessGroup, target: torch.Tensor, source: torch.Tensor) -> Work:
    return group._allgather_base(target, source)


def reduce_scatter_flat(group: ProcessGroup, target: torch.Tensor, source: torch.Tensor) -> Work:
    return group._reduce_scatter_base(target, source)  # type: ignore[call-arg]
