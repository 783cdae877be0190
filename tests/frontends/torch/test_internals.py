"""Each private PyTorch API still does what we need, and only `internals` modules use one.

An entry `x` is tested by `test_x`, so an upgrade of PyTorch fails here with the entry's name.
"""

import ast
import dataclasses
import io
import logging
import re
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import sympy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.export import Dim

from tessera_tvm.frontends.torch import internals as I
from tessera_tvm.frontends.torch import settings
from tessera_tvm.runtime.comm import internals as comm

aten = torch.ops.aten
X = torch.arange(6.0).view(2, 3)
ROOT = Path(__file__).parents[3]


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward

    def forward(self, x):
        return self.function(x)


def targets(graph):
    return [node.target for node in graph.nodes if node.op == "call_function"]


@pytest.fixture
def size():
    return I.new_symbolic_size(I.ShapeEnv(duck_shape=False), "n", 12)


@pytest.fixture(scope="module")
def program():
    """Its input has a guard, and it has a region under vmap."""
    net = Net(lambda x: torch.vmap(torch.sin)(x) if x.shape[0] % 2 == 0 else x)
    return torch.export.export(net, (torch.ones(4, 3),), dynamic_shapes=({0: Dim.AUTO},))


@pytest.fixture(scope="module")
def dynamo():
    """The graph that Dynamo captures of a model with every kind of switch, and what it knew."""
    layer, seen = nn.Linear(3, 3), {}

    def backend(module, _):
        seen.update(graph=module.graph, is_fullgraph=I.is_fullgraph())
        return module

    def model(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = layer(x.data)
        with torch.inference_mode():
            return y + 1

    torch.compile(model, backend=backend, fullgraph=True)(X)
    return seen


@pytest.fixture(scope="module")
def group():
    """A process group of this process alone, on the loopback interface."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = dist.HashStore()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        yield dist.ProcessGroupGloo(dist.PrefixStore("bare", store), 0, 1, timedelta(seconds=60))
        dist.destroy_process_group()


@pytest.fixture
def sharded(group):
    return DTensor.from_local(X, init_device_mesh("cpu", (1,)), [Shard(0)])


# Operators


def test_OpOverload():
    assert isinstance(aten.add.Tensor, I.OpOverload) and not isinstance(aten.add, I.OpOverload)


def test_OpOverloadPacket():
    assert isinstance(aten.add, I.OpOverloadPacket) and "Tensor" in aten.add.overloads()


def test_schema_of():
    schema = I.schema_of(aten.add_.Tensor)
    assert schema.is_mutable and schema.arguments[0].alias_info.is_write


def test_overload_name():
    assert I.overload_name(aten.add.Scalar) == "Scalar"


def test_operator_names():
    assert {"aten::add.Tensor", "aten::_foreach_add.List"} <= set(I.operator_names())


def test_assert_tensor():
    I.assert_tensor(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="seen"):
        I.assert_tensor(torch.tensor(False), "seen")


def test_PACK(monkeypatch):
    monkeypatch.setattr(*I.PACK, lambda x, lengths, batch_first: (-x, lengths), raising=True)
    assert nn.utils.rnn.pack_padded_sequence(X, [2, 2, 1]).data.equal(-X)


def test_PAD(monkeypatch):
    packed = nn.utils.rnn.pack_padded_sequence(X, [2, 2, 1])
    monkeypatch.setattr(*I.PAD, lambda data, sizes, first, fill, steps: (steps, fill))
    assert nn.utils.rnn.pad_packed_sequence(packed, padding_value=7.0) == (2, 7)


def test_flex_indexing():
    from torch.nn.attention.flex_attention import flex_attention

    net = Net(lambda x: flex_attention(x, x, x, lambda s, b, h, i, j: s + X[h, j]))
    mod = torch.export.export(net, (torch.ones(1, 2, 3, 16),)).graph_module.sdpa_score0
    (found,) = filter(None, (I.flex_indexing(x.target, x.args) for x in mod.graph.nodes))
    assert [x.meta["val"].ndim for x in found] == [2, 0, 0]


def test_unwrap_custom_op():
    @torch.library.custom_op("test_internals::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert I.unwrap_custom_op(copy) is torch.ops.test_internals.copy.default


def test_custom_op_parts():
    @torch.library.custom_op("internals_test::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halved.register_fake(torch.empty_like)
    function, schema, fake = I.custom_op_parts("internals_test::halved")
    assert torch.equal(function(X), X / 2) and "Tensor x" in schema and fake is torch.empty_like
    assert I.custom_op_parts("aten::add") is None


def test_is_composite():
    assert I.is_composite(aten.einsum.default) and not I.is_composite(aten.mm.default)


def test_composite_kernel():
    graph = I.trace_fake(lambda x: I.composite_kernel(aten.square.default)(x), X).graph
    assert targets(graph) == [aten.pow.Tensor_Scalar]


def test_decomposition_table():
    assert torch.allclose(I.decomposition_table[aten.silu.default](X), aten.silu(X))


def test_python_kernel():
    assert I.python_kernel(aten.lstm.input) is I.decomposition_table[aten.lstm.input]


def test_python_kernels():
    assert I.python_kernel(aten.lstm.input) in I.python_kernels(aten.lstm.input)


def test_override_python_kernel():
    op = aten.take_along_dim.default
    with I.enable_python_dispatcher():
        with I.override_python_kernel(op, lambda x, *_: x + 1):
            assert op(X, X.long()).equal(X + 1)
        assert op(X, X.long()).equal(X.flatten())


def test_enable_python_dispatcher(size):
    with I.FakeTensorMode(shape_env=I.shape_env_of(size)), I.enable_python_dispatcher():
        y = nn.functional.interpolate(torch.empty(1, 1, size), scale_factor=2)
    assert I.sympy_expr(y.shape[2]).free_symbols


def test_symbolic_fft_shapes():
    x = torch.ones(2, 3, 4).transpose(0, 1)
    with I.symbolic_fft_shapes():
        program = torch.export.export(
            Net(lambda x: torch.fft.irfft(torch.fft.rfft(x), 5)),
            (x,),
            dynamic_shapes=([Dim.DYNAMIC] * 3,),
        )
    result = program.graph.output_node().args[0][0].meta["val"]
    assert result.transpose(0, 1).is_contiguous()


def test_direct_overlap_add_shape():
    with I.direct_overlap_add_shape(), I.FakeTensorMode():
        size = 10**6  # far too many steps for PyTorch's own rule
        assert aten.unfold_backward(torch.empty(1, size), [size], 0, size, 1).shape == (size,)


def test_has_autocast_kernel():
    for device in ("cpu", "cuda"):
        assert I.has_autocast_kernel(aten.mm.default, device)
        assert not I.has_autocast_kernel(aten.relu.default, device)


# The targets of nodes

RECORDED_BY_DYNAMO = [
    *("enter_autocast", "exit_autocast", "enter_inference_mode", "exit_inference_mode"),
    *("set_grad_enabled", "get_data_attribute"),
]


@pytest.mark.parametrize("name", RECORDED_BY_DYNAMO)
def test_dynamo_records(name, dynamo):
    assert getattr(I, name) in targets(dynamo["graph"])


def test_fused_attention():
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.randn(1, 3, 4)
    weights = layer.in_proj_weight, layer.in_proj_bias, *layer.out_proj.parameters()
    with torch.no_grad():
        torch.testing.assert_close(I.fused_attention(x, x, x, 4, 2, *weights), layer(x, x, x))


def test_fused_encoder_layer():
    formals = I.schema_of(getattr(aten, I.fused_encoder_layer.__name__).default).arguments
    names = [x.name for x in formals]
    assert names[7:11] == ["use_gelu", "norm_first", "eps", "norm_weight_1"]
    assert names[14:] == [
        *("ffn_weight_1", "ffn_bias_1", "ffn_weight_2", "ffn_bias_2", "mask", "mask_type")
    ]


def test_is_vmap_call(program):
    assert any(map(I.is_vmap_call, targets(program.graph))) and not I.is_vmap_call(aten.sin)


# Tensors


def test_version_of():
    x = X.clone()
    before = I.version_of(x)
    assert I.version_of(x.add_(1)) == before + 1


def test_has_storage():
    assert I.has_storage(X) and not I.has_storage(X.to_sparse())


def test_storage_id():
    assert I.storage_id(X[1]) == I.storage_id(X) != I.storage_id(X.clone())


def test_is_alias_of():
    x = X.to("meta")
    assert I.is_alias_of(x.T, x) and not I.is_alias_of(x.clone(), x)


def test_negated_view():
    view = I.negated_view(X)
    assert view.is_neg() and view.equal(-X) and view.data_ptr() == X.data_ptr()


def test_is_surely_contiguous():
    assert I.is_surely_contiguous(X, memory_format=torch.contiguous_format)
    assert not I.is_surely_contiguous(X.T, memory_format=torch.contiguous_format)


def test_FakeTensor():
    assert type(I.FakeTensorMode().from_tensor(X)) is I.FakeTensor


def test_FakeTensorMode():
    with I.FakeTensorMode():
        assert torch.empty(1 << 40).sin().shape == (1 << 40,)


def test_is_fake():
    assert I.is_fake(I.FakeTensorMode().from_tensor(X)) and not I.is_fake(X)


def test_set_is_parameter():
    fake = I.FakeTensorMode().from_tensor(X)
    for wanted in (True, False):
        I.set_is_parameter(fake, wanted)
        assert isinstance(fake, nn.Parameter) is wanted


def test_is_in_forward_ad():
    with torch.autograd.forward_ad.dual_level():
        assert I.is_in_forward_ad()
    assert not I.is_in_forward_ad()


# Modules and global settings


def test_MODULE_TABLES():
    net = nn.BatchNorm1d(1)
    net.child = nn.ReLU()
    names = {name for table in I.MODULE_TABLES for name in vars(net)[table]}
    assert names == {"child", *net.state_dict()}


def test_PRIVATE_SETTINGS():
    before = [read() for read, _ in I.PRIVATE_SETTINGS]
    torch.set_float32_matmul_precision("medium")
    I.PRIVATE_SETTINGS[1][1](not before[1])  # importing OpInfo locks the public setter
    assert torch.backends.cudnn.allow_tf32 != before[1]
    torch.set_printoptions(precision=1)
    changed = [read() for read, _ in I.PRIVATE_SETTINGS]
    for (_, write), value in zip(I.PRIVATE_SETTINGS, before, strict=True):
        write(value)
    assert all(a != b for a, b in zip(before, changed, strict=True))
    assert [read() for read, _ in I.PRIVATE_SETTINGS] == before


def test_share_members():
    source, target = nn.Linear(1, 1), nn.Module()
    source.register_buffer("scratch", X, persistent=False)
    I.share_members(source, target)
    assert target.scratch is X and list(target.state_dict()) == ["weight", "bias"]
    del target.weight
    assert hasattr(source, "weight")


def test_has_user_hooks(program):
    module = program.module(check_guards=False)
    assert not I.has_user_hooks(module)
    module.register_forward_hook(lambda *_: None)
    assert I.has_user_hooks(module)


def test_unpatched_call(monkeypatch):
    net = nn.Identity()
    net.register_forward_hook(lambda _, __, y: y + 1)
    monkeypatch.setattr(nn.Module, "__call__", None)
    assert I.unpatched_call(net)(X).equal(X + 1)


def test_unwrap_compiled():
    net = nn.ReLU()
    assert I.unwrap_compiled(torch.compile(net, backend="eager")) is I.unwrap_compiled(net) is net


def test_pytree():
    leaves, spec = I.pytree.tree_flatten({"a": (1, [2])})
    assert leaves == [1, 2] and spec.context == ["a"] and spec.children()[0].type is tuple
    assert spec.unflatten([3, 4]) == {"a": (3, [4])}


def test_unregister_pytree_class():
    kind = dataclasses.make_dataclass("Box", ["x"])
    torch.export.register_dataclass(kind, serialized_type_name="test_internals.Box")
    assert not I.pytree.tree_is_leaf(kind(1))
    I.unregister_pytree_class(kind)
    assert I.pytree.tree_is_leaf(kind(1))


# Symbolic numbers


def test_new_symbolic_size(size):
    assert isinstance(size, torch.SymInt) and I.sympy_expr(size).is_Symbol


def test_sympy_expr(size):
    assert I.sympy_expr(size + 1) == I.sympy_expr(size) + 1 and I.sympy_expr(3).is_Integer


def test_shape_env_of(size):
    assert isinstance(I.shape_env_of(size), I.ShapeEnv)


def test_ShapeEnv(size):
    environment, symbol = I.shape_env_of(size), I.sympy_expr(size)
    assert environment.evaluate_expr(symbol < 20, True)
    (guard,) = environment.guards
    assert guard.expr.free_symbols == {symbol} and hasattr(guard.sloc, "framework_loc")
    assert environment.var_to_range[symbol].upper == 19
    assert environment.backed_var_to_val == {symbol: 12}
    assert size == 12 and environment.replace(symbol) == 12


def test_assume_true(size):
    I.assume_true(size <= 20)
    assert I.shape_env_of(size).var_to_range[I.sympy_expr(size)].upper == 20


def test_ShapeGuard(size):
    assert size < 20 and isinstance(I.shape_env_of(size).guards[0], I.ShapeGuard)


def test_depends_on_data(size):
    with I.FakeTensorMode(shape_env=I.shape_env_of(size)):
        x = torch.empty(size)
        assert not any(map(I.depends_on_data, (x, size, 3, None)))
        assert all(map(I.depends_on_data, (x.nonzero(), x.sum().item(), torch.tensor(2))))


def test_size_facts(size):
    assert size < 20 and I.size_facts(I.shape_env_of(size))[0] == {I.sympy_expr(size): (2, 19)}


def test_integer_bounds(size):
    assert I.integer_bounds(I.shape_env_of(size).var_to_range[I.sympy_expr(size)]) == (2, None)


def test_original_expr(size):
    int(size)
    assert I.sympy_expr(size) == 12 and I.original_expr(size).is_Symbol


def test_example_size(size):
    unbacked = I.shape_env_of(size).create_unbacked_symint()
    assert [I.example_size(x) for x in (5, size + 1, unbacked)] == [5, 13, 2]


def test_known_example(size):
    assert I.known_example(size + 1) == 13
    assert I.known_example(I.shape_env_of(size).create_unbacked_symint()) is None


def test_allow_size_one(size):
    assert size > 1 and not I.shape_env_of(size).guards
    other = I.new_symbolic_size(I.shape_env_of(size), "m", 5)
    I.allow_size_one(other)
    assert other > 1 and I.shape_env_of(size).guards


def test_FloorDiv(size):
    assert I.sympy_expr(size // 5) == I.FloorDiv(I.sympy_expr(size), 5)


def test_evaluate_sympy(size):
    n = sympy.Symbol("n", integer=True)
    assert I.evaluate_sympy(I.FloorDiv(n, 5) + 1, {n: 12}) == 3
    assert I.sympy_expr(I.evaluate_sympy(2 * n, {n: size})) == 2 * I.sympy_expr(size)


def test_python_source():
    assert eval(I.python_source(I.FloorDiv(sympy.Symbol("n", integer=True), 5)), {"n": 12}) == 2


# Stack frames


def frames_that_ask(monkeypatch, function):
    """The stack, innermost last, when `function` first makes PyTorch evaluate a condition."""
    stacks, original = [], I.ShapeEnv.evaluate_expr

    def evaluate(*args, **kwargs):
        stacks.append(traceback.extract_stack()[:-1])
        return original(*args, **kwargs)

    monkeypatch.setattr(I.ShapeEnv, "evaluate_expr", evaluate)
    function()
    return stacks[0]


def test_TORCH_FOLDER():
    assert nn.Linear.forward.__code__.co_filename.startswith(I.TORCH_FOLDER)


def test_SYMBOLIC_NUMBER_FILES(size, monkeypatch):
    files = {x.filename for x in frames_that_ask(monkeypatch, lambda: bool(size > 5))}
    assert {x for x in files if x.startswith(I.TORCH_FOLDER)} <= set(I.SYMBOLIC_NUMBER_FILES)
    assert all(Path(x).is_file() for x in I.SYMBOLIC_NUMBER_FILES)


def test_STRIDE_FUNCTIONS(size, monkeypatch):
    with I.FakeTensorMode(shape_env=I.shape_env_of(size)):
        x = torch.empty_strided((size, 3), (1, size))
        frames = frames_that_ask(monkeypatch, lambda: torch.empty_like(x))
    assert any(I.STRIDE_FUNCTIONS.search(x.name) for x in frames)


def test_DISPATCH_FUNCTIONS():
    with pytest.raises(RuntimeError) as raised, I.silence_fake_errors():
        I.trace_fake(lambda x: x @ x, X)
    assert set(I.DISPATCH_FUNCTIONS) <= {x.name for x in raised.traceback}


def test_MIN_MAX_FILE():
    files = []
    torch.export.export(Net(lambda x: files.append(max.func.__code__.co_filename) or x), (X,))
    assert files == [I.MIN_MAX_FILE]


# Tracing


def test_trace_fake():
    (_, node, _) = I.trace_fake(lambda x: x.sin(), X).graph.nodes
    assert node.target is aten.sin.default and I.is_fake(node.meta["val"])


def test_functionalized():
    graph = I.trace_fake(I.functionalized(lambda x: x.sin().add_(1)), X).graph
    assert targets(graph) == [aten.sin.default, aten.add.Tensor]


def test_is_recording():
    seen = []
    I.trace_fake(lambda x: seen.append(I.is_recording()), X)
    assert seen == [True] and not I.is_recording()


def test_recorded_node():
    seen = []
    I.trace_fake(lambda x: seen.append(I.recorded_node(x.sin())), X)
    assert seen[0].target is aten.sin.default and I.recorded_node(X) is None


def test_pause_tracing():
    def run(_):
        with I.pause_tracing():
            assert torch.ones(2).sum().tolist() == 2

    assert not targets(I.trace_fake(run, X).graph)


def test_TorchDispatchMode():
    class Doubling(I.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args) * 2

    with Doubling():
        y = X.neg()
    assert y.equal(-2 * X)


def test_disable_modes():
    with I.FakeTensorMode(), torch.device("meta"), I.disable_modes():
        assert torch.ones(1).tolist() == [1]


def test_silence_fake_errors():
    log = logging.getLogger(I.FakeTensor.__module__)
    with I.silence_fake_errors():
        assert log.disabled
    assert not log.disabled


def test_is_always_one():
    size = I.ShapeEnv().create_unbacked_symint()
    torch._check(size >= 2)
    assert I.is_always_one(1 - torch.sym_max(0, 1 - size))
    assert not I.is_always_one(size - 1) and not I.is_always_one(size)


def test_hide_frames_of():
    environment = I.ShapeEnv()
    assert environment._get_user_frame().f_code.co_filename == __file__
    with I.hide_frames_of(__file__):
        assert environment._get_user_frame().f_code.co_filename != __file__


def test_protect_real_tensors():
    x = torch.zeros(1)
    with I.protect_real_tensors(), I.FakeTensorMode(allow_non_fake_inputs=True):
        x.add_(1)
    assert x.tolist() == [0]


def test_replace_stack_traces():
    frames = traceback.StackSummary.from_list([("model.py", 7, "step", "")])
    with I.replace_stack_traces(lambda: frames):
        graph = torch.export.export(nn.ReLU(), (X,)).graph
    assert '"model.py", line 7' in list(graph.nodes)[1].meta["stack_trace"]


# Export


def test_relax_export():
    fixing = Net(lambda x: x.view(6))
    with I.relax_export():
        torch.export.export(fixing, (X,), dynamic_shapes=({0: Dim("n")},))


def test_patch_modules_in_one_thread():
    other, seen = nn.Linear(3, 3), []

    def forward(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(other, X).result())
        return x.sin()

    with I.patch_modules_in_one_thread():
        program = torch.export.export(Net(forward), (X,))
    assert seen[0].equal(other(X)) and targets(program.graph) == [aten.sin.default]


def test_call_hooks():
    layer = nn.ReLU()
    layer.register_forward_hook(max)
    layer.register_forward_pre_hook(min)
    assert I.call_hooks(layer) == [min, max]


def test_COMPILED_CALL():
    layer = nn.ReLU()
    layer.compile(backend="eager")
    assert callable(vars(layer)[I.COMPILED_CALL])


def test_map_inputs():
    entries = iter("ab")
    assert I.map_inputs(lambda: next(entries), {"x": [X, 3]}) == {"x": ["a", "b"]}


def test_flatten_dynamic_shapes():
    arguments, shapes = {"x": [X], "n": 3}, ([{0: Dim.AUTO}], Dim.DYNAMIC)
    assert I.flatten_dynamic_shapes(arguments, shapes) == [{0: Dim.AUTO}, Dim.DYNAMIC]


@pytest.mark.parametrize(
    "field",
    "graph_module graph_signature state_dict constants module_call_graph example_inputs".split(),  # noqa: SIM905
)
def test_set_program_fields(program, field):
    changed, value = object.__new__(type(program)), object()
    vars(changed).update(vars(program))
    I.set_program_fields(changed, **{field: value}, guards_code=value)
    assert getattr(changed, field) is I.guards_code(changed) is value


def test_guards_code(program):
    (text,) = (x for x in I.guards_code(program) if "% 2" in x)
    assert [eval(text, {"L": {"x": torch.ones(n, 3)}}) for n in (6, 7)] == [True, False]


def test_load_programs():
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), file := io.BytesIO())
    file.seek(0)
    assert targets(I.load_programs(file)["model"].graph) == [aten.relu.default]


# Dynamo


def test_is_fullgraph(dynamo):
    assert dynamo["is_fullgraph"] and not I.is_fullgraph()


def test_is_static_input(dynamo):
    nodes = dynamo["graph"].find_nodes(op="placeholder")
    assert sorted(map(I.is_static_input, nodes)) == [False, True, True]


def test_mark_static_input():
    I.mark_static_input(node := torch.fx.Graph().placeholder("x"))
    assert I.is_static_input(node)


# Distributed tensors and process groups


def test_local_shard(sharded):
    assert I.local_shard(sharded).data_ptr() == X.data_ptr() and I.local_shard(X) is X


def test_dtensor_like(sharded):
    made = I.dtensor_like(sharded, X + 1)
    assert made.placements == (Shard(0),) and made.to_local().equal(X + 1)


def test_dtensor_spec_class(sharded):
    assert isinstance(sharded._spec, I.dtensor_spec_class())


def test_shard_extent(sharded):
    assert I.shard_extent(sharded) == ((2, 3), (0, 0))


def test_process_group_named(group):
    assert I.process_group_named(dist.group.WORLD.group_name) is dist.group.WORLD


def test_default_store(group):
    comm.default_store().set("key", "value")
    assert comm.default_store().get("key") == b"value"


def test_set_options_timeout(group):
    before = group.options._timeout
    comm.set_options_timeout(group.options, 2 * before)
    assert group.options._timeout == 2 * before


def test_all_gather_flat(group):
    comm.all_gather_flat(group, target := torch.empty(6), X.flatten()).wait()
    assert target.equal(X.flatten())


def test_reduce_scatter_flat(group):
    comm.reduce_scatter_flat(group, target := torch.empty(6), X.flatten()).wait()
    assert target.equal(X.flatten())


# The rest of the source


@pytest.mark.parametrize("module", [I, comm])
def test_every_entry_has_a_test(module):
    names = set(getattr(module, "__all__", ()))
    for node in ast.parse(Path(module.__file__).read_text()).body:
        assigned = getattr(node, "targets", [getattr(node, "target", node)])
        names |= {getattr(x, "id", getattr(x, "name", "_")) for x in assigned}
    untested = {x for x in names if x[0] != "_" and f"test_{x}" not in globals()}
    assert not untested - set(RECORDED_BY_DYNAMO)


PRIVATE_PATH = re.compile(r"torch(\.\w+)*\.(_(?!_)|experimental\b)")
# The private attributes of Python, NumPy, TVM and transformers that the source uses.
NOT_PYTORCHS = {
    *("_asdict", "_exit", "_fields", "_getframe", "_lru_cache_wrapper", "_make", "_replace"),
    *("_attn_implementation", "_bit_generator"),
    *("_begin_dataflow_block", "_end_block", "_ffi_api", "_update_type"),
}


def private_uses(nodes, own):
    """The imports, dotted names and attributes that are private, and that we do not define."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_PATH.match, (prefix + x.name for x in node.names))
        elif isinstance(node, ast.Constant) and PRIVATE_PATH.match(str(node.value)):
            yield node.value
        elif isinstance(node, ast.Attribute) and re.match("_(?!_)|experimental$", node.attr):
            text = ast.unparse(node)
            is_operator = re.search(r"(^|\.)(aten|prims|ops)\.", text)
            if not is_operator and (PRIVATE_PATH.match(text) or node.attr not in own):
                yield text
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            name = getattr(node.args[1], "value", None) if len(node.args) > 1 else None
            if isinstance(name, str) and re.match("_(?!_)", name) and name not in own:
                yield ast.unparse(node)


def test_the_scan_finds_each_kind_of_use():
    source = """
from torch.utils import _pytree
import torch.fx.experimental.proxy_tensor
torch._check, op._schema, getattr(model, "_orig_mod"), sys.modules["torch._dynamo"]
aten._softmax, self._own, torch.__file__
"""
    assert len(list(private_uses(ast.walk(ast.parse(source)), {"_own", "_check"}))) == 6


def test_no_other_module_uses_a_private_api():
    folders = ("tessera_tvm", "frontends", "passes", "schedules")
    files = {x.resolve() for folder in folders for x in (ROOT / folder).rglob("*.py")}
    files -= {Path(x.__file__).resolve() for x in (I, comm, settings)}
    texts = {str(x.relative_to(ROOT)): x.read_text() for x in files}
    defined = re.compile(r"(?:def |class |self\.|cls\.|^ *(?=\w+ ?[:=]))(_\w+)", re.MULTILINE)
    own = NOT_PYTORCHS.union(*map(defined.findall, texts.values()))
    trees = {file: ast.parse(text) for file, text in texts.items() if "torch" in text}
    found = {file: list(private_uses(ast.walk(tree), own)) for file, tree in trees.items()}
    assert not {file: uses for file, uses in found.items() if uses}
