"""Writes the sample of each format version that has none. Never make an old sample again."""

from pathlib import Path

import onnx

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

if __name__ == "__main__":
    for version, options in OPTIONS.items():
        if not (path := Path(__file__).with_name(f"version{version}.tessera")).exists():
            tessera.compile(onnx.parser.parse_model(MODEL), threads=2, **options).save(path)
