"""A dump replays with the user's passes and converters, wherever they were defined."""

import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
import tvm
from tvm import relax

import tessera_tvm as tessera
from tests.debug import faults
from tests.debug.faults import X

pytestmark = pytest.mark.usefixtures("converters_are_restored")

PASSES = """
import functools, tvm
from tvm import relax
from kit.texts import fail

@relax.transform.function_pass(opt_level=0, name="Decorated")
def decorated(function, module, context):
    fail("decorated")

@relax.transform.function_pass(opt_level=0)
class Configured:
    def __init__(self, text):
        self.text = text
    def transform_function(self, function, module, context):
        fail(self.text)

@relax.expr_functor.mutator
class Mutator(relax.PyExprMutator):
    def visit_call_(self, call):
        import lazy
        fail(lazy.TEXT + self.text)

def factory(text):
    def run(function, module, context):
        mutator = Mutator(module)
        mutator.text = text
        return mutator.visit_expr(function)
    return relax.transform.function_pass(run, opt_level=0, name="Made")

def plain(module, context, text):
    fail(text)

bound = lambda: tvm.transform.module_pass(functools.partial(plain, text="bound"), 0, "Bound")
native = relax.transform.LegalizeOps(enable_warning=True)
sequence = tvm.transform.Sequential([native, Configured("member")])

def convert(x):
    fail("converter")
"""
SCRIPT = """
import torch, tessera_tvm as tessera
{definitions}
open("runs", "a").write("x")
reports = dict()
for name, extra in [
    ("decorated", decorated), ("argument", Configured("argument")), ("lazy made", factory(" made")),
    ("bound", bound()), ("member", sequence),
]:
    reports[name] = tessera.triage(torch.tanh, (torch.ones(2),), extra_passes=[extra], dump=name)
tessera.converts("aten::tanh")(convert)
reports["converter"] = tessera.triage(torch.tanh, (torch.ones(2),), dump="converter")
"""
MODULES = "mine", "lazy", "kit", "kit.texts"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "kit").mkdir(parents=True)
    (folder / "kit/__init__.py").write_text("")
    (folder / "kit/texts.py").write_text("def fail(text):\n    raise KeyError(text)\n")
    (folder / "lazy.py").write_text("TEXT = 'lazy'")
    (folder / "mine.py").write_text(PASSES)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    forget_modules()


def forget_modules():
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "definitions",
    ["from mine import *", pytest.param(PASSES, marks=pytest.mark.extended)],
    ids=["module", "script"],
)
def test_every_kind_of_pass_replays_without_the_script(definitions, project, tmp_path, monkeypatch):
    (project / "script.py").write_text(SCRIPT.format(definitions=definitions))
    reports = runpy.run_path("script.py", run_name="__main__")["reports"]
    for name in reports:
        shutil.move(project / name, tmp_path)
    monkeypatch.chdir("/")
    shutil.rmtree(project)
    forget_modules()
    tessera.converts("aten::tanh")(relax.op.tanh)
    for name, report in reports.items():
        again = tessera.triage(tmp_path / name)
        assert f"KeyError: '{name}'" in again.message and again.same_failure(report), report
        assert again.location.source == "raise KeyError(text)"
    assert not list(tmp_path.rglob("script.py")) and not set(MODULES) & set(sys.modules)


def test_a_dump_uses_its_own_copy_of_a_module_that_has_changed(project):
    import mine

    tessera.triage(torch.tanh, (X,), extra_passes=[mine.decorated], dump="dump")
    (project / "dump/modules/kit/texts.py").write_text("def fail(text):\n    raise KeyError('new')")
    assert "'new'" in tessera.triage("dump").message and sys.modules["mine"] is mine


def test_a_dump_lists_its_copies_and_leaves_the_environment_out(project, monkeypatch):
    monkeypatch.setenv("PRIVATE", "made-up-token")
    (project / "lazy.py").write_text("this is not Python")
    (project / "script.py").write_text(
        "import torch, tvm, tessera_tvm as tessera\n"
        "from os import environ\n"
        "def run(module, _):\n"
        "    environ['ABSENT']\n"
        "    import lazy\n"
        "extra = tvm.transform.module_pass(run, 0)\n"
        "report = tessera.triage(torch.tanh, (torch.ones(2),), extra_passes=[extra], dump='dump')"
    )
    report = runpy.run_path("script.py", run_name="__main__")["report"]
    assert "copies of your files lazy.py" in repr(report)
    assert not any(b"made-up-token" in x.read_bytes() for x in (project / "dump").glob("*.*"))
    assert tessera.triage("dump").same_failure(report)


def test_a_pass_that_cannot_be_saved_says_so(tmp_path):
    values = (x for x in ())
    extra = faults.user_pass(lambda _: next(values))
    report = tessera.triage(torch.tanh, (X,), extra_passes=[extra], dump=tmp_path / "dump")
    assert "cannot replay without a --plugin: the pass Mine" in repr(report)
    with pytest.raises(tessera.errors.OptionError, match=r"cannot replay.*generator"):
        tessera.triage(tmp_path / "dump")
    assert tessera.triage(tmp_path / "dump", extra_passes=[extra]).same_failure(report)


def test_a_dump_made_under_a_pass_context_replays_without_it(tmp_path):
    extra = tvm.transform.module_pass(lambda module, _: 1 / 0, 2, "Mine")
    with tvm.transform.PassContext(opt_level=0, required_pass=["Mine"]):
        report = tessera.triage(torch.tanh, (X,), extra_passes=[extra], dump=tmp_path / "dump")
    again = tessera.triage(tmp_path / "dump")
    assert again.pass_name == "Mine" and again.same_failure(report)
    assert again.options["opt_level"] == 0


def test_bytecode_of_another_python_is_refused(tmp_path):
    extra = tvm.transform.module_pass(lambda module, _: 1 / 0, 0, "Mine")
    tessera.triage(torch.tanh, (X,), extra_passes=[extra], dump=tmp_path / "dump")
    manifest = json.loads((tmp_path / "dump/code.json").read_text())
    manifest["passes"][0]["python"] = "3.2"
    (tmp_path / "dump/code.json").write_text(json.dumps(manifest))
    with pytest.raises(tessera.errors.OptionError, match=r"bytecode of Python 3\.2"):
        tessera.triage(tmp_path / "dump")


def test_a_dump_from_before_code_was_saved_finds_its_pass_in_its_plugin(project):
    (project / "old.py").write_text(
        "import tvm\nextra_passes = [tvm.transform.module_pass(lambda m, _: 1 / 0, 0, 'Old')]"
    )
    report = tessera.triage(torch.tanh, (X,), plugins=["old.py"], dump="dump")
    (project / "dump/code.json").unlink()
    assert tessera.triage("dump").same_failure(report)


OPERATOR = """
import torch, tessera_tvm as tessera

@torch.library.custom_op("dumped::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(torch.empty_like)
tessera.converts(twice)(lambda x: x + x + x)
"""


@pytest.mark.slow
@pytest.mark.parametrize("definitions", ["from lazy import *", OPERATOR], ids=["module", "script"])
def test_a_custom_operator_and_its_converter_replay_alone(definitions, project, tmp_path):
    (project / "lazy.py").write_text(OPERATOR)
    work = "tessera.minimize(lambda x: twice(x.relu()), (torch.ones(3),)).save('../repro')"
    subprocess.run([sys.executable, "-c", f"{definitions}\n{work}"], check=True)
    script = tmp_path / "repro/repro.py"
    done = subprocess.run([sys.executable, script], cwd="/", text=True, capture_output=True)
    assert done.returncode == 1 and "E_VERIFY_MISMATCH" in done.stdout, done.stdout + done.stderr
