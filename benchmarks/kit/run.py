"""Check and time the kit's entries on this machine, and write the results as JSON."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import pickle
import re
import statistics
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from benchmarks.kit.judge import error_of, sampled
from tessera_tvm.base.tensors import to_torch
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import allocate_weights
from tessera_tvm.runtime.model import CompiledModel

_SLOWEST = 8  # how many of the slowest kernels the results list


def _load(entry: dict[str, Any]) -> CompiledModel:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(entry["artifact"])
        artifact = container.read(file.name)
    memory = allocate_weights(entry["weight_bytes"])
    for offset, weight in entry["weights"]:
        data = np.ascontiguousarray(weight.array()).reshape(-1).view(np.uint8)
        memory[offset : offset + data.size] = data
    return CompiledModel(dataclasses.replace(artifact, weights=memory))


def _milliseconds(call: Callable[[], Any], seconds: float, device: str) -> float:
    """Returns a call's median time. Calls run in bursts, with one synchronization after each."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    burst(4 if seconds else 1)  # warms up: compilation and graph capture
    count = max(int(seconds / 5 / burst(1)), 1)
    return 1e3 * statistics.median(burst(count) for _ in range(5 if seconds else 1))


def _check(model: CompiledModel, entry: dict[str, Any], device: str) -> float:
    """Returns the worst error over host inputs, device inputs, a graph replay and a side stream."""
    errors, view = [], sampled if entry["kind"] == "model" else lambda x: x
    side = torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
    for inputs, expected in entry["calls"]:

        def compare(given: list[Any], expected: list[Any] = expected) -> None:
            for result, reference in zip(pytree.tree_leaves(model(*given)), expected, strict=True):
                assert result.device == given[0].device, f"a result is on {result.device}"
                errors.append(error_of(view(result), to_torch(reference)))

        compare(on_host := [to_torch(x) for x in inputs])
        moved = [x.to(device) for x in on_host]
        for _ in range(3 if device == "cuda" else 0):
            compare(moved)
        with side:
            compare(moved)
    return max(errors)


def _peers(entry: dict[str, Any], device: str) -> tuple[Any, tuple[Any, ...], str]:
    """Returns the eager function to compare with, its inputs, and its label in the results."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if operator := entry.get("operator"):
        torch.backends.cuda.matmul.allow_tf32 = operator.precision == "tf32"
        return (
            operator.apply,
            operator.inputs(device),
            operator.peer if device == "cuda" else "eager",
        )
    module, _ = entry["case"].from_config(entry["config"])
    inputs = tuple(to_torch(x).to(device) for x in entry["calls"][0][0])
    return module.to(device, getattr(torch, entry["dtype"])), inputs, "eager"


def _run(entry: dict[str, Any], row: dict[str, Any], args: argparse.Namespace) -> Any:
    """Fills in `row`. Returns the device if the entry should also be timed with torch.compile."""
    model = _load(entry)
    code = model._artifact.device
    device = "cuda" if code and not code.emulated else "cpu"
    if "calls" in entry:
        row["error"] = _check(model, entry, device)
    if entry["kind"] != "test":
        eager, inputs, peer = _peers(entry, device)
        if entry["kind"] == "operator":
            row["error"] = error_of(model(*inputs), eager(*inputs))
        row["ms"] = {
            name: _milliseconds(lambda function=function: function(*inputs), args.seconds, device)
            for name, function in {"tessera": model, peer: eager}.items()
        }
        sites = sorted(model._profile(inputs, 3), key=lambda pair: -pair[1])[:_SLOWEST]
        row["slowest"] = [[site.kernel, 1e3 * seconds] for site, seconds in sites]
    row["ok"] = row["error"] <= entry["tolerance"]
    return device if entry["kind"] == "model" else None


@torch.no_grad()
def main(archive: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("results.json"))
    parser.add_argument("--only", default="", metavar="REGEX", help="of the entries' names")
    parser.add_argument("--seconds", type=float, default=0.3, help="to time each function for")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    rows: list[dict[str, Any]] = []
    results = {"machine": machine, "torch": torch.__version__, "entries": rows}

    @contextlib.contextmanager
    def recording(row: dict[str, Any]) -> Any:
        try:
            yield
        except Exception:
            row["failure"] = traceback.format_exc(-3)
        print(json.dumps({key: row[key] for key in row if key != "slowest"}), flush=True)
        args.output.write_text(json.dumps(results, indent=1))  # in case the time runs out

    later = []
    with zipfile.ZipFile(archive) as bundle:
        for name in sorted(x for x in bundle.namelist() if x.startswith("entries/")):
            entry = pickle.loads(bundle.read(name))
            if re.search(args.only, entry["name"]):
                rows.append(row := {"name": entry["name"], "kind": entry["kind"], "ok": False})
                with recording(row):
                    if device := _run(entry, row, args):
                        later.append((entry, row, device))
    # Compiling takes far longer than all the rest, so it comes last.
    for entry, row, device in () if args.no_compile else later:
        with recording(row):
            torch.compiler.reset()
            eager, inputs, _ = _peers(entry, device)
            compiled = torch.compile(eager, mode="reduce-overhead" if device == "cuda" else None)
            row["ms"]["torch.compile"] = _milliseconds(
                lambda f=compiled, x=inputs: f(*x), args.seconds, device
            )
    if failed := [row["name"] for row in rows if not row["ok"]]:
        raise SystemExit(f"failed: {', '.join(failed)}")
