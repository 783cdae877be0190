"""The `tessera` command, from its arguments to what it prints and writes."""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tessera_tvm.cli import ir_main, main
from tessera_tvm.verify.model_under_test import ModelUnderTest
from tests.system_tools import require

ONNX_TEXT = """
<ir_version: 10, opset_import: ["": 18]>
lookup (int64[batch, length] ids, float[batch, length] x) => (float[batch, length] y, float s)
<float[3] table = {1, 2, 4}> {
    found = Gather(table, ids)
    y = Mul(found, x)
    s = ReduceSum<keepdims=0>(y)
}
"""

PYTHON_TEXT = """
import torch
print("loading")

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

def with_inputs():
    return Net(), (torch.ones(2, 4),)

def scale(x, *, factor):
    return {"scaled": x * factor}

def minus(a, b):
    return a - b

def nested():
    return lambda batch: batch["a"][0] - batch["b"], ({"a": [torch.ones(1)], "b": torch.ones(1)},)

def two_faced(x):
    return x + (1.0 if torch.compiler.is_exporting() else 2.0)

def broken():
    raise KeyError("no checkpoint")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    onnx.save(onnx.parser.parse_model(ONNX_TEXT), folder / "lookup.onnx")
    (folder / "net.py").write_text(PYTHON_TEXT)
    np.save(folder / "far.npy", np.array([[7]]))
    with contextlib.chdir(folder):
        assert main(["compile", "lookup.onnx"]) == 0
    return folder


@pytest.fixture
def tessera(folder, monkeypatch, capsys):
    """Runs a command with --json, checks its status, and returns what it printed."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, status=0):
        capsys.readouterr()
        actual = main([*command.split(), "--json"])
        facts = json.loads(capsys.readouterr().out)
        assert (actual, facts["ok"]) == (status, status == 0), facts
        return facts

    return run


@pytest.mark.parametrize("example", ["resnet18", "bert"])
@pytest.mark.slow
def test_one_command_compiles_checks_and_times_an_example(capsys, example):
    assert main(["bench", f"example:{example}", "--verify", "--profile", "--seconds", "0"]) == 0
    printed = capsys.readouterr().out
    for part in ("compiled", "against PyTorch", "ms median", "slowest"):
        assert part in printed


def test_files_in_and_out(tessera):
    ids, x = np.array([[2, 0, 1]]), np.array([[1, 2, 3]], np.float32)
    np.savez("both.npz", x=x, ids=ids)
    np.save("ids.npy", ids)
    np.save("x.npy", x)
    for inputs in ("-i both.npz", "-i ids.npy -i x.npy", "-i x.npy -i ids=ids.npy"):
        tessera(f"run lookup.tessera {inputs} -o out.npz")
        with np.load("out.npz") as saved:
            assert {k: v.tolist() for k, v in saved.items()} == {"y": [[4, 2, 6]], "s": 12}
        os.remove("out.npz")


@pytest.mark.parametrize("legacy", [False, True])
def test_inputs_that_torch_saved(tessera, legacy):
    ids, x = torch.tensor([[2, 0, 1]]), torch.tensor([[1.0, 2, 3]], requires_grad=True)
    os.makedirs("epoch=3", exist_ok=True)
    for name, value in {"dict": {"x": x, "ids": ids}, "tuple": (ids, x), "i": ids, "x": x}.items():
        torch.save(value, f"epoch=3/{name}.pt", _use_new_zipfile_serialization=not legacy)
    for inputs in ("epoch=3/dict.pt", "epoch=3/tuple.pt", "epoch=3/x.pt -i ids=epoch=3/i.pt"):
        assert tessera(f"run lookup.tessera -i {inputs}")["outputs"][1]["max"] == 12


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_an_input_file_runs_no_code_and_is_named_if_it_is_no_input(tessera):
    torch.save({"x": MakesFolder()}, "code.pt")
    torch.save({"x": "text"}, "text.pt")
    torch.save(torch.eye(2).to_sparse(), "sparse.pt")
    Path("lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    said = {"code": "could run code", "text": "x is a str", "sparse": "sparse", "lfs": "Git LFS"}
    for name, words in said.items():
        assert words in tessera(f"run lookup.tessera -i {name}.pt", 2)["error"]["message"]
    assert not Path("made").exists()


def test_nested_and_partly_named_inputs_reach_their_parameters(tessera):
    torch.save({"b": torch.tensor([1.0]), "a": [torch.tensor([5.0])]}, "batch.pt")
    assert tessera("run net.py:nested -i batch=batch.pt")["outputs"][0]["max"] == 4
    np.save("one.npy", np.float32([1]))
    np.save("five.npy", np.float32([5]))
    assert tessera("run net.py:minus -i b=one.npy -i five.npy")["outputs"][0]["max"] == 4


def test_one_shape_decides_the_others(tessera):
    facts = tessera("bench lookup.tessera --shape ids=3x50 --seconds 0 --threads 1")
    assert [array["shape"] for array in facts["inputs"]] == [[3, 50], [3, 50]]
    assert facts["latency"]["threads"] == 1


@pytest.mark.parametrize("reference", ["ONNX Runtime", "ONNX's reference evaluator"])
def test_verify_onnx(tessera, monkeypatch, reference):
    if reference != "ONNX Runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert tessera("run lookup.onnx --verify -O 0")["verified"]["reference"] == reference


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("net.py:Net --shape 5x4", [5, 3]),
        ("net.py:with_inputs", [2, 3]),
        ("net.py:scale --shape x=2:int64 --shape factor=2", [2]),
    ],
)
def test_python_sources(tessera, model, shape):
    assert tessera(f"run {model} --verify -o y.npy")["verified"]["error"] < 1e-5
    assert list(np.load("y.npy").shape) == shape


def test_a_model_is_exported_again_only_to_verify_it(tessera, monkeypatch):
    monkeypatch.setattr(ModelUnderTest, "exported", property(lambda _: pytest.fail("exported")))
    tessera("run net.py:with_inputs")


def test_an_exported_program(tessera):
    torch.export.save(torch.export.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),)), "net.pt2")
    assert tessera("compile net.pt2 --verify")["verified"]["reference"] == "PyTorch"
    assert tessera("run net.tessera")["outputs"][0]["shape"] == [2, 3]


def test_a_wrong_answer_fails_and_saves_nothing(tessera):
    facts = tessera("compile net.py:two_faced --shape 3 --verify -o wrong.tessera", status=1)
    assert facts["error"]["code"] == "E_VERIFY_MISMATCH"
    assert not Path("wrong.tessera").exists()


@pytest.mark.parametrize("model", ["lookup.onnx", "lookup.tessera"])
def test_ir(tessera, model):
    assert "take" in tessera(f"ir {model}")["text"]
    assert "define" in tessera(f"ir {model} --level target")["text"]


def test_ir_by_its_other_name(tessera, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "argv", ["tessera-mlir", "lookup.onnx", "--emit=tile-ir", "--debug"])
    with caplog.at_level("WARNING", "tessera_tvm"):
        caplog.handler.setLevel(0)
        assert ir_main() == 0
    assert "@T." in capsys.readouterr().out and "emit_kernels" in caplog.text


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("run missing.onnx", 1, "missing.onnx"),
        ("run missing.tessera", 1, "No such file"),
        ("run example:nothing", 2, "no example:nothing"),
        ("run net.py", 1, "nothing named 'model'"),
        ("run net.py:Net", 2, "needs example inputs"),
        ("run net.py:broken", 1, "KeyError: 'no checkpoint'"),
        ("run lookup.onnx --disable-pass nonsense", 2, "nonsense"),
        ("run lookup.tessera --verify", 2, "needs the model's source"),
        ("run lookup.tessera --shape 2by3", 2, "cannot read the shape"),
        ("run lookup.tessera --shape z=2", 1, "no input named 'z'"),
        ("run lookup.tessera --shape 2", 1, "'ids' must have shape [batch, length]"),
        ("run lookup.tessera -i net.py", 2, "not a .npy, .npz or .pt file"),
        ("run lookup.tessera -i far.npy", 1, "index 7"),
        ("run lookup.tessera -o two.npy", 2, "cannot save 2 outputs"),
        ("compile lookup.onnx -o lookup.onnx", 2, "would replace the model"),
        ("compile lookup.onnx -o nowhere/m.tessera", 2, "no folder nowhere"),
        ("bench lookup.tessera --seconds nan", 2, "must be finite"),
        ("compile net.py:Net --shape 2x4 -o net.py", 2, "would replace the model"),
        ("run lookup.tessera -i ids=far.npy -o far.npy", 2, "would replace an input"),
        ("run lookup.tessera -i ids=a=b/gone.npy", 2, "input a=b/gone.npy: No such file"),
        ("run lookup.onnx --tolerance 1", 2, "--tolerance has no effect without --verify"),
        ("run lookup.tessera --trace", 2, "unrecognized arguments"),
        ("run lookup.tessera -O 2", 2, "--opt-level has no effect"),
        ("compile lookup.onnx --shape ids=1x8", 2, "--shape has no effect"),
        ("compile lookup.onnx --timeout 3", 2, "--timeout has no effect"),
        ("ir net.py:with_inputs --shape 5x4", 2, "--shape has no effect"),
        ("ir lookup.onnx --risks --no-guards", 2, "--no-guards has no effect"),
        ("ir lookup.onnx --html a.html --level tile", 2, "--level has no effect"),
        ("tune lookup.onnx --dry-run -o m.tessera", 2, "--output has no effect"),
        ("triage . --components", 2, "--components has no effect"),
        ("prof lookup.tessera --trace a.json -o a.json", 2, "name one file"),
        ("frobnicate", 2, "invalid choice"),
    ],
)
def test_failures_are_explained(tessera, command, status, message):
    assert message in tessera(command, status)["error"]["message"]


def test_a_repeated_target_makes_one_artifact(tessera):
    require("aarch64")
    targets = "--target cpu:aarch64 --target cpu:x86-64"
    facts = tessera(f"compile lookup.onnx {targets} --verify -o both.tessera")
    assert sorted(facts["targets"]) == ["cpu:aarch64", "cpu:x86-64"]
    assert tessera("run both.tessera")["outputs"] == facts["outputs"]
    for command in ("ir", "triage"):
        assert "several" in tessera(f"{command} lookup.onnx {targets}", 2)["error"]["message"]


def test_the_cpp_header_can_be_found(tessera):
    assert {"tessera.h", "TesseraConfig.cmake"} <= set(os.listdir(tessera("include")["path"]))
