"""Turns the tiny samples of PyTorch's OpInfo database into calls of an everyday size.

Every axis of a sample grows by one factor, so that axes which matched still do. Layers whose
weights and windows must not grow in that way are listed by hand.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils import _pytree as pytree

ELEMENTS = 1 << 19  # in the largest operand
_MAX_SECONDS = 0.05  # a call that takes eager longer than this is made smaller
_MAX_RESULT = 16 * ELEMENTS
_MAX_SAMPLES = 40


@dataclass(frozen=True)
class Sample:
    """A call of an operator. As a function, it takes other tensors in place of its own."""

    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(filter(torch.is_tensor, pytree.tree_leaves((self.args, self.kwargs))))

    def with_tensors(self, *tensors: torch.Tensor) -> "Sample":
        rest = iter(tensors)
        both = pytree.tree_map_only(torch.Tensor, lambda _: next(rest), (self.args, self.kwargs))
        return replace(self, args=both[0], kwargs=both[1])

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def __str__(self) -> str:
        def text(x: torch.Tensor) -> str:
            return "x".join(map(str, x.shape)) or "scalar"

        args, kwargs = pytree.tree_map_only(torch.Tensor, text, (self.args, self.kwargs))
        return ", ".join([*map(str, args), *(f"{k}={v}" for k, v in kwargs.items())])


def _layers() -> dict[str, Callable[[], tuple[Any, ...]]]:
    """Returns, by the name within `torch.nn.functional`, a function that makes the arguments."""
    r, ones = torch.randn, torch.ones(64)
    sizes = {1: (2, 64, 4096), 2: (2, 64, 64, 64), 3: (2, 64, 16, 16, 16)}
    image = sizes[2]
    layers: dict[str, Callable[[], tuple[Any, ...]]] = {
        "batch_norm": lambda: (r(image), r(64), ones, r(64), r(64)),
        "group_norm": lambda: (r(image), 8, r(64), r(64)),
        "instance_norm": lambda: (r(image),),
        "layer_norm": lambda: (r(512, 768), (768,), r(768), r(768)),
        "rms_norm": lambda: (r(512, 768), (768,), r(768)),
        "local_response_norm": lambda: (r(image), 5),
        "prelu": lambda: (r(image), r(64)),
        "pixel_shuffle": lambda: (r(image), 2),
        "pixel_unshuffle": lambda: (r(image), 2),
        "channel_shuffle": lambda: (r(image), 2),
        "unfold": lambda: (r(image), 3),
        "grid_sample": lambda: (r(image), r(2, 64, 64, 2).tanh(), "bilinear", "zeros", False),
        "bilinear": lambda: (r(256, 64), r(256, 64), r(32, 64, 64)),
        "embedding": lambda: (torch.randint(8000, (8, 256)), r(8000, 256)),
        "embedding_bag": lambda: (torch.randint(8000, (1024, 16)), r(8000, 64)),
        "scaled_dot_product_attention": lambda: tuple(r(3, 2, 8, 256, 64)),
        "upsample_nearest": lambda: (r(image), None, 2),
        "upsample_bilinear": lambda: (r(image), None, 2),
    }
    for rank, size in sizes.items():
        for name in ("conv", "conv_transpose"):
            layers[f"{name}{rank}d"] = lambda s=size, n=rank: (r(s), r(64, 64, *[3] * n) / 24)
        for name in ("max_pool", "avg_pool"):
            layers[f"{name}{rank}d"] = lambda s=size: (r(s), 3, 2, 1)
            layers[f"adaptive_{name}{rank}d"] = lambda s=size: (r(s), 7)
    for mode in ("constant", "reflect", "replicate", "circular"):
        layers[f"pad.{mode}"] = lambda mode=mode: (r(image), (2,) * 4, mode)
    modes = {"linear": 1, "trilinear": 3}
    modes |= dict.fromkeys(("nearest", "nearest-exact", "bilinear", "bicubic", "area"), 2)
    for mode, rank in modes.items():
        layers[f"interpolate.{mode}"] = lambda m=mode, n=rank: (r(sizes[n]), None, 1.5, m)
    return layers


_LAYERS = {f"nn.functional.{name}": make for name, make in _layers().items()}


def operators() -> dict[str, OpInfo]:
    return {info.full_name: info for info in database.op_db}


def keep_generator_unseeded() -> None:
    """Stops OpInfo's random operators from seeding PyTorch, which a compiled model may not do."""
    database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)


def _resampled(x: torch.Tensor, factor: int, spread: int) -> torch.Tensor:
    """Returns a larger tensor with random values in the range of `x`, times `spread` for ints."""
    shape = [size * factor if size > 1 else size for size in x.shape]
    if x.dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if x.is_complex():
        return torch.randn(shape, dtype=x.dtype)
    if x.numel() == 1:
        return x.clone()
    low, high = x.min().item(), x.max().item()
    if x.is_floating_point():
        return torch.empty(shape, dtype=x.dtype).uniform_(low, high)
    return torch.randint(low * spread, (high + 1) * spread, shape, dtype=x.dtype)


def _dominant(x: torch.Tensor) -> torch.Tensor:
    """Makes square matrices symmetric and positive definite, and leaves other tensors alone."""
    if not x.is_floating_point() or x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        return x
    return (x + x.mT) / (4 * x.abs().max() * x.shape[-1]) + torch.eye(x.shape[-1], dtype=x.dtype)


def _enlargements(sample: Sample, factor: int, is_algebra: bool) -> Iterator[Sample]:
    """Yields guesses at a valid larger call: with indices and sizes that grow too, or do not."""

    def is_sizes(x: object) -> bool:
        return isinstance(x, tuple | list) and all(type(n) is int for n in x)

    def grown(x: Any) -> Any:
        return type(x)(n * factor if n > 1 else n for n in x) if is_sizes(x) else x

    for spread in (factor, 1):
        tensors = [_resampled(x, factor, spread) for x in sample.tensors]
        larger = sample.with_tensors(*(map(_dominant, tensors) if is_algebra else tensors))
        yield larger
        yield replace(larger, args=tuple(map(grown, larger.args)))


def _enlarged(sample: Sample, is_algebra: bool) -> Sample | None:
    """Returns the largest version of a sample that eager runs quickly, or None if none runs."""

    def fits(factor: int) -> bool:
        sizes = (x.numel() * factor ** sum(n > 1 for n in x.shape) for x in sample.tensors)
        return max(sizes) <= ELEMENTS

    found, factor = None, 2
    while fits(factor):
        for larger in _enlargements(sample, factor, is_algebra):
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
                started = time.perf_counter()
                results = list(filter(torch.is_tensor, pytree.tree_leaves(larger.run())))
                seconds = time.perf_counter() - started
                break
        else:
            return found
        if seconds > _MAX_SECONDS or any(x.numel() > _MAX_RESULT for x in results):
            return found
        found = larger
        # Steps are small enough that a result which grows quickly cannot exhaust memory.
        factor = next((n for n in (2 * factor, factor * 5 // 4 + 1) if fits(n)), 2 * factor)
    return found


def _small_samples(info: OpInfo) -> list[Sample]:
    """Returns the samples that can grow, with matrices first and then the most like them."""
    supported = info.supported_dtypes("cpu")
    dtypes = (x for x in (torch.float32, torch.int64, torch.complex64) if x in supported)
    if (dtype := next(dtypes, None)) is None:
        return []
    samples = [
        Sample(info.op, (x.input, *x.args), x.kwargs)
        for x in itertools.islice(info.sample_inputs("cpu", dtype), _MAX_SAMPLES)
    ]

    def can_grow(sample: Sample) -> bool:
        dense = all(x.layout == torch.strided and x.numel() for x in sample.tensors)
        return dense and any(x.numel() > 1 and x.isfinite().all() for x in sample.tensors[:1])

    def distance(sample: Sample) -> tuple[int, bool]:
        axes = sum(size > 1 for size in sample.tensors[0].shape)
        return abs(axes - 2), any(x.numel() == 1 for x in sample.tensors)

    return sorted(filter(can_grow, samples), key=distance)


def everyday_sample(info: OpInfo) -> Sample | None:
    """Returns a large call of an operator, or None if none of its samples can grow."""
    torch.manual_seed(0)
    if layer := _LAYERS.get(info.full_name):
        return Sample(info.op, layer(), {})
    is_algebra = any(word in info.name for word in ("linalg", "cholesky", "solve", "det", "lu_"))
    larger = (_enlarged(sample, is_algebra) for sample in _small_samples(info)[:4])
    return next(filter(None, larger), None)
