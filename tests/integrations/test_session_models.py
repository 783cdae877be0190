"""Models and feeds that ONNX Runtime takes: sequences, optionals, stale shapes, outside weights."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import tessera_tvm as tessera
from tessera_tvm import errors, session

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
X = np.arange(8, dtype="f").reshape(2, 4) - 3


def model_of(text):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> net {text}')


def both(text):
    data = model_of(text).SerializeToString()
    pair = session.InferenceSession(data), onnxruntime.InferenceSession(data)
    ours, theirs = (
        [(x.name, x.type, x.shape) for x in (*made.get_inputs(), *made.get_outputs())]
        for made in pair
    )
    assert ours == theirs
    return pair


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif ours is not None:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def compare(pair, *feeds):
    for feed in feeds:
        assert_same(*(x.run(None, feed) for x in pair))


def test_one_compile_takes_sequences_of_any_length():
    pair = both("""(seq(float[?, 4]) q, float[n, 4] x)
        => (seq(float[?, 4]) longer, float[?, 4] joined, seq(float[?, 4]) same, int64 count) {
        longer = SequenceInsert(q, x)
        joined = ConcatFromSequence<axis = 0>(longer)
        same = Identity(q)
        count = SequenceLength(q)
    }""")
    random = np.random.default_rng(0)
    for length in (2, 0, 1, 7, 30):
        q = [random.standard_normal((random.integers(4), 4), "f") for _ in range(length)]
        compare(pair, {"q": q, "x": X})
    assert len(pair[0]._runner._compiled) == 1
    for q, problem in (X, "is a sequence"), ([X, X.astype("d")], "holds float64"):
        with pytest.raises(errors.LaunchError, match=problem):
            pair[0].run(None, {"q": q, "x": X})


def test_a_sequence_whose_elements_differ_in_rank():
    pair = both("(seq(float[]) q, float[2, 4] x) => (seq(float[]) y) { y = SequenceInsert(q, x) }")
    compare(pair, {"q": [X[0], X[None], X[0, 0, ...]], "x": X}, {"q": [X[0]], "x": X})


@pytest.mark.extended
def test_sequences_that_are_mapped_and_split():
    pair = both("""(seq(float[?, ?]) q, float[n, 4] x) => (seq(float[?, ?]) y, seq(float[4]) rows) {
        y = SequenceMap<body = each (float[?, ?] a) => (float[?, ?] b) { b = Relu(a) }>(q)
        rows = SplitToSequence<keepdims = 0>(x)
    }""")
    compare(pair, {"q": [X, X.T, X[:1]], "x": X}, {"q": [], "x": X[:1]})


def test_optional_inputs_and_outputs():
    pair = both("""(optional(float[n, 4]) o, optional(seq(float[4])) q, float[n, 4] x)
        => (float[n, 4] y, optional(float[n, 4]) same, bool has_q) {
        has = OptionalHasElement(o)
        y = If(has) <
            then_branch = a () => (float[n, 4] s) { v = OptionalGetElement(o)  s = Add(x, v) },
            else_branch = b () => (float[n, 4] r) { r = Neg(x) }>
        same = Identity(o)
        has_q = OptionalHasElement(q)
    }""")
    compare(pair, {"x": X}, {"x": X, "o": None, "q": None}, {"x": X, "o": X * 2, "q": [X[0]]})


def test_none_for_a_plain_tensor():
    pair = both("""(float[2, 4] x, float[4] w, float unused) => (float[2, 4] y)
        <float[4] w = {1, 2, 3, 4}> { y = Mul(x, w) }""")
    compare(pair, {"x": X, "w": None, "unused": None, "unknown": None})
    with pytest.raises(errors.LaunchError, match="None for 'x'"):
        pair[0].run(None, {"x": None, "unused": X[0, 0]})


def test_what_is_still_refused():
    with pytest.raises(errors.ModelImportError, match="input 'q' is not supported"):
        text = "(seq(string[1]) q) => (int64 n) { n = SequenceLength(q) }"
        session.InferenceSession(model_of(text).SerializeToString())
    with pytest.raises(errors.ModelImportError, match="InferenceSession"):
        tessera.compile(model_of("(float x) => (seq(float) y) { y = SequenceConstruct(x) }"))


def test_stale_declared_shapes(caplog):
    pair = both("""(float[n, 4] x) => (float[n, 5] size, float[n] r, float[?, ?] y, float[1, 4] z)
        <float[n, 7] a> { size = Relu(x)  r = Neg(x)  a = Abs(x)  y = Neg(a)  z = Sign(x) }""")
    compare(pair, {"x": X})
    assert "stale shapes (3 in all)" in caplog.text


def saved(folder, weight):
    model = model_of("(float[2, 4] x) => (float[2, 4] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return folder / "m.onnx"


def with_folder(module, source, folder):
    options = module.SessionOptions()
    options.add_session_config_entry(FOLDER_ENTRY, str(folder))
    return module.InferenceSession(source, options)


def test_a_folder_for_external_data(tmp_path):
    first, second = saved(tmp_path / "a", X), saved(tmp_path / "b", X + 1)
    data = first.read_bytes()
    assert data == second.read_bytes()
    for source, folder in (data, first.parent), (data, second.parent), (first, second.parent):
        compare([with_folder(x, source, folder) for x in (session, onnxruntime)], {"x": X})
    with pytest.raises(errors.ExportError, match=FOLDER_ENTRY):
        session.InferenceSession(data)
    with pytest.raises(errors.ExportError, match="w is missing"):
        with_folder(session, data, tmp_path)
    (tmp_path / "c").mkdir()
    (tmp_path / "c/w").symlink_to(tmp_path / "a/w")
    with pytest.raises(errors.ExportError, match="outside the model's folder"):
        with_folder(session, data, tmp_path / "c")


def test_initializers_from_the_options(tmp_path):
    path = saved(tmp_path / "a", X)

    def made(module, weight, name="w"):
        options, value = module.SessionOptions(), module.OrtValue.ortvalue_from_numpy(weight)
        options.add_external_initializers([name], [value])
        return module.InferenceSession(path, options)

    for weight in X + 1, X + 2:
        compare([made(x, weight) for x in (session, onnxruntime)], {"x": X})
    for weight, name in (X[0], "w"), (X, "other"):
        with pytest.raises(errors.OptionError, match=f"no initializer '{name}'"):
            made(session, weight, name)
