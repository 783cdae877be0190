"""Writes the sample of each format version that has none. Never make an old sample again."""

from pathlib import Path

import onnx
import torch

import tessera_tvm as tessera

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
sample (int64[n] ids) => (float[n] y, int64[1, ?] places)
<float[3] table = {0, 2, 4}> {
    [lookup] y = Gather(table, ids)
    [search] places = NonZero(y)
}
"""
OPTIONS = {
    1: {"target": "cpu:x86-64"},
    2: {"target": "cuda:sm_80", "emulate": True},
    3: {"target": ["cpu:x86-64", "cpu:x86-64-v3", "cpu:aarch64"]},
}
# Version 4 is for state that grows, an argument that is updated and a layout that is required.
MODULE = """
class Sample(torch.nn.Module):
    past = torch.tensor([7])

    def forward(self, ids, memory):
        self.past = torch.cat([self.past, ids.contiguous().add_(1)])
        memory["total"] = memory["total"] + ids.sum()
        return self.past * 2
"""


def compiled(version):
    if version in OPTIONS:
        return tessera.compile(onnx.parser.parse_model(MODEL), threads=2, **OPTIONS[version])
    exec(compile(MODULE, "sample", "exec"), names := {"torch": torch})
    inputs, shapes = (
        (torch.arange(3), {"total": torch.tensor(0)}),
        {"ids": {0: torch.export.Dim("n")}},
    )
    return tessera.compile(names["Sample"](), inputs, dynamic_shapes=shapes, target="cpu:x86-64")


if __name__ == "__main__":
    for version in (*OPTIONS, 4):
        if not (path := Path(__file__).with_name(f"version{version}.tessera")).exists():
            compiled(version).save(path)
