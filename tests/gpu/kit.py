"""Small GPU programs for the tests of tools, checks and the runtime."""

import dataclasses
import re

from tvm.relax import const
from tvm.relax import op as R

from tessera_tvm.base.target import resolve
from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.schedules.families.attention import fused_attention
from tests.family_kit import patch_family
from tests.relax_kit import module_of, noise


def matmul(rows=70, depth=200, columns=48, dtype="float16"):
    """Returns a module of one matmul, an input for it, and the expected result."""
    x, w = noise(rows, depth, dtype=dtype), noise(depth, columns, dtype=dtype)
    return module_of(lambda x: R.matmul(x, const(w, dtype)), x), x, x.astype("f8") @ w.astype("f8")


def heavy(dtype="float16"):
    """Returns a module with a matmul, a convolution and an attention of realistic sizes."""

    def run(a, b, image, filters, q):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        convolved = R.nn.conv2d(image, filters, padding=1, **layouts)
        return (
            R.nn.gelu(R.matmul(a, b)),
            convolved,
            fused_attention(q, q, q, scale=0.1, causal=True),
        )

    shapes = (4096, 4096), (4096, 4096), (8, 28, 28, 128), (3, 3, 128, 128), (4, 1024, 16, 64)
    return module_of(run, *((shape, dtype) for shape in shapes))


def force_plan(monkeypatch, name, **fields):
    original = FAMILIES[name].on(resolve("cuda:sm_80", 1))

    def choose(call, target):
        return dataclasses.replace(original.choose(call, target), **fields)

    patch_family(monkeypatch, name, "gpu", choose=choose)


def resources(listing):
    rows = re.findall(r"^// (kernel_\w+): (.*)$", str(listing), re.MULTILINE)
    return {name: {k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", row)} for name, row in rows}
