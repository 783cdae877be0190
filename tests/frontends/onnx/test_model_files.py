"""Damaged files, external data, limits, and what is refused."""

import hashlib

import numpy as np
import onnx
import pytest
from tvm import relax

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, ModelImportError, OptionError
from tessera_tvm.frontends.onnx import loading, registry
from tessera_tvm.verify.onnx_reference import load_model
from tests.frontends.onnx.kit import f32, i64, model_of, noise

FEED = {"x": noise(2, 64)}
WEIGHT = noise(64, 300)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:1f\nsize 76800\n"


def linear():
    return model_of("y = MatMul(x, w)", FEED, w=WEIGHT)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "Linear.BIN"
    path.parent.mkdir()
    onnx.save(linear(), path, "protobuf", save_as_external_data=True, location="weights")
    return path


def edit_external(path, **entries):
    model = onnx.load(path, "protobuf", load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def replace_external(path, **entries):
    """Leave the location as the only other entry."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    del (listed := model.graph.initializer[0].external_data)[1:]
    for key, value in entries.items():
        listed.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def append_byte(path):
    path.with_name("weights").write_bytes(WEIGHT.tobytes() + b"\0")


def test_large_initializers_stay_in_the_bytes_that_were_read(tmp_path):
    onnx.save(linear(), path := tmp_path / "model.onnx")
    assert loading.load(path, loading.read_file(path)).ByteSize() < 1000
    program = tessera.import_model(path)
    path.write_bytes(b"gone")
    np.testing.assert_allclose(tessera.compile(program)(**FEED), FEED["x"] @ WEIGHT, atol=1e-4)


def test_a_file_that_ends_anywhere_is_refused(tmp_path):
    data, path = linear().SerializeToString(), tmp_path / "model.onnx"
    for length in (*range(1, 60), 40_000, *range(len(data) - 70, len(data) - 20)):
        path.write_bytes(data[:length])
        with pytest.raises(ExportError):
            loading.load(path, loading.read_file(path))


def test_external_data_is_found_in_attributes_subgraphs_and_functions():
    def tensor(location):
        entry = onnx.StringStringEntryProto(key="location", value=location)
        return onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=[entry])

    def node(**attributes):
        return onnx.helper.make_node("Any", [], [], **attributes)

    sparse = onnx.SparseTensorProto(values=tensor("a"), indices=tensor("b"))
    inner = onnx.GraphProto(initializer=[tensor("c")], node=[node(values=[tensor("d")])])
    graph = onnx.GraphProto(sparse_initializer=[sparse], node=[node(body=inner)])
    function = onnx.FunctionProto(node=[node(value=tensor("e"))])
    model = onnx.ModelProto(graph=graph, functions=[function])
    assert loading.external_locations(model) == list("abcde")


def test_external_data_that_changes_after_the_import_is_refused(external):
    replace_external(external, checksum=hashlib.sha1(WEIGHT.tobytes()).hexdigest())
    program = tessera.import_model(external)
    external.with_name("weights").write_bytes(b"short")
    with pytest.raises(ExportError, match="has changed"):
        tessera.compile(program)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b'\x80\x02\0\0\0\0\0\0{"w":{"dtype":"F32"', "safetensors"),  # it starts as a pickle does
        (b"\x14\0\0\0ORTM\0\0", r"\.ort file"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"Entry not found", "failed download"),
        (b'{"architectures": []}', "JSON"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, contents, words):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    for action in (tessera.compile, tessera.InferenceSession):
        with pytest.raises(ExportError, match=words):
            action(path)
    with pytest.raises(ExportError, match=words):
        tessera.InferenceSession(contents)
    with pytest.raises(ExportError, match=r"(?s)is a folder.*model\.onnx"):
        tessera.compile(tmp_path)


def test_external_data_in_a_file_of_any_name(external):
    np.testing.assert_allclose(tessera.compile(external)(**FEED), FEED["x"] @ WEIGHT, atol=1e-4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.with_name("weights").unlink(), "weights is missing"),
        (lambda path: path.with_name("weights").write_bytes(b"short"), "weights is truncated"),
        (lambda path: path.with_name("weights").write_bytes(b""), "weights is empty"),
        (lambda path: path.with_name("weights").write_text(LFS), "weights is a Git LFS pointer"),
        (lambda path: path.with_name("weights").write_text("<html>" * 20_000), "HTML"),
        (lambda path: replace_external(path, checksum="0" * 40), "checksum"),
        (lambda path: (replace_external(path), append_byte(path)), "weights is too long"),
        (lambda path: edit_external(path, offset="-4"), "at offset -4"),
        (lambda path: edit_external(path, length="many"), "not a number"),
        (
            lambda path: path.write_bytes(linear().SerializeToString()[:5000]),
            "truncated or damaged",
        ),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: path.write_text("<html>Not found</html>"), "HTML"),
        (lambda path: path.unlink(), "cannot read"),
    ],
)
def test_damage_is_named(external, damage, cause):
    damage(external)
    with pytest.raises(ExportError, match=cause):
        tessera.compile(external)


@pytest.mark.parametrize("size", [2, 16])
def test_a_git_lfs_pointer_that_onnx_read_as_weights_is_named(tmp_path, size):
    model = model_of("y = Add(x, w)", {"x": noise(size)}, w=noise(size))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    path.with_name("weights").write_text(LFS)
    with pytest.raises(ExportError, match="'w' was read from a Git LFS pointer"):
        tessera.compile(onnx.load(path))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, way):
    outside = external.with_name("weights").rename(tmp_path / "weights")
    if way == "link":
        external.with_name("weights").symlink_to(outside)
    else:
        edit_external(external, location="../weights" if way == "relative" else str(outside))
    with pytest.raises(ExportError, match="outside the model's folder"):
        tessera.compile(external)


def as_hub_download(model, cache, shared):
    """Moves a model's files into a cache laid out like the Hugging Face Hub's, and returns it."""
    snapshot, own = cache / "models--a--b/snapshots/0/onnx", cache / "models--a--b/blobs"
    snapshot.mkdir(parents=True), own.mkdir()
    for name, digest in (model.name, "a" * 64), ("weights", "b" * 64):
        blob = cache / "blobs" / digest[:2] / digest if name in shared else own / digest
        blob.parent.mkdir(parents=True, exist_ok=True)
        model.with_name(name).rename(blob)
        if name in shared:
            (own / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    return snapshot / model.name


@pytest.mark.parametrize("shared", [(), ("weights",), ("Linear.BIN",), ("Linear.BIN", "weights")])
def test_external_data_in_the_hubs_cache(external, tmp_path, shared):
    path = as_hub_download(external, tmp_path / "hub", shared)
    (weight,) = load_model(path).graph.initializer  # as verification reads it
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), WEIGHT)
    tessera.import_model(path)


def test_the_cache_follows_a_link_to_another_blob(external, tmp_path):
    path = as_hub_download(external, tmp_path / "hub", ("Linear.BIN", "weights"))
    np.testing.assert_allclose(tessera.compile(path)(**FEED), FEED["x"] @ WEIGHT, atol=1e-4)
    (other := tmp_path / "hub/blobs/bb" / ("bb" + "c" * 62)).write_bytes((-WEIGHT).tobytes())
    path.with_name("weights").unlink()
    path.with_name("weights").symlink_to(other)
    np.testing.assert_allclose(tessera.compile(path)(**FEED), FEED["x"] @ -WEIGHT, atol=1e-4)


@pytest.mark.parametrize(
    "target", ["climb", "hub/token", "hub/blobs/bb/notes", "other/blobs/bb/" + "b" * 64]
)
def test_the_hubs_cache_opens_no_other_file(external, tmp_path, target):
    if target == "climb":
        edit_external(external, location="../../../blobs/" + "b" * 64)
    path = as_hub_download(external, tmp_path / "hub", () if target == "climb" else ("weights",))
    if target != "climb":
        (file := tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(WEIGHT.tobytes())
        path.with_name("weights").unlink()
        path.with_name("weights").symlink_to(file)
    with pytest.raises(ExportError, match="outside the model's folder"):
        tessera.compile(path)


def test_sizes_past_the_limit_are_refused():
    stored, computed = linear(), model_of("y = ConstantOfShape(s)", {}, s=i64([2**30, 2**30]))
    stored.graph.initializer[0].dims[:] = [2**30, 2**30]
    for model in (stored, computed):
        with pytest.raises(ExportError, match="impossible shape"):
            tessera.compile(model)


def test_deep_nesting_is_refused():
    nodes = "y = Neg(x)"
    for _ in range(26):
        other = "else_branch = b () => (y) { y = Neg(x) }"
        nodes = f"y = If(c) <then_branch = a () => (y) {{ {nodes} }}, {other}>"
    with pytest.raises(ExportError, match="more than 24 deep"):
        tessera.compile(model_of(nodes, {**FEED, "c": np.array(True)}))


def test_every_missing_operator_is_listed_at_once():
    model = model_of('a = my.First(x)  b = my.Second(a)  c = Gelu<approximate="fast">(x)', FEED)
    with pytest.raises(ModelImportError) as caught:
        tessera.compile(model)
    assert caught.value.code == "E_UNSUPPORTED_OP"
    assert all(
        text in caught.value.message for text in ("my::First", "my::Second", "approximate='fast'")
    )


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, i)", "inputs of one type"),
        ("y = Add(x, three)", "cannot be broadcast"),
        ("y = Relu(nothing)", "used before anything defines it"),
        ("y = Relu<fast=1>(x)", "attribute fast"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range"),
        ("y = Reshape(x, i)", "element counts"),
        ("y = MatMul(x, x)", "inner sizes"),
        ("y = Transpose<perm=[0,0]>(x)", "named twice"),
        ("y = SequenceConstruct(x)", "is a sequence"),
    ],
)
def test_invalid_graphs_are_refused(nodes, cause):
    with pytest.raises(ModelImportError, match=cause):
        tessera.compile(model_of(nodes, FEED, i=i64([5]), three=f32([1, 2, 3])))


def test_opsets_out_of_range_are_refused():
    with pytest.raises(ExportError, match="opset 999"):
        tessera.compile(model_of("y = Relu(x)", FEED, opset=999))
    with pytest.raises(ModelImportError, match="only from 7"):
        tessera.compile(model_of("y = Add(x, x)", FEED, opset=6))


def test_example_inputs_are_checked_and_supply_a_missing_rank():
    with pytest.raises(OptionError, match=r"takes float32\[2, 64\]"):
        tessera.compile(linear(), (noise(2, 3),))
    model = model_of("y = Neg(x)", FEED)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ModelImportError, match="rank of input 'x'"):
        tessera.compile(model)
    np.testing.assert_array_equal(tessera.compile(model, FEED)(f32([[1], [2]])), [[-1], [-2]])


def test_a_registered_converter_serves_every_opset(monkeypatch):
    table = registry._CONVERTERS
    monkeypatch.setitem(table, ("", "Softmax"), list(table["", "Softmax"]))
    tessera.converts("Softmax")(lambda x: relax.op.negative(x))
    compiled = tessera.compile(model_of("y = Softmax(x)", FEED))
    np.testing.assert_array_equal(compiled(**FEED), -FEED["x"])
