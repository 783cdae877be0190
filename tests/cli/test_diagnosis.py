import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tessera_tvm.cli import main
from tessera_tvm.debug import doctor

MODELS = """
import torch

example_inputs = (torch.linspace(-1, 1, 8),)
good = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh())

def branching(x):
    return x if x.sum() > 0 else -x

def sensitive(x):
    return torch.maximum(x.log(), x.cos()) * 2
"""
STOCK = "from tvm import relax\nextra_passes = [relax.transform.LegalizeOps()]\n"


@pytest.fixture
def tessera(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(MODELS), Path("stock.py").write_text(STOCK)

    def call(command):
        status = main([*command.split(), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("nets.py:good", 0),
        ("nets.py:good --components", 0),
        ("nets.py:branching", 10),
        ("nets.py:sensitive --plugin stock.py", 14),
        ("nets.py:branching --git-bisect", 1),
        ("nets.py:branching --git-bisect verify", 125),
        ("nets.py:sensitive --plugin stock.py --git-bisect compile", 0),
        ("missing.onnx --git-bisect", 125),
        ("nets.py:good -O 9", 2),
    ],
)
def test_exit_status(tessera, command, status):
    assert tessera(f"triage {command}")[0] == status


def test_from_a_failure_to_a_workaround_and_a_small_model(tessera):
    tessera("triage nets.py:sensitive --plugin stock.py --dump dump -o report.md -o junit.xml")
    assert "torch.maximum(" in Path("report.md").read_text()
    assert 'failures="1"' in Path("junit.xml").read_text()
    _, found = tessera("bisect dump")
    assert (found["culprit"], found["workaround"]) == ("LegalizeOps", {"extra_passes": []})
    _, small = tessera("reduce dump -o small")
    assert [op["kind"] for op in small["operators"]] == ["aten.maximum"]
    assert tessera("triage small")[0] == 14


@pytest.mark.extended
def test_doctor_names_what_is_broken(tessera, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    status, facts = tessera("doctor")
    broken = [check["name"] for check in facts["checks"] if check["severity"] == "ERROR"]
    assert (status, broken) == (1, ["C compiler", "a small model"])


def test_doctor_survives_a_library_that_crashes(monkeypatch, tmp_path):
    (tmp_path / "tvm.py").write_text("import os; os.abort()")
    (tmp_path / "torch.py").write_text("raise ImportError('no libtorch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(
        doctor.metadata, "requires", lambda _: ["numpy>=99", "rich>=9", "onnx==0.*"]
    )
    checks = {check.name: check for check in doctor.run_checks()}
    broken = [name for name, check in checks.items() if check.severity.name == "ERROR"]
    assert broken == ["numpy", "onnx", "TVM's LLVM", "a small model"]
    assert "status -6" in checks["TVM's LLVM"].message
    assert checks["a small model"].message == "no libtorch"


@pytest.mark.slow
def test_the_example_script(tessera):
    script = Path(__file__).parents[2] / "examples" / "bisect_opt_levels.py"
    done = subprocess.run([sys.executable, script], text=True, capture_output=True)
    assert "culprit    FastGelu" in done.stdout and "works again" in done.stdout, done.stderr


def test_verifying_on_samples_and_made_up_inputs(tessera):
    Path("net.py").write_text("import torch\nmodel = torch.nn.Embedding(1000, 2)")
    np.save("ids.npy", np.array([5, 999])), np.save("bad.npy", np.array([5, 1000]))
    command = "run net.py --shape 2:int64 --verify --no-vary --sample"
    _, facts = tessera(f"{command} ids.npy")
    assert facts["inputs"][0]["made_up"]
    assert facts["verified"]["samples"] == ["made up", "made up", "given sample 2"]
    assert tessera(f"{command} bad.npy")[1]["error"]["code"] == "E_ILLEGAL_ADDRESS"
    assert tessera("run net.py --sample ids.npy")[1]["error"]["where"] == "--sample"
