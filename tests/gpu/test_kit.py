import json
import subprocess
import sys
import zipfile

import pytest

from benchmarks.cases import Case
from benchmarks.kit import build
from benchmarks.kit.operators import Operator

WITHOUT_A_COMPILER = """
import runpy, sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert ".pyz" in sys.modules["tessera_tvm"].__file__
"""
BERT = {"model_type": "bert", "hidden_size": 160, "intermediate_size": 320, "vocab_size": 4000}
BERT |= {"num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    "options",
    [pytest.param({"target": "cpu"}, marks=pytest.mark.slow), {"target": "cuda", "emulate": True}],
)
@pytest.mark.extended
def test_a_kit_runs_without_the_compiler(options, tmp_path):
    kit = build.Kit(options)
    kit.add_test("rows")
    kit.add_operator("small", Operator("matmul", ((9, 20), (20, 7)), "float16"))
    kit.add_model("bert", Case("", "AutoModel", (1, 8)), BERT, "float32")
    kit.write(tmp_path / "kit.pyz")
    with zipfile.ZipFile(tmp_path / "kit.pyz") as bundle:  # the model has 3.7 MB of weights
        assert sum(x.file_size for x in bundle.infolist() if "bert" in x.filename) < 1 << 20

    command = [sys.executable, "-c", WITHOUT_A_COMPILER, "kit.pyz", "-o", "out.json"]
    command += ["--seconds", "0", "--no-compile"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["ok"] for row in results["entries"]] == [True] * 3
    assert set(results["entries"][2]["ms"]) == {"tessera", "eager"}
