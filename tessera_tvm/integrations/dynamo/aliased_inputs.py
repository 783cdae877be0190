"""Arguments that share memory which the graph writes to. They are passed as one flat tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class View:
    index: int  # among the arguments
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the start of the span


@dataclass(frozen=True)
class Span:
    length: int
    views: tuple[View, ...]  # the first starts where the span does

    def of(self, args: Sequence[Any]) -> torch.Tensor:
        return args[self.views[0].index].detach().as_strided((self.length,), (1,))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)


def shared_spans(
    args: Sequence[Any], tensors: Sequence[int], written: Collection[int]
) -> tuple[Span, ...]:
    storage = torch._C._storage_id  # type: ignore[attr-defined]
    groups: dict[int, list[int]] = {storage(args[n]): [] for n in written}
    for n in filter(lambda n: torch._C._has_storage(args[n]), tensors):
        groups.get(storage(args[n]), []).append(n)
    runs = (run for group in groups.values() if len(group) > 1 for run in _runs(args, group))
    return tuple(
        _span(args, run) for run in runs if len(run) > 1 and any(n in written for n in run)
    )


def _runs(args: Sequence[Any], group: list[int]) -> list[list[int]]:
    """The tensors of one storage, split wherever none reaches over to the next."""
    runs: list[list[int]] = []
    end = 0
    for n in sorted(group, key=lambda n: args[n].storage_offset() * args[n].itemsize):
        x = args[n]
        if length := reach(x.shape, x.stride()):
            if x.storage_offset() * x.itemsize >= end:
                runs.append([])
            runs[-1].append(n)
            end = max(end, (x.storage_offset() + length) * x.itemsize)
    return runs


def _span(args: Sequence[Any], run: list[int]) -> Span:
    start = args[run[0]].storage_offset()
    views = [
        View(n, args[n].shape, args[n].stride(), args[n].storage_offset() - start) for n in run
    ]
    return Span(max(x.offset + reach(x.shape, x.strides) for x in views), tuple(views))
