"""Finds arguments that overlap in memory that the graph writes to, to pass them as one tensor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from tessera_tvm.frontends.torch.internals import has_storage, storage_id
from tessera_tvm.integrations.dynamo.captured_graph import Args


@dataclass(frozen=True)
class View:
    index: int  # among the arguments
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the start of the span


@dataclass(frozen=True)
class Span:
    """A range of one storage, and the arguments that are views of it."""

    length: int
    views: tuple[View, ...]  # the first starts where the span does

    def of(self, args: Args) -> torch.Tensor:
        return args[self.views[0].index].detach().as_strided((self.length,), (1,))


def storage_extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Counts the elements of storage from a tensor's first element to its last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)


def shared_spans(args: Args, tensors: Sequence[int], written: Collection[int]) -> tuple[Span, ...]:
    groups: dict[int, list[int]] = {storage_id(args[n]): [] for n in written}
    for n in filter(lambda n: has_storage(args[n]), tensors):
        groups.get(storage_id(args[n]), []).append(n)
    runs = (run for group in groups.values() if len(group) > 1 for run in _runs(args, group))
    return tuple(
        _span(args, run) for run in runs if len(run) > 1 and any(n in written for n in run)
    )


def _runs(args: Args, group: list[int]) -> list[list[int]]:
    """Splits the tensors of one storage into runs, such that different runs do not overlap."""
    starts = {n: int(args[n].storage_offset()) * args[n].itemsize for n in group}
    runs: list[list[int]] = []
    end = 0
    for n in sorted(group, key=starts.__getitem__):
        if length := storage_extent(args[n].shape, args[n].stride()):
            if starts[n] >= end:
                runs.append([])
            runs[-1].append(n)
            end = max(end, starts[n] + length * args[n].itemsize)
    return runs


def _span(args: Args, run: list[int]) -> Span:
    offsets = {n: int(args[n].storage_offset()) for n in run}
    views = [View(n, args[n].shape, args[n].stride(), offsets[n] - offsets[run[0]]) for n in run]
    return Span(max(x.offset + storage_extent(x.shape, x.strides) for x in views), tuple(views))
