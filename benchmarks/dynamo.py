"""Compare torch.compile(backend="tessera") with tessera.compile, in turns.

python -m benchmarks.dynamo
"""

from __future__ import annotations

import argparse
from functools import partial

import tessera_tvm
from benchmarks.cases import MODULES
from benchmarks.common import in_fresh_process, markdown_table
from benchmarks.overheads import relative_times


def measure(name: str) -> list[str]:
    import torch

    module, inputs = MODULES[name].load()
    direct = partial(tessera_tvm.compile(module, inputs), *inputs)
    calls = [direct]
    for options in ({}, {"freezing": True}):
        fast = torch.compile(module, backend="tessera", fullgraph=True, options=options)
        calls.append(partial(fast, *inputs))
    row = [name]
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            for call in calls[1:]:
                torch.testing.assert_close(call(), direct(), rtol=1e-4, atol=1e-4)
            seconds, ratios = relative_times(calls)
        row += [f"{1e3 * seconds:.2f}"] * (not grad) + [f"{ratio:.3f}" for ratio in ratios]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", nargs="+", choices=MODULES, default=["minilm", "resnet50"])
    rows = [in_fresh_process(measure, name) for name in parser.parse_args().cases]
    header = ["Case", "tessera.compile, ms", "Default", "Freezing"]
    header += ["Default, grad mode", "Freezing, grad mode"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
