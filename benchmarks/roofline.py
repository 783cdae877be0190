"""List each kernel that runs under a third of its roofline, in every architecture.

    python -m benchmarks.roofline [NAME ...] [--symbolic] [--channels-last]

A kernel's roofline is the longer of two times: its FLOPs at the machine's peak rate, and its bytes
at the peak bandwidth. Kernels that take under a hundredth of their model's time are not listed.
"""

import argparse
import sys
import warnings

import torch
from torch import nn
from torch.export import Dim

import tessera_tvm as tessera
from benchmarks import architectures
from benchmarks.common import add_search_options, markdown_table, median_seconds, progress
from tessera_tvm.errors import TesseraError
from tessera_tvm.profiling.runs import Row, Run, kernel_kind

SLOW = 1 / 3
LEAST_SHARE = 0.01
TOLERANCE = 1e-3  # the error's norm divided by the output's norm


class _Flat(nn.Module):
    """Gives every model one signature. With `channels_last`, it takes images as NHWC."""

    def __init__(self, inner: nn.Module, channels_last: bool) -> None:
        super().__init__()
        self.inner, self.channels_last = inner, channels_last

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        if self.channels_last:
            inputs = tuple(x.permute(0, 3, 1, 2) if x.ndim == 4 else x for x in inputs)
        return self.inner(*inputs)


def profile(name: str, symbolic: bool, channels_last: bool, threads: int) -> Run:
    """Compiles an architecture, checks it against eager PyTorch, and profiles it."""
    module, inputs = architectures.load(name)
    expected = module(*inputs)
    if channels_last:
        inputs = tuple(x.permute(0, 2, 3, 1).contiguous() if x.ndim == 4 else x for x in inputs)
    sizes = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in inputs)
    shapes = (sizes,) if symbolic else None
    model = tessera.compile(
        _Flat(module, channels_last), inputs, dynamic_shapes=shapes, threads=threads
    )
    error = float((model(*inputs) - expected).norm() / expected.norm())
    if not error < TOLERANCE:
        raise ValueError(f"its output is off by {error:.1e}")
    with tessera.profile.session() as session:
        median_seconds(lambda: model(*inputs), 0.2)
    return session.runs[0]


def of_roofline(row: Row) -> float:
    """Returns the share of its roofline that a kernel reaches, or 0 if its costs depend on data."""
    return max(row.arithmetic_seconds or 0, row.memory_seconds or 0) / row.seconds


def slow_kernels(run: Run) -> list[Row]:
    """Returns the kernels that are both slow and worth a look, the longest first."""
    rows = (x for x in run.by_kernel().values() if x.seconds >= LEAST_SHARE * run.seconds)
    return [row for row in rows if of_roofline(row) < SLOW]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    add_search_options(parser)
    args = parser.parse_args()
    if unknown := set(args.names) - set(known := architectures.ARCHITECTURES):
        parser.error(f"no architecture named {', '.join(unknown)}; there are {', '.join(known)}")
    warnings.simplefilter("ignore")

    rows, failed = [], False
    for name in args.names or known:
        try:
            run = profile(name, args.symbolic, args.channels_last, args.threads)
        except (TesseraError, ValueError) as error:
            progress(f"{name} failed: {error}")
            failed = True
            continue
        floor = sum(of_roofline(x) * x.seconds for x in run.rows if x.seconds)
        slow = (
            f"`{kernel_kind(x.kernel)}` {x.seconds / run.seconds:.0%} at {of_roofline(x):.0%}"
            for x in slow_kernels(run)
        )
        rows.append(
            [name, f"{1e3 * run.seconds:.1f}", f"{floor / run.seconds:.0%}", ", ".join(slow)]
        )
        progress(*rows[-1])
    header = [
        "Architecture",
        "ms",
        "Of roofline",
        "Slow kernels",
    ]
    print(markdown_table(header, rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
