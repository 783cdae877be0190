"""`InferenceSession` against ONNX Runtime's own, and the ONNX backend."""

import json
import pickle
import queue
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

from tessera_tvm import errors, numerics, onnx_backend, session

MODEL = parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18], producer_name: "maker", metadata_props: ["a": "b"]>
    net (float[N, 2] x, float[2] w, int64[N] "ids:0", float16[?] h)
        => (float[?, ?] y, double[M] z, float[] both, float16[-1] same)
    <float[2] w = {1, 2}>
    {
        y = Add(x, w)
        z = Cast<to = 11>("ids:0")
        both = Concat<axis = 0>(x, y)
        same = Identity(h)
    }
""")
FEED = {"x": np.ones((3, 2), np.float32), "ids:0": np.arange(3), "h": np.ones(1, np.float16)}


def both(source, **arguments):
    return session.InferenceSession(source, **arguments), onnxruntime.InferenceSession(source)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) is list
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return both(MODEL.SerializeToString(), providers=session.get_available_providers())


def test_descriptions(sessions):
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in sessions)
        assert ours == theirs
    ours, theirs = (x.get_modelmeta() for x in sessions)
    assert vars(ours) == {name: getattr(theirs, name) for name in dir(theirs) if name[0] != "_"}
    assert sessions[0].get_providers() == sessions[1].get_providers()


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (None, {}),
        (["both", "y"], {"x": [[1, 2]], "ids:0": [7]}),
        ([], {"w": np.array([5, 6], np.float32)}),
        (["z"], {"ids:0": np.arange(5)}),
    ],
    ids=["all", "lists", "initializer", "sizes that share a name"],
)
def test_results(sessions, names, changes):
    assert_same(*(x.run(names, FEED | changes) for x in sessions))


@pytest.mark.parametrize(
    ("names", "feed", "text"),
    [
        (["nope"], FEED, "no output named 'nope'"),
        (None, FEED | {"nope": 1}, "no input named 'nope'"),
        (None, {"x": FEED["x"]}, "lacks the input 'ids:0'"),
        (None, FEED | {"x": np.ones((3, 2))}, "must have dtype float32"),
        (None, FEED | {"x": np.ones((3, 4), np.float32)}, "must have shape"),
        (None, FEED | {"x": [[1], [2, 3]]}, "not an array"),
        (None, list(FEED.values()), "must be a dict"),
    ],
)
def test_wrong_calls(sessions, names, feed, text):
    with pytest.raises(errors.LaunchError, match=text):
        sessions[0].run(names, feed)


def test_errors_are_onnx_runtimes_too(sessions, tmp_path):
    def run(made, feed, **settings):
        options = (session if made is sessions[0] else onnxruntime).RunOptions()
        options.terminate = settings.get("terminate", False)
        made.run(None, feed, options)

    unknown = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> net (float x) => (float y) { y = Odd(x) }'
    )
    for action in (
        lambda module, made: run(made, FEED | {"x": FEED["x"][0]}),
        lambda module, made: run(made, FEED | {"x": np.ones((3, 2))}),
        lambda module, made: run(made, FEED, terminate=True),
        lambda module, made: made.run(["nope"], FEED),
        lambda module, made: module.InferenceSession(tmp_path / "missing.onnx"),
        lambda module, made: module.InferenceSession(b"not a model"),
        lambda module, made: module.InferenceSession(unknown.SerializeToString()),
    ):
        with pytest.raises(Exception, match="ONNXRuntimeError") as theirs:
            action(onnxruntime, sessions[1])
        with pytest.raises(theirs.type) as ours:
            action(session, sessions[0])
        copied = pickle.loads(pickle.dumps(ours.value))
        assert isinstance(copied, errors.TesseraError) and isinstance(copied, theirs.type)
        assert str(copied) == str(ours.value) and copied.hints


def test_ort_values(sessions):
    x = np.arange(6, dtype="f").reshape(3, 2)
    questions = "shape data_type element_type device_name is_tensor has_value data_ptr"
    ours, theirs = (m.OrtValue.ortvalue_from_numpy(x) for m in (session, onnxruntime))
    for name in (*questions.split(), "tensor_size_in_bytes", "is_tensor_sequence"):
        assert getattr(ours, name)() == getattr(theirs, name)()
    ours.update_inplace(x + 1)
    assert theirs.numpy()[0, 0] == 1 and np.shares_memory(np.from_dlpack(ours), x)
    assert session.OrtValue.from_dlpack(x).data_ptr() == ours.data_ptr()
    assert session.OrtValue.ortvalue_from_shape_and_type([2], 7).numpy().dtype == np.int64
    feed = {name: session.OrtValue.ortvalue_from_numpy(value) for name, value in FEED.items()}
    results = [x.numpy() for x in sessions[0].run_with_ort_values(None, feed)]
    assert_same(results, sessions[1].run(None, FEED))
    with pytest.raises(errors.OptionError, match="device_type cannot be 'cuda'"):
        session.OrtValue.ortvalue_from_numpy(x, "cuda")
    with pytest.raises(errors.LaunchError, match="the new data is float64"):
        ours.update_inplace(np.ones((3, 2)))


def test_io_binding(sessions):
    def results(module, made):
        x, y, z = np.ones((3, 2), "f"), np.zeros((3, 2), "f"), np.zeros(3)
        binding = made.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("h", FEED["h"])
        binding.bind_ortvalue_input("ids:0", module.OrtValue.ortvalue_from_numpy(FEED["ids:0"]))
        binding.bind_output("both")
        binding.bind_ortvalue_output("z", module.OrtValue.ortvalue_from_numpy(z))
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        made.run_with_iobinding(binding)
        first = binding.copy_outputs_to_cpu()[0]
        x += 5
        made.run_with_iobinding(binding)
        return [first, y, z, *(value.numpy().copy() for value in binding.get_outputs())]

    assert_same(results(session, sessions[0]), results(onnxruntime, sessions[1]))


def test_a_bound_buffer_that_does_not_fit_is_left_alone(sessions):
    binding, y, z = sessions[0].io_binding(), np.zeros((3, 2), "f"), np.zeros(2)
    for name, value in FEED.items():
        binding.bind_cpu_input(name, value)
    with pytest.raises(errors.LaunchError, match="no output is bound"):
        sessions[0].run_with_iobinding(binding)
    for name, buffer in ("y", y), ("z", z):
        binding.bind_ortvalue_output(name, session.OrtValue.ortvalue_from_numpy(buffer))
    with pytest.raises(errors.LaunchError, match=r"'z' is float64\[3\], but .* float64\[2\]"):
        sessions[0].run_with_iobinding(binding)
    assert not y.any()
    with pytest.raises(errors.LaunchError, match="no input named 'y'"):
        binding.bind_cpu_input("y", y)
    with pytest.raises(errors.OptionError, match="buffer_ptr"):
        binding.bind_input("x", "cpu", 0, np.float32, [3, 2], 0)


def test_run_async(sessions):
    answers = queue.Queue()
    sessions[0].run_async(None, FEED, lambda *answer: answers.put(answer), "mine")
    results, *rest = answers.get(timeout=60)
    assert_same(results, sessions[1].run(None, FEED))
    assert rest == ["mine", ""]
    sessions[0].run_async(None, {}, lambda *answer: answers.put(answer), None)
    assert "lacks the input" in answers.get(timeout=60)[2]


def test_a_profile(tmp_path):
    made = session_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "warmup"))
    for _ in range(2):
        made.run(None, {"x": np.ones(3, "f")})
    events = json.loads(Path(made.end_profiling()).read_text())
    assert [x["cat"] for x in events] == ["Session", "Node"] * 2
    assert events[1]["args"]["provider"] == "CPUExecutionProvider" and made.end_profiling() == ""


def test_a_pickled_session_can_still_compile_for_a_new_feed(sessions):
    other = pickle.loads(pickle.dumps(sessions[0]))
    for feed in (FEED, FEED | {"w": np.full(2, 5, np.float32)}):
        assert_same(other.run(None, feed), sessions[1].run(None, feed))


def test_a_prepared_model_is_pickled(sessions):
    other = pickle.loads(pickle.dumps(onnx_backend.prepare(MODEL)))
    assert_same(list(other.run(FEED)), sessions[1].run(None, FEED))


def test_session_options_have_onnx_runtimes_settings_and_no_others():
    options, theirs = session.SessionOptions(), onnxruntime.SessionOptions()
    for name, member in vars(onnxruntime.SessionOptions).items():
        if isinstance(member, property):
            setattr(options, name, getattr(theirs, name))
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_external_data_and_an_input_of_any_rank(tmp_path):
    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[] x) => (float[] y) { y = Mul(x, w) }
    """)
    model.graph.initializer.append(numpy_helper.from_array(np.arange(2000, dtype="f"), "w"))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True)
    pair = both(tmp_path / "net.onnx")
    for shape in ((), (2, 1)):
        assert_same(*(x.run(None, {"x": np.full(shape, 2, "f")}) for x in pair))
    (data,) = (x for x in tmp_path.iterdir() if x.name != "net.onnx")
    data.write_bytes(bytes(8004))
    with pytest.raises(errors.ExportError, match="has changed"):  # a new rank compiles again
        pair[0].run(None, {"x": np.ones(1, "f")})


def test_options():
    made = []
    for module in session, onnxruntime:
        options = module.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_free_dimension_override_by_name("N", 3)
        with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
            providers = [("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
            made.append(module.InferenceSession(MODEL.SerializeToString(), options, providers))
    assert_same(*(x.run(None, FEED) for x in made))
    assert [x.get_inputs()[0].shape for x in made] == [[3, 2]] * 2
    assert [x.threads for x in made[0]._runner._compiled.values()] == [1]


ANY_RANK = parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    net (float[] x) => (float[] y) { gate = Sigmoid(x)  y = Mul(x, gate) }
""").SerializeToString()  # so a session compiles nothing before its first call


def session_with(keywords=None, **settings):
    return session.InferenceSession(ANY_RANK, session.SessionOptions(**settings), **keywords or {})


def compiled_for(made, shape):
    made.run(None, {"x": np.ones(shape, "f")})
    return list(made._runner._compiled.values())[-1]


def test_the_optimization_level_takes_effect():
    levels = session.GraphOptimizationLevel
    for level, is_fused in (levels.ORT_ENABLE_BASIC, False), (levels.ORT_ENABLE_EXTENDED, True):
        model = compiled_for(session_with(graph_optimization_level=level), 3)
        assert ("silu" in model.inspect("graph")) == is_fused


def test_a_later_compile_has_the_sessions_options():
    with numerics.profile("deterministic"):
        made = session_with({"disabled_passes": iter(["recognize"])})
    for shape in (3, (3, 2)):
        model = compiled_for(made, shape)
        assert "silu" not in model.inspect("graph") and model._artifact.numerics == "deterministic"


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"_entries": {"session.set_denormal_as_zero": "1"}}, "set_denormal_as_zero='1' would"),
        ({"_entries": {"session.load_model_format": "ORT"}}, "load_model_format"),
        ({"keywords": {"precison": "int8"}}, "no option 'precison'"),
        ({"optimized_model_filepath": "best.onnx"}, "asks for a file"),
        ({"graph_optimization_level": "all"}, "no optimization level"),
        ({"intra_op_num_threads": 1, "keywords": {"threads": 2}}, "intra_op_num_threads is 1"),
        ({"keywords": {"precision": "int3"}}, "no precision"),
    ],
)
def test_settings_that_are_refused(settings, text):
    with pytest.raises(errors.OptionError, match=text):
        session_with(**settings)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"_entries": {"session.of_the_future": "1"}}, "of_the_future is unknown"),
        ({"_sizes": {"batch": 1}}, "no input has a dimension named 'batch'"),
    ],
)
def test_settings_that_may_be_mistakes_are_named(settings, text):
    with pytest.warns(UserWarning, match=text):
        session_with(**settings)


def test_harmless_settings_are_accepted():
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    with warnings.catch_warnings(action="error"):
        session_with(
            {"providers": providers, "enable_fallback": 0, "disabled_optimizers": ["Any"]},
            inter_op_num_threads=1,
            log_severity_level=0,
            enable_mem_pattern=False,
            execution_mode=session.ExecutionMode.ORT_PARALLEL,
            graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
            _entries={"session.intra_op.allow_spinning": "0", "session.set_denormal_as_zero": "0"},
        )


def test_run_options(sessions):
    options = session.RunOptions()
    assert_same(sessions[0].run(None, FEED, options), sessions[1].run(None, FEED))
    with pytest.raises(AttributeError):
        options.terminated = True
    options.only_execute_path_to_fetches = True
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    with pytest.raises(RuntimeError, match="no entry"):
        options.get_run_config_entry("other")
    with warnings.catch_warnings(action="error"):
        assert_same(sessions[0].run(None, FEED, options), sessions[1].run(None, FEED))


@pytest.mark.parametrize("source", [b"not a model", b"", "missing.onnx", 3])
def test_wrong_sources(source):
    with pytest.raises(errors.ExportError):
        session.InferenceSession(source)


def test_the_backend_runs_a_model(sessions):
    expected = sessions[1].run(None, FEED)
    prepared = onnx_backend.prepare(MODEL, threads=1)
    assert_same(list(prepared.run(list(FEED.values()))), expected)
    np.testing.assert_array_equal(onnx_backend.run_model(MODEL, FEED)["both"], expected[2])
    with pytest.raises(errors.LaunchError, match="expected 3 inputs"):
        prepared.run(FEED["x"])
    with pytest.raises(errors.OptionError, match="run has no option 'threads'"):
        prepared.run(FEED, threads=2)


def test_the_backend_runs_a_node():
    x = np.array([-2, 0.5, 3], np.float32)
    new = helper.make_node("Clip", ["x", "", "high"], ["y"])
    old = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert onnx_backend.run_node(new, [x, np.float32(1)]).y.tolist() == [-2, 0.5, 1]
    (y,) = onnx_backend.run_node(old, [x], opset_version=10, outputs_info=[("float32", (3,))])
    assert y.tolist() == [0, 0.5, 3]
    with pytest.raises(errors.OptionError, match="outputs_info"):
        onnx_backend.run_node(old, [x], opset_version=10, outputs_info=[("float64", (3,))])


@pytest.mark.parametrize("arguments", [{"device": "CUDA"}, {"speed": 1}, {"opt_level": 9}])
def test_the_backend_refuses(arguments):
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    with pytest.raises(errors.OptionError):
        onnx_backend.prepare(MODEL, **arguments)
