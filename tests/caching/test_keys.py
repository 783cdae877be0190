"""Whatever can change a model's results misses the cache, and the log says what it was."""

import collections
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax import op as R
from tvm.s_tir.meta_schedule.database import MemoryDatabase

import tessera_tvm as tessera
from tessera_tvm import numerics, session
from tessera_tvm.base import tuning_records
from tessera_tvm.base.tuning_records import Key, TuningRecord
from tessera_tvm.caching import keys
from tessera_tvm.driver import build
from tessera_tvm.frontends.onnx import registry
from tessera_tvm.runtime.artifact import LEVELS
from tests.caching.kit import X, expected, output_of, overwrite, python, save, weights

EXTERNAL = {"save_as_external_data": True, "location": "net.data"}


def assert_computes(model, *matrices):
    np.testing.assert_allclose(model(X), expected(*matrices), rtol=1e-4, atol=1e-4)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "net.onnx", *weights())


def test_a_file_is_found_by_its_contents(compiled, file, tmp_path, caplog):
    cold = compiled(file)
    assert cold.is_new and "it has not been compiled before" in caplog.text
    cached = compiled(shutil.copy(file, tmp_path / "copy.onnx"))
    assert (
        not cached.is_new and "cache hit" in caplog.text and "CompiledModel copy(" in repr(cached)
    )
    np.testing.assert_array_equal(cached(X), cold(X))
    for level in LEVELS:  # each trace prints its own text here, and `inspect` then shares one
        text = cold._artifact.ir.trace(level)
        assert cached._artifact.ir.trace(level) == text
        assert str(cached.inspect(level)) == str(cold.inspect(level)) == text
    assert "matmul" in str(tessera.graph.explain(cached))
    cached.save(tmp_path / "net.tessera")
    np.testing.assert_array_equal(tessera.load(tmp_path / "net.tessera")(X), cold(X))
    assert not compiled(str(file), entry=session.InferenceSession).is_new
    with pytest.raises(tessera.errors.OptionError, match="example input"):
        compiled(file, (X[:, :5],))


@pytest.mark.parametrize(
    ("options", "name", "reason"),
    [({}, "net.onnx", "the file's contents"), (EXTERNAL, "net.data", "the external data")],
)
def test_one_changed_byte_misses(compiled, tmp_path, caplog, options, name, reason):
    first, second = weights()
    file = save(tmp_path / "net.onnx", first, second, **options)
    assert [compiled(file).is_new for _ in range(2)] == [True, False]
    changed = second.copy()
    changed.view(np.uint8)[7, 3] ^= 0x80  # the sign of one element
    overwrite(tmp_path / name, second[7].tobytes(), changed[7].tobytes())
    model = compiled(file)
    assert model.is_new and f"{reason} changed" in caplog.text
    assert_computes(model, first, changed)


def test_checkpoints_that_share_a_graph_are_both_kept(compiled, tmp_path):
    files = [save(tmp_path / f"{n}/net.onnx", *weights(n), **EXTERNAL) for n in range(2)]
    assert files[0].read_bytes() == files[1].read_bytes()
    for is_new in (True, False):
        for seed, file in enumerate(files):
            model = compiled(file)
            assert model.is_new == is_new
            assert_computes(model, *weights(seed))
    (tmp_path / "0/net.data").unlink()
    with pytest.raises(tessera.errors.ExportError, match="is missing"):
        compiled(files[0])


def test_a_file_that_changes_during_its_compile_is_not_stored(tmp_path, monkeypatch, caplog):
    (first, second), original = weights(), build.assemble
    file = save(tmp_path / "net.onnx", first, second, **EXTERNAL)

    def assemble(lowering):
        overwrite(tmp_path / "net.data", first.tobytes(), second.tobytes())
        return original(lowering)

    with monkeypatch.context() as patch:
        patch.setattr(build, "assemble", assemble)
        tessera.compile(file)
    assert "the external data changed while it was compiled" in caplog.text
    overwrite(tmp_path / "net.data", second.tobytes(), first.tobytes())
    assert_computes(tessera.compile(file), first, second)


def test_options_and_settings_miss(compiled, file, monkeypatch, caplog):
    def misses(reason, **options):
        return compiled(file, **options).is_new and reason in caplog.text

    assert compiled(file, threads=1).is_new
    assert misses("the number of threads changed", threads=2)
    assert misses("the options", guards=False) and misses("the options", disabled_passes=["fuse"])
    assert misses("the target", target="cpu:x86-64-v2")
    with numerics.profile("deterministic"):
        assert misses("the numerics profile")
    with tvm.transform.PassContext(opt_level=1):
        assert misses("the options")
    with tvm.transform.PassContext(disabled_pass=["merge_qkv"]):
        assert misses("a PassContext")
    with tvm.transform.PassContext(required_pass=["fuse"]):
        assert misses("a PassContext")
    with MemoryDatabase():
        assert misses("a MetaSchedule database", threads=1)
    monkeypatch.setenv("TESSERA_LOG_LEVEL", "INFO")
    assert not compiled(file, threads=1, timeout=5).is_new
    with pytest.raises(tessera.errors.OptionError, match="guards"):
        compiled(file, threads=1, guards="false")
    monkeypatch.setenv("TESSERA_DISABLE_FUSION", "1")
    assert misses("the TESSERA_ variables", threads=1)
    tuning_records.save([TuningRecord(Key("matmul", "5x8x8", "float32", "cpu"))])
    assert misses("the tuning records changed", threads=1)
    monkeypatch.setenv("TESSERA_DISABLE_CACHE", "1")
    assert misses("TESSERA_DISABLE_CACHE is set", threads=1)


def test_another_cpu_misses(compiled, file, monkeypatch, caplog):
    assert compiled(file).is_new
    fewer = sorted(keys.cpu_features.supported_sets())[1:]
    monkeypatch.setattr(keys.cpu_features, "supported_sets", lambda: fewer)
    monkeypatch.setattr(keys, "cpu_identity", keys.cpu_identity.__wrapped__)
    assert compiled(file).is_new and "the CPU changed" in caplog.text


def test_a_converter_misses_and_so_does_what_it_reads(compiled, file, monkeypatch):
    assert compiled(file).is_new
    table = {name: list(converters) for name, converters in registry._CONVERTERS.items()}
    monkeypatch.setattr(registry, "_CONVERTERS", defaultdict(list, table))
    functions = [R.abs]
    tessera.converts("Relu")(lambda x: functions[-1](x))
    first, second = weights()
    np.testing.assert_allclose(compiled(file)(X), abs(X @ first) @ second, atol=1e-4)
    functions.append(R.negative)
    np.testing.assert_allclose(compiled(file)(X), -X @ first @ second, atol=1e-4)


def test_a_plugin_of_triage_leaves_files_cached(compiled, file, tmp_path, caplog):
    (tmp_path / "plugin.py").write_text(
        "import tessera_tvm\ntessera_tvm.converts('my::Unused')(lambda x: x)"
    )
    assert tessera.triage(file, plugins=[tmp_path / "plugin.py"], vary=False).ok
    compiled(file)
    assert "is not cached" not in caplog.text and not compiled(file).is_new


def test_a_relax_operator_follows_its_legalization(compiled, caplog):
    name, factors = "relax.cache_test_scale", []
    tvm.ir.register_op_attr(name, "FInferType", lambda call, _: call.args[0].ty)
    tvm.ir.register_op_attr(name, "FPurity", True)
    tvm.ir.register_op_attr(
        name, "FLegalize", lambda _, call: R.multiply(call.args[0], relax.const(factors[-1]))
    )
    blocks, y = relax.BlockBuilder(), relax.Var("x", relax.TensorType(X.shape, "float32"))
    with blocks.function("main", [y]):
        for _ in range(64):
            y = blocks.emit(R.negative(y))
        blocks.emit_func_output(tvm.ir.Call(tvm.ir.Op.get(name), [y]))
    for factor in (2.0, 3.0):
        factors.append(factor)
        np.testing.assert_array_equal(compiled(blocks.get())(X), factor * X)
        assert "an operator's definition from TVM" in caplog.text


def test_a_session_keys_its_fixed_sizes_and_outlives_its_file(compiled, file):
    def made(rows=None):
        options = session.SessionOptions()
        if rows:
            options.add_free_dimension_override_by_name("N", rows)
        return compiled(file, options, entry=session.InferenceSession)

    assert [made(rows).is_new for rows in (None, 3, 4, 3)] == [True, True, True, False]
    fixed = made(3)
    file.unlink()
    assert fixed.get_inputs()[0].shape == fixed.get_outputs()[0].shape == [3, 160]
    np.testing.assert_allclose(fixed.run(None, {"x": X})[0], expected(*weights()), atol=1e-4)


Result = collections.namedtuple("Result", "y")


class Counting(torch.nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.table = torch.nn.Embedding(9, 8)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers)))
        self.register_buffer("calls", torch.zeros(()))
        self.scale = 2.0

    def forward(self, ids):
        self.calls += 1
        return Result(self.layers(self.table(ids)) * self.scale + self.calls)


@pytest.mark.parametrize("is_imported", [False, True])
@torch.no_grad()
def test_a_module_is_found_by_its_trace_or_its_graph(compiled, is_imported):
    net, ids = Counting(24 if is_imported else 1).eval(), torch.arange(5)
    given = {"dynamic_shapes": [{0: torch.export.Dim("n")}]}

    def checked():
        if is_imported:
            model = compiled(tessera.import_model(net, (ids,), **given))
        else:
            model = compiled(net, (ids,), **given)
        for _ in range(2):
            result = model(ids)
            assert isinstance(result, Result)
            torch.testing.assert_close(result, net(ids))
        net.calls.zero_()
        return model

    cold, cached = checked(), checked()
    assert cold.is_new and not cached.is_new
    with pytest.raises(tessera.errors.RuntimeError, match=r"test_keys\.py"):
        cached(ids + 5)
    net.layers[-1].bias.numpy()[0] += 1
    assert checked().is_new
    net.scale = 3.0
    assert checked().is_new


def test_random_numbers_follow_the_seed(compiled):
    def draws(seed):
        torch.manual_seed(seed)
        return compiled(lambda x: x + torch.rand(4), (torch.zeros(4),))(torch.zeros(4)).tolist()

    assert draws(1) == draws(1) != draws(2)


RESTART = """
import sys, numpy as np, tessera_tvm, tessera_tvm.session as ort
session = ort.InferenceSession(sys.argv[1])
x = np.ones((2, 160), np.float32)
y, z = session.run(None, {"x": x})[0], tessera_tvm.compile(sys.argv[2])(x)
assert session.get_outputs()[0].shape == ["N", 160]
print(y.sum(), z.sum(), session.get_modelmeta().description)
print(sorted({"onnx", "torch", "tvm", "tvm_ffi"} & sys.modules.keys()))
"""


def test_a_restart_imports_no_framework(compiled, tmp_path):
    file, x = save(tmp_path / "net.onnx", *weights(), **EXTERNAL), np.ones((2, 160), np.float32)
    made = session.InferenceSession(file)
    made.get_outputs(), made.get_modelmeta()
    program = torch.export.export(torch.nn.Linear(160, 4), (torch.from_numpy(x),))
    torch.export.save(program, tmp_path / "net.pt2")
    sums = made.run(None, {"x": x})[0].sum(), compiled(tmp_path / "net.pt2")(x).sum()
    printed = output_of(python(RESTART, file, tmp_path / "net.pt2"))
    assert printed.splitlines() == [f"{sums[0]!s} {sums[1]!s} two layers", "[]"]


COMMANDS = """
import sys
from tessera_tvm import cli
assert not cli.main(["run", sys.argv[1], "--shape", "3x160"])
assert not cli.main(["compile", sys.argv[1], "--output", sys.argv[2]])
print(sorted({"onnx", "torch", "tvm", "tvm_ffi"} & sys.modules.keys()))
"""


def test_the_commands_run_and_save_a_cached_file_without_the_compiler(file, tmp_path):
    first, second = tmp_path / "first.tessera", tmp_path / "second.tessera"
    tessera.compile(file).save(first)
    assert output_of(python(COMMANDS, file, second)).splitlines()[-1] == "[]"
    assert first.read_bytes() == second.read_bytes()


COLD = """
import sys, time, tessera_tvm
from concurrent.futures import ThreadPoolExecutor

def compile_after(module):
    while module not in sys.modules:
        time.sleep(0.001)
    return tessera_tvm.compile(sys.argv[1])

list(ThreadPoolExecutor(6).map(compile_after, ["sys"] * 3 + ["tvm", "tvm_ffi", "tvm.runtime"]))
print("torch" in sys.modules)
"""


def test_threads_compile_onnx_while_tvm_loads_and_import_no_pytorch(file):
    assert output_of(python(COLD, file)) == "False"


LEGALIZED = """
import sys, tvm, tessera_tvm
from tessera_tvm.base.logging import LOG, logging
LOG.addHandler(logging.StreamHandler(sys.stdout))
LOG.setLevel("INFO")
tessera_tvm.compile(sys.argv[1])
tvm.ir.register_op_attr("relax.tril", "FLegalize", lambda _, call: call.args[0], level=20)
tessera_tvm.compile(sys.argv[1])
"""


def test_a_replaced_legalization_misses_the_cache(file):
    tessera.compile(file)
    log = output_of(python(LEGALIZED, file))
    assert log.count("cache hit") == 1 and "a legalization of your own" in log
