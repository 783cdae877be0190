import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm.cli import main
from tessera_tvm.errors import ArtifactError, OptionError
from tests.explorer.kit import WIDE, example

X = torch.ones(8, 32)


@pytest.fixture
def session(model):
    with tessera.profile.session("three") as recorded:
        model(X)
        model(X)
        (other := threading.Thread(target=model, args=(X,))).start()
        other.join()
    model(X)
    return recorded


def test_a_session_counts_calls_flops_and_bytes(session):
    (run,) = session.runs
    assert run.calls == 3
    assert 0 < sum(row.seconds for row in run.rows) <= run.seconds
    assert all("kit.py" in row.where for row in run.rows)
    up = next(row for name, row in run.by_kernel().items() if "gelu" in name)
    assert up.visits == 4
    assert up.flops == 4 * (2 * 8 * 32 * WIDE + 2 * 8 * WIDE)
    assert up.bytes == 4 * 4 * (8 * 32 + 32 * WIDE + WIDE + 8 * WIDE)
    assert run.by_module()["blocks.*.up"].flops == up.flops


def test_a_report_has_the_metrics_that_were_asked_for(session, capsys):
    report = session.report("flops")
    assert capsys.readouterr().out == f"{report}\n"
    assert "of peak" in report and "of bandwidth" not in report
    with pytest.raises(OptionError, match="no metric 'watts'"):
        session.report(["watts"])
    plot = ElementTree.fromstring(session.roofline()._repr_html_())
    assert len(plot.findall("{*}circle")) == len(session.runs[0].by_kernel())


def test_the_profiler_reports_once_as_it_ends(model, capsys):
    with tessera.profiler.session("step"):
        model(X)
    assert capsys.readouterr().out.count("Profile step") == 1


def test_symbolic_sizes_are_profiled_apart():
    net = torch.nn.Linear(16, 32, bias=False).eval()
    model = tessera.compile(
        net, (X[:, :16],), dynamic_shapes=[{0: torch.export.Dim("n")}], threads=1
    )
    with tessera.profile.session() as session:
        model(torch.ones(3, 16)), model(torch.ones(5, 16))
    assert {run.rows[0].flops for run in session.runs} == {3 * 1024, 5 * 1024}


def test_a_trace_nests_kernels_in_their_calls(model, session, tmp_path):
    session.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls, kernels = ([x for x in events if x.get("cat") == kind] for kind in ("call", "kernel"))
    assert len(calls) == 3 and len(kernels) == 3 * len(session.runs[0].rows)
    for x in kernels:
        assert any(c["ts"] <= x["ts"] <= x["ts"] + x["dur"] <= c["ts"] + c["dur"] for c in calls)


def test_the_variable_traces_a_whole_process(model, tmp_path):
    model.save(tmp_path / "net.tessera")
    command = [sys.executable, "-m", "tessera_tvm", "run", tmp_path / "net.tessera"]
    subprocess.run(
        command, env=os.environ | {"TESSERA_PROF_TRACE": tmp_path / "t.json"}, check=True
    )
    assert "softmax" in (tmp_path / "t.json").read_text()


def test_profiles_are_saved_and_compared(session, tmp_path):
    session.save(path := tmp_path / "profile.json")
    assert tessera.profile.load(path).runs == session.runs
    assert "(1.00x the speed)" in session.compare(path)
    for text in ("{", "[]", path.read_text().replace('"version": 1', '"version": 2')):
        path.write_text(text)
        with pytest.raises(ArtifactError, match="not a profile"):
            tessera.profile.load(path)


def test_a_profile_of_version_1_opens():
    (run,) = tessera.profile.load(Path(__file__).with_name("profile-v1.json")).runs
    assert (run.calls, run.rows[0].flops) == (2, 1024)


def test_the_command(model, tmp_path, capsys):
    model.save(source := str(tmp_path / "net.tessera"))
    saved, trace = str(tmp_path / "p.json"), tmp_path / "t.json"
    assert main(["prof", source, "--seconds", "0", "-o", saved, "--trace", str(trace)]) == 0
    assert "By module" in capsys.readouterr().out and "traceEvents" in trace.read_text()
    assert main(["prof", source, "--seconds", "0", "--compare", saved, "--json"]) == 0
    assert "the speed" in json.loads(capsys.readouterr().out)["text"]
    assert main(["prof", source, "--metrics", "watts"]) == 2


def test_the_command_dumps_a_model_that_fails(tmp_path):
    (source := tmp_path / "net.py").write_text("def model(x):\n    return x[(x + 99).long()]\n")
    assert main(["prof", str(source), "--shape", "4", "--crash-dump", str(tmp_path / "dump")]) == 13
    assert tessera.triage(tmp_path / "dump").code == "E_ILLEGAL_ADDRESS"


def test_two_builds_are_compared(model):
    plain = tessera.compile(*example(), opt_level=1, threads=1)
    both = tessera.compare(plain, model)
    assert "the speed" in both and "gelu" in both
    assert any(x[0] == "+" and "packed_matmul" in x for x in str(both.diff()).splitlines())
    assert str(tessera.compare(model, model, measure=False).diff("tile")) == ""
    assert "Not measured" in tessera.compare(
        model, tessera.compile(*example(), target="cuda:sm_90")
    )
