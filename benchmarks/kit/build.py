"""Cross-compile the GPU tests and benchmarks into one file that needs no compiler.

    python -m benchmarks.kit.build --target cuda:sm_90 -o kit.pyz
    python kit.pyz -o results.json  # on the machine with the GPU

A model's large weights are not in the file. The kit generates them from seeds, and holds the
recipes that fold and pack them.
"""

from __future__ import annotations

import argparse
import dataclasses
import pickle
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tessera_tvm as tessera
from benchmarks.cases import CASES, Case
from benchmarks.kit.judge import sampled, seeded
from benchmarks.kit.operators import OPERATORS, Operator
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime import container
from tessera_tvm.tuning.bundle import write_bundle
from tests.gpu import cases

_MOST_BYTES = 64 << 20
_ROOT = Path(__file__).parents[2]
_SOURCES = ("__init__", "cases", "kit/__init__", "kit/judge", "kit/operators", "kit/run")
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 2e-2, "tf32": 5e-3}


def _portable(weight: Weight, seeds: dict[int, Any], done: dict[Weight, Any]) -> Weight | None:
    """Rewrites a weight's recipe to start from seeds. Returns None if it uses no seeded weight."""
    if weight not in done:
        parts = [_portable(operand, seeds, done) for operand in weight.operands]
        make = None if parts else seeds.get(weight.array().ctypes.data)
        if make and make.args[1] == weight.shape:
            done[weight] = Weight(weight.shape, weight.dtype, make)
        elif any(parts):
            pairs = zip(parts, weight.operands, strict=True)
            operands = tuple(part or _literal(operand) for part, operand in pairs)
            done[weight] = dataclasses.replace(weight, operands=operands)
        else:
            done[weight] = None
    return done[weight]


def _literal(weight: Weight) -> Weight:
    return Weight(weight.shape, weight.dtype, partial(np.asarray, np.array(weight.array())))


class Kit:
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.entries: list[dict[str, Any]] = []
        self.files = {
            f"benchmarks/{x}.py": (_ROOT / f"benchmarks/{x}.py").read_bytes() for x in _SOURCES
        }

    def _add(
        self, entry: dict[str, Any], program: Any, seeds: dict[int, Any], **options: Any
    ) -> None:
        lowering = Lowering(program._imported, check_options(**self.options, **options))
        artifact, done = assemble(lowering), {}
        entry["weight_bytes"] = artifact.weights.nbytes
        entry["weights"] = [
            (offset, _portable(weight, seeds, done) or _literal(weight))
            for weight, offset in lowering.code().layout.weights.items()
        ]
        bare = dataclasses.replace(artifact, weights=artifact.weights[:0], ir=lambda level: "")
        with tempfile.TemporaryDirectory() as folder:
            container.write(bare, Path(folder, "model"))
            entry["artifact"] = Path(folder, "model").read_bytes()
        self.files[f"entries/{len(self.entries):03}-{entry['name']}"] = pickle.dumps(entry)
        self.entries.append(entry)
        print("compiled", entry["name"], flush=True)

    def add_test(self, name: str) -> None:
        case = cases.make(name)
        calls = [[list(map(to_numpy, side)) for side in (x, case.expected(x))] for x in case.calls]
        entry = {"name": name, "kind": "test", "calls": calls, "tolerance": case.tolerance}
        program = tessera.import_model(
            case.module, case.calls[0], dynamic_shapes=case.dynamic_shapes
        )
        self._add(entry, program, {}, **case.options)

    def add_operator(self, name: str, operator: Operator) -> None:
        entry = {"name": name, "kind": "operator", "operator": operator}
        entry["tolerance"] = _TOLERANCES[operator.precision or operator.dtype]
        program = tessera.import_model(lambda *xs: operator.apply(*xs), operator.inputs("cpu"))
        self._add(entry, program, {}, precision=operator.precision)

    @torch.no_grad()
    def add_model(self, name: str, case: Case, config: dict[str, Any], dtype: str) -> None:
        torch.manual_seed(0)
        module, inputs = case.from_config(config)
        matrices = [weight for weight in module.parameters() if weight.ndim > 1]
        makers = [partial(seeded, n, tuple(x.shape), dtype) for n, x in enumerate(matrices)]
        for weight, make in zip(matrices, makers, strict=True):
            weight.copy_(torch.from_numpy(make()))
        narrow = getattr(torch, dtype)
        inputs = tuple(x.to(narrow) if x.is_floating_point() else x for x in inputs)
        expected = sampled(module(*(x.float() if x.is_floating_point() else x for x in inputs)))
        module.to(narrow)
        seeds = {x.data_ptr(): make for x, make in zip(matrices, makers, strict=True)}
        entry = {"name": name, "kind": "model", "case": case, "config": config, "dtype": dtype}
        entry |= {"calls": [[list(map(to_numpy, inputs)), [expected.numpy()]]]}
        self._add(
            entry | {"tolerance": _TOLERANCES[dtype]}, tessera.import_model(module, inputs), seeds
        )

    def write(self, path: Path) -> None:
        write_bundle(path, "benchmarks.kit.run", self.files)
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise SystemExit(f"{path} has {size:,} bytes, which is too many to carry: use --only")


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", default="cuda:sm_90")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the entries' names")
    parser.add_argument("-o", "--output", type=Path, default=Path("kit.pyz"))
    args = parser.parse_args()
    kit = Kit({"target": args.target})
    has_tf32 = getattr(check_options(args.target).target, "has_tf32", False)

    def wanted(name: str) -> bool:
        return bool(re.search(args.only, name)) and (has_tf32 or "tf32" not in name)

    for name in filter(wanted, cases.NAMES):
        kit.add_test(name)
    for name in filter(wanted, OPERATORS):
        kit.add_operator(name, OPERATORS[name])
    for dtype in ("float32", "float16"):
        for name, case in CASES.items():
            if wanted(f"{name}-{dtype}"):
                config = transformers.AutoConfig.from_pretrained(case.checkpoint).to_dict()
                kit.add_model(f"{name}-{dtype}", case, config, dtype)
    kit.write(args.output)
    print(f"{args.output}: {args.output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
