"""Measure the memory that compiling a model takes, and that its loaded artifact holds.

python -m benchmarks.memory [CASE]
"""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np

import tessera_tvm
from benchmarks.cases import CASES
from benchmarks.common import in_fresh_process, markdown_table


def status(field: str) -> int:
    """Reads a memory counter of this process from /proc, in bytes."""
    text = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+) kB", text, re.MULTILINE)[0])


def reset_peak() -> int:
    """Resets the peak resident size to the current size, and returns that size."""
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def while_compiling(case: str, folder: Path) -> dict[str, int]:
    import torch

    module, inputs = CASES[case].load()
    np.savez(folder / "inputs.npz", *inputs)
    with torch.no_grad():
        module(*inputs)  # a checkpoint is memory-mapped, so it is resident only once it is used
    before = reset_peak()
    model = tessera_tvm.compile(module, inputs)
    peak = status("VmHWM") - before
    model.save(folder / "model.tessera")
    return {
        "The model's weights": sum(p.nbytes for p in module.parameters()),
        "Peak while compiling, above the loaded model (the compiler's import included)": peak,
        "The artifact's file": (folder / "model.tessera").stat().st_size,
    }


def once_loaded(folder: Path) -> dict[str, int]:
    inputs = list(np.load(folder / "inputs.npz").values())
    before, private = reset_peak(), status("RssAnon")
    model = tessera_tvm.load(folder / "model.tessera")
    for _ in range(3):
        model(*inputs)
    return {
        "Peak while loading the artifact and calling it": status("VmHWM") - before,
        "Resident afterwards": status("VmRSS") - before,
        "Of that, not shared with other processes": status("RssAnon") - private,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", nargs="?", choices=CASES, default="vit")
    case = parser.parse_args().case
    with tempfile.TemporaryDirectory() as folder:
        sizes = in_fresh_process(while_compiling, case, Path(folder))
        sizes |= in_fresh_process(once_loaded, Path(folder))
    weights = sizes["The model's weights"]
    rows = ([what, f"{size / 1e6:.0f}", f"{size / weights:.2f}"] for what, size in sizes.items())
    print(markdown_table([case, "MB", "Times the weights"], rows))


if __name__ == "__main__":
    main()
