"""Rewrites the tables of operators in operators.md. With --check, fails if they are out of date."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tessera_tvm.frontends.onnx import converters, registry
from tessera_tvm.frontends.torch import complex, decompose, table
from tessera_tvm.frontends.torch.importer import control_flow

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- Written by docs/list_operators.py from here on. -->\n"


def _rows(heading: str, groups: dict[str, Iterable[str]]) -> list[str]:
    rows = [f"| {heading} | Operators |", "|---|---|"]
    for group, names in groups.items():
        rows.append(f"| {group} | {', '.join(f'`{name}`' for name in sorted(set(names)))} |")
    return rows


def _aten(operators: Iterable[object]) -> list[str]:
    return [str(op).split(".")[1] for op in operators if str(op).startswith("aten.")]


def tables() -> str:
    pytorch = {
        "Own converter": _aten(table.CONVERTERS),
        "Own decomposition": _aten(decompose.DECOMPOSITIONS),
        "On complex tensors": _aten(complex.ON_PARTS),
        "Control flow": [op.name() for op in control_flow.CONTROL],
        "Other libraries": table.BY_NAME,
    }
    converters.import_all()
    domains = defaultdict(list)
    for qualified in registry.registered():
        domain, _, name = qualified.rpartition("::")
        domains[domain or "ai.onnx"].append(name)
    onnx = _rows("Domain", dict(sorted(domains.items())))
    return "\n".join(["", "### PyTorch", "", *_rows("How", pytorch), "", "### ONNX", "", *onnx, ""])


if __name__ == "__main__":
    text = PAGE.read_text()
    current = text.partition(MARK)[0] + MARK + tables()
    if "--check" not in sys.argv:
        PAGE.write_text(current)
    elif text != current:
        sys.exit("docs/operators.md is out of date: run python docs/list_operators.py")
