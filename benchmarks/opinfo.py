"""Time every operator of PyTorch's OpInfo database at an everyday size, against eager PyTorch.

    python -m benchmarks.opinfo [REGEX] [--symbolic] [--channels-last]

It lists the operators that are slow, or whose result differs. An operator is left out if eager
returns a view or takes only microseconds, since there is then no kernel to compare with.
"""

import argparse
import re
import statistics
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import tessera_tvm as tessera
from benchmarks.common import (
    add_search_options,
    markdown_table,
    median_seconds,
    progress,
    seconds_in_turns,
)
from benchmarks.opinfo_samples import Sample, everyday_sample, keep_generator_unseeded, operators
from tessera_tvm.errors import TesseraError

SLOW = 0.8  # an operator is listed if it runs at less than this times eager's speed
_LEAST_SECONDS = 4e-5


class Timing(NamedTuple):
    sample: str
    ours: float
    eager: float
    agrees: bool

    @property
    def speedup(self) -> float:
        return self.eager / self.ours


def _as_function(sample: Sample, channels_last: bool) -> Callable[..., Any]:
    """Returns the operator as a function. With `channels_last`, it takes and gives NHWC images."""

    def to_last(x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1) if x.ndim == 4 else x

    def function(*tensors: torch.Tensor) -> Any:
        if not channels_last:
            return sample.with_tensors(*tensors).run()
        result = sample.with_tensors(tensors[0].permute(0, 3, 1, 2), *tensors[1:]).run()
        return pytree.tree_map_only(torch.Tensor, to_last, result)

    return function


def _agree(actual: Any, expected: Any) -> bool:
    """Compares the float results by their norms. Indices may differ where values tie."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    for ours, theirs in pairs:
        if torch.is_tensor(theirs) and (theirs.is_floating_point() or theirs.is_complex()):
            usable = theirs.isfinite()
            if ours.shape != theirs.shape or not torch.equal(ours.isfinite(), usable):
                return False
            if (ours[usable] - theirs[usable]).norm() > 1e-3 * theirs[usable].norm():
                return False
    return True


def _is_view(sample: Sample) -> bool:
    memory = sample.tensors[0].untyped_storage().data_ptr()
    results = filter(torch.is_tensor, pytree.tree_leaves(sample.run()))
    dense = (x for x in results if x.layout == torch.strided)
    return any(x.untyped_storage().data_ptr() == memory for x in dense)


def measure(sample: Sample, symbolic: bool, channels_last: bool, threads: int) -> Timing | None:
    """Times one sample on both sides, or returns None if eager does no real work for it."""
    function = _as_function(sample, channels_last)
    first, *others = (x.contiguous() for x in sample.tensors)
    inputs = (first.permute(0, 2, 3, 1).contiguous() if channels_last else first, *others)
    sample = sample.with_tensors(inputs[0].permute(0, 3, 1, 2) if channels_last else first, *others)
    if _is_view(sample) or median_seconds(sample.run, 0.001) < _LEAST_SECONDS:
        return None
    sizes = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in inputs)
    shapes = (sizes,) if symbolic else None
    model = tessera.compile(function, inputs, dynamic_shapes=shapes, threads=threads)
    actual = model(*inputs)
    is_random = not _agree(model(*inputs), actual)
    calls = [lambda: model(*inputs), sample.run]
    ours, eager = seconds_in_turns(calls, 2, 0.01, 0.03 if threads > 1 else 0)
    return Timing(str(sample), ours, eager, is_random or _agree(actual, function(*inputs)))


def summary(timings: dict[str, Timing], left_out: Counter[str]) -> str:
    speedups = [x.speedup for x in timings.values()]
    listed = {name: x for name, x in timings.items() if x.speedup < SLOW or not x.agrees}
    rows = (
        [
            f"`{name}`" + ("" if x.agrees else " (differs)"),
            x.sample,
            *(f"{1e3 * seconds:.2f}" for seconds in (x.ours, x.eager)),
            f"{x.speedup:.2f}x",
        ]
        for name, x in sorted(listed.items(), key=lambda pair: pair[1].speedup)
    )
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.most_common())
    return (
        f"{len(timings)} operators run at {statistics.geometric_mean(speedups):.2f} times eager's"
        f" speed as a geometric mean, and {sum(x < SLOW for x in speedups)} at under {SLOW} times."
        f" Left out: {reasons or 'none'}.\n\n"
        + markdown_table(["Operator", "Arguments", "Tessera, ms", "Eager, ms", "Speed"], rows)
    )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", metavar="REGEX")
    add_search_options(parser)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    keep_generator_unseeded()

    timings, left_out = {}, Counter[str]()
    for name, info in operators().items():
        if not re.search(args.only, name):
            continue
        sample = everyday_sample(info)
        if sample is None or (args.channels_last and sample.tensors[0].ndim != 4):
            left_out["without a suitable sample"] += 1
            continue
        try:
            timing = measure(sample, args.symbolic, args.channels_last, args.threads)
        except TesseraError as error:
            progress(f"{name}: {error.code}: {error.message.splitlines()[0]}")
            left_out["refused"] += 1
            continue
        if timing is None:
            left_out["that do no work"] += 1
            continue
        timings[name] = timing
        progress(f"{name}({timing.sample}): {1e3 * timing.ours:.2f} ms, {timing.speedup:.2f}x")
    if not timings:
        parser.error(f"no operator that matches {args.only!r} could be timed")
    print(summary(timings, left_out))
    return int(not all(x.agrees for x in timings.values()))


if __name__ == "__main__":
    sys.exit(main())
