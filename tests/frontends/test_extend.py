"""`tessera.converts`, and the page that documents it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from tvm import relax

import tessera_tvm as tessera
from tessera_tvm.errors import ModelImportError, OptionError

DOCS = Path(__file__).parents[2] / "docs"


def graph(node):
    imports = '<ir_version: 10, opset_import: ["": 18, "my.domain": 1]>'
    return onnx.parser.parse_model(f"{imports} g (float[4] x) => (float[4] y) {{y = {node}(x)}}")


def custom_op(name):
    @torch.library.custom_op(f"tessera_test::{name}", mutates_args=())
    def triple(x: torch.Tensor, shift: int = 0) -> torch.Tensor:
        return 3 * x + shift

    triple.register_fake(lambda x, shift=0: torch.empty_like(x))
    return triple


def test_the_documented_converter_serves_both_front_ends(tmp_path):
    example = re.search(r"```python\n(.*?)```", (DOCS / "operators.md").read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"))
    x = np.linspace(-2, 2, 4, dtype=np.float32)
    model = tessera.compile(graph("my.domain.ScaledTanh<scale=3.0>"))
    np.testing.assert_allclose(model(x), 3 * np.tanh(x), rtol=1e-6)
    with pytest.raises(ModelImportError, match="with a scale of 0"):
        tessera.import_model(graph("my.domain.ScaledTanh<scale=0.0>"))


def test_an_argument_that_the_converter_does_not_take_is_refused():
    triple, x = custom_op("triple"), torch.randn(4)
    tessera.converts("tessera_test::triple")(lambda x: x * relax.const(3, "float32"))
    torch.testing.assert_close(tessera.compile(lambda x: triple(x), (x,))(x), 3 * x)
    with pytest.raises(ModelImportError, match="shift=1"):
        tessera.import_model(lambda x: triple(x, 1), x)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x: relax.op.sum(x), r"gave float32\[\] where PyTorch has float32\[4\]"),
        (lambda x: relax.op.astype(x, "int32"), r"gave int32\[4\]"),
        (lambda x: None, "returned nothing"),
    ],
)
def test_a_wrong_converter_is_caught_at_its_line(convert, message):
    triple = custom_op(f"wrong_{id(convert)}")
    tessera.converts(triple)(convert)
    with pytest.raises(ModelImportError, match=message) as caught:
        tessera.import_model(lambda x: triple(x), torch.randn(4))
    assert "triple(x)" in caught.value.location.source


@pytest.mark.parametrize("operators", [(), ("",), (print,), (torch.sin,)])
def test_what_is_not_an_operator_is_refused(operators):
    with pytest.raises(OptionError, match="operator"):
        tessera.converts(*operators)


@pytest.mark.slow
def test_an_onnx_converter_does_not_load_the_pytorch_front_end():
    script = (
        "import sys, tessera_tvm as tessera; tessera.converts('my.domain::Same')(lambda x: x);"
        "sys.exit('tessera_tvm.frontends.torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_table_of_operators_is_current():
    subprocess.run([sys.executable, DOCS / "list_operators.py", "--check"], check=True)


def test_a_converter_registered_before_the_first_import_replaces_the_built_in_one():
    script = (
        "import tessera_tvm as tessera; mine = tessera.converts('Relu')(lambda x: x);"
        "from tessera_tvm.frontends.onnx import converters;"
        "assert converters.find('', 'Relu', 21).function is mine"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
