"""Every private or experimental PyTorch API that the compiler uses, under a plain name.

PyTorch may change any of these in any release. `tests/frontends/torch/test_internals.py` tests each
one by name, so an upgrade fails there first, and it checks that no other module uses one. The
exceptions are `runtime/comm/internals.py`, which lies below the front ends, and `settings.py`.

Importing Dynamo or DTensor takes about a second, so the functions that need them import them.
Entries that every `torch.compile` call uses are aliases where possible, since a wrapper costs time.
"""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from operator import attrgetter
from pathlib import Path
from traceback import StackSummary
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO
from unittest.mock import patch

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_for_memory_format_or_false as is_surely_contiguous
from torch._subclasses import fake_tensor, functional_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch._tensor_str import PRINT_OPTS
from torch.export import ExportedProgram, dynamic_shapes
from torch.fx import GraphModule, Node, _symbolic_trace
from torch.fx import _pytree as fx_pytree
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ShapeGuard
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import interp, numbers, printers, reference, value_ranges
from torch.utils._sympy.functions import FloorDiv

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor

# These are re-exported as they are. Every public name that is defined below is an entry too.
__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "OpOverload",
    "OpOverloadPacket",
    "ShapeEnv",
    "ShapeGuard",
    "TorchDispatchMode",
    "decomposition_table",
    "enable_python_dispatcher",
    "is_fake",
    "is_surely_contiguous",
    "pytree",
]

_C: Any = torch._C  # its stubs are incomplete
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_STATIC_INPUT = "_dynamo_static_input_type"


# Operators

schema_of: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")
overload_name: Callable[[OpOverload], str] = attrgetter("_overloadname")


operator_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names  # such as "aten::add.out"


def unwrap_custom_op(operator: object) -> object:
    """Returns the overload behind a `torch.library.custom_op`, and any other value as it is."""
    return getattr(operator, "_opoverload", operator)


def custom_op_parts(name: str) -> tuple[object, str, object] | None:
    """Returns the function, the schema and the fake function of a `torch.library.custom_op`."""
    found = torch._library.custom_ops.OPDEFS.get(name)
    return None if found is None else (found._init_fn, found._schema, found._abstract_fn)


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch runs this operator by calling other operators."""
    return op._can_decompose()


def composite_kernel(op: OpOverload) -> Callable[..., object]:
    """Returns the C++ kernel that runs a composite operator by calling other operators."""
    return partial(op._op_dk, _COMPOSITE)


def python_kernel(op: OpOverload) -> Callable[..., Any]:
    """Returns the Python kernel that tracing uses in place of a composite operator's C++ one."""
    return op.py_kernels[_COMPOSITE]


def python_kernels(op: OpOverload) -> list[Callable[..., object]]:
    """Lists all of an operator's Python kernels, which tracing prefers to its C++ ones."""
    return [*op.py_kernels.values(), *op.python_key_table.values()]


@contextmanager
def override_python_kernel(op: OpOverload, kernel: Callable[..., object]) -> Iterator[None]:
    """Makes tracing use `kernel` both as an operator's Python kernel and as its decomposition."""
    with ExitStack() as stack:
        stack.callback(op._dispatch_cache.clear)
        tables: tuple[Any, ...] = (op.py_kernels, _COMPOSITE), (decomposition_table, op)
        for table, key in tables:
            undo = (table.__setitem__, key, table[key]) if key in table else (table.pop, key)
            stack.callback(*undo)
            table[key] = kernel
        op._dispatch_cache.clear()
        yield


def _restride_fft_result(
    out: torch.Tensor, x: torch.Tensor, sizes: Sequence[int], axes: Sequence[int], *, forward: bool
) -> torch.Tensor:
    batch = sorted((a for a in range(x.ndim) if a not in axes), key=x.stride, reverse=True)
    strides, count = [0] * x.ndim, 1
    for axis in reversed([*batch, *axes]):
        strides[axis], count = count, count * sizes[axis]
    return out.as_strided_(sizes, strides, out.storage_offset())


def symbolic_fft_shapes() -> AbstractContextManager[object]:
    """Keeps the shape rule of FFTs from resizing its result, which fails for a symbolic batch."""
    return patch("torch._meta_registrations._exec_fft", _restride_fft_result)


def direct_overlap_add_shape() -> AbstractContextManager[object]:
    """Gives `unfold_backward` a shape rule. PyTorch's traces a step for each sample of a frame."""

    def result(frames: torch.Tensor, sizes: Sequence[int], *_: int) -> torch.Tensor:
        return frames.new_empty(sizes)

    return patch.dict(decomposition_table, {torch.ops.aten.unfold_backward.default: result})


def has_autocast_kernel(op: OpOverload, device: str) -> bool:
    """Whether autocast casts this operator's operands on "cpu" or on "cuda"."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device.upper()}")


# The targets of graph nodes that are not operators

enter_autocast = torch.amp._enter_autocast
exit_autocast = torch.amp._exit_autocast
enter_inference_mode = torch.autograd.grad_mode._enter_inference_mode
exit_inference_mode = torch.autograd.grad_mode._exit_inference_mode
set_grad_enabled = _C._set_grad_enabled
get_data_attribute = _C._autograd._get_data_attr
fused_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd


assert_tensor = torch._assert_async
# The owner and the name of the native functions behind `pack_padded_sequence` and its inverse.
PACK, PAD = (torch._VF, "_pack_padded_sequence"), (torch._VF, "_pad_packed_sequence")


def flex_indexing(target: object, args: Sequence[Any]) -> Sequence[torch.Tensor] | None:
    """Returns the tensor and the indices, if a node of a `flex_attention` mod indexes a tensor."""
    is_wrapped = target is torch.ops.higher_order.flat_apply and str(args[2]).endswith(".ModIndex")
    return args[3:] if is_wrapped else None


def is_vmap_call(target: object) -> bool:
    """Whether a node's target is one of the functions with which export records a `vmap`."""
    return getattr(target, "__module__", None) == "torch._functorch.predispatch"


# Tensors

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")  # counts in-place writes
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
storage_id: Callable[[torch.Tensor], int] = _C._storage_id
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of
negated_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view


def set_is_parameter(fake: torch.Tensor, is_parameter: bool) -> None:
    """Sets what `isinstance(fake, nn.Parameter)` answers."""
    vars(fake)["_is_param"] = is_parameter


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


# Modules and global settings

MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # the dicts that hold a module's members

COMPILED_CALL = "_compiled_call_impl"  # the attribute that `nn.Module.compile` sets

# A getter and a setter for each global setting that has no public pair.
PRIVATE_SETTINGS = (
    (_C._get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32),
    (lambda: dict(vars(PRINT_OPTS)), vars(PRINT_OPTS).update),
)


def share_members(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Gives `target` the submodules, parameters and buffers of `source`, in tables of its own."""
    tables = (*MODULE_TABLES, "_non_persistent_buffers_set")
    vars(target).update({name: vars(source)[name].copy() for name in tables})


def has_user_hooks(module: torch.nn.Module) -> bool:
    """Whether a module has forward hooks, besides those that `ExportedProgram.module` adds."""
    return any(getattr(x, "__module__", "") != "torch.export._unlift" for x in call_hooks(module))


def call_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Lists the hooks that run before and after a module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def unpatched_call(module: torch.nn.Module) -> Callable[..., object]:
    """Returns `nn.Module.__call__` for this module, even while a tracer has replaced it."""
    return module._wrapped_call_impl


def unwrap_compiled(model: Callable[..., object]) -> Callable[..., object]:
    """Returns the module that `torch.compile` wrapped, and any other model as it is."""
    return getattr(model, "_orig_mod", model)


def unregister_pytree_class(kind: type) -> None:
    pytree._deregister_pytree_node(kind)
    if kind in fx_pytree.SUPPORTED_NODES:
        fx_pytree._deregister_pytree_flatten_spec(kind)


# Symbolic numbers

assume_true = torch._check


def sympy_expr(number: object) -> sympy.Expr:
    """Returns the SymPy expression of a number, whether it is symbolic or not."""
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)


def original_expr(size: torch.SymInt) -> sympy.Expr:
    """Returns a size's expression without the equalities that tracing has since substituted."""
    return size.node._expr


def shape_env_of(size: torch.SymInt) -> ShapeEnv:
    return size.node.shape_env


def is_always_one(size: object) -> bool:
    """Whether the ranges and the guards of a trace make a symbolic size equal to 1."""
    if not isinstance(size, torch.SymInt) or size.node.expr.is_Symbol or example_size(size) != 1:
        return False
    return symbolic_shapes.statically_known_true(size == 1)


def example_size(size: int | torch.SymInt) -> int:
    """Returns the value that a size had in tracing, or 2 if it depends on data."""
    return symbolic_shapes.optimization_hint(size, fallback=2)


def known_example(number: torch.SymInt) -> int | None:
    """Returns the value that a number had in tracing, or None if it depends on data."""
    return number.node.hint if number.node.has_hint() else None


def depends_on_data(example: object) -> bool:
    """Whether a traced value has a symbol that data decides, or is a tensor with known elements."""
    if isinstance(example, FakeTensor) and example.constant is not None:
        return True
    is_symbolic = isinstance(example, FakeTensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and symbolic_shapes.has_free_unbacked_symbols(example)  # type: ignore[arg-type]


def new_symbolic_size(environment: ShapeEnv, name: str, example: int) -> torch.SymInt:
    from torch._dynamo.source import ConstantSource

    kind = symbolic_shapes.DimDynamic.DYNAMIC
    symbol = environment.create_symbol(example, ConstantSource(name), kind)
    return environment.create_symintnode(symbol, hint=example)  # type: ignore[return-value]


def allow_size_one(size: torch.SymInt) -> None:
    """Stops PyTorch from simplifying as if a size were at least 2."""
    at_least_one = value_ranges.ValueRanges(1, numbers.int_oo)
    shape_env_of(size).var_to_range[sympy_expr(size)] = at_least_one


def integer_bounds(values: value_ranges.ValueRanges[sympy.Expr]) -> tuple[int | None, ...]:
    """Returns the lowest and the highest value of a symbol's range, with None for no limit."""
    return tuple(int(x) if x.is_Integer else None for x in (values.lower, values.upper))


def size_facts(environment: ShapeEnv) -> tuple[object, ...]:
    """Returns all that decides an environment's answers, but for its guards, in a fixed order."""
    asserts = environment.deferred_runtime_asserts.values()
    return (
        {symbol: (x.lower, x.upper) for symbol, x in environment.var_to_range.items()},
        environment.backed_var_to_val,
        environment.var_to_hint_override,
        environment.replacements,
        environment.unbacked_renamings,
        [x.expr for group in asserts for x in group],
        *(sorted(x, key=str) for x in (environment.divisible, environment.size_like)),
    )


def evaluate_sympy(expr: sympy.Expr, values: Mapping[sympy.Symbol, object]) -> int | torch.SymInt:
    """Computes a size with Python's operators, so that its symbols' values may be symbolic too."""
    return interp.sympy_interp(reference.PythonReferenceAnalysis, dict(values), expr)


def python_source(expr: sympy.Basic) -> str:
    """Prints an expression as Python code, which may refer to `math` and `torch`."""
    return printers.PythonPrinter().doprint(expr)


# PyTorch's own stack frames, by which `tracing.size_conditions` tells who asks about a size

TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
SYMBOLIC_NUMBER_FILES = (
    f"{TORCH_FOLDER}__init__.py",
    *(
        f"{TORCH_FOLDER}fx/experimental/{x}.py"
        for x in ("recording", "sym_node", "symbolic_shapes")
    ),
)
MIN_MAX_FILE = f"{TORCH_FOLDER}_export/non_strict_utils.py"  # export replaces these two builtins
DISPATCH_FUNCTIONS = ("__torch_dispatch__", "proxy_call")
# Matches the Python functions and C++ files that ask about sizes only to choose strides.
STRIDE_FUNCTIONS = re.compile(
    "contiguous|strides|non_overlapping|channels_last|memory_format|physical_perm|should_fold"
    "|_from_cache_entry|tensor_metadata|_reshape_view_helper|collapse_view"
    "|TensorUtils|Contiguity|LinearAlgebra"
)


# Tracing


def trace_fake(function: Callable[..., object], *examples: object) -> GraphModule:
    """Records the ATen operators that a function runs on fake tensors like `examples`."""
    sizes = (n for x in pytree.tree_leaves(examples) for n in getattr(x, "shape", [x]))
    is_symbolic = any(isinstance(n, torch.SymInt) for n in sizes)
    # Without the Python dispatcher, many shape rules are the C++ ones, which need plain integers.
    with enable_python_dispatcher() if is_symbolic else nullcontext(), silence_fake_errors():
        return proxy_tensor.make_fx(function, tracing_mode="fake")(*examples)


def patch_modules_in_one_thread() -> AbstractContextManager[object]:
    """Makes a tracer's replacements for `nn.Module`'s methods apply to its own thread alone."""
    original = _symbolic_trace._Patcher.patch_method

    def patch_method(
        patcher: Any, cls: type, name: str, traced: Any, *args: Any, **kw: Any
    ) -> None:
        usual, thread = getattr(cls, name), threading.get_ident()

        @wraps(usual)
        def method(*args: object, **kwargs: object) -> object:
            return (traced if threading.get_ident() == thread else usual)(*args, **kwargs)

        original(patcher, cls, name, method, *args, **kw)

    return patch.object(_symbolic_trace._Patcher, "patch_method", patch_method)


def functionalized(function: Callable[..., object]) -> Callable[..., object]:
    """Wraps a function so that tracing records pure operators in place of its in-place ones."""
    mode = functional_tensor.FunctionalTensorMode()
    pure = functional_tensor.dispatch_functionalize(function, mode)
    return lambda *values: pure(*values)  # the tracer misreads the wrapper's own signature


def is_recording() -> bool:
    """Whether operators that run at this point are recorded in a graph."""
    return proxy_tensor.get_proxy_mode() is not None


def recorded_node(tensor: torch.Tensor) -> Node | None:
    """Returns the node that stands for a tensor in the graph that is being recorded, if any."""
    mode = proxy_tensor.get_proxy_mode()
    slot = proxy_tensor.get_proxy_slot(tensor, mode.tracer, None) if mode else None
    return slot.proxy.node if slot else None


@contextmanager
def pause_tracing() -> Iterator[None]:
    """Lets code inside a trace compute with real tensors, unrecorded."""
    with fake_tensor.unset_fake_temporarily(), proxy_tensor.disable_proxy_modes_tracing():
        yield


@contextmanager
def disable_modes() -> Iterator[None]:
    """Turns off every dispatch mode and every function mode."""
    with _python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        yield


@contextmanager
def silence_fake_errors() -> Iterator[None]:
    """Stops fake tensors and symbolic sizes from logging each exception that they raise."""
    with (
        patch.object(fake_tensor.log, "disabled", True),
        patch.object(symbolic_shapes.log, "disabled", True),
    ):
        yield


def hide_frames_of(file: str) -> AbstractContextManager[object]:
    """Makes symbolic sizes look past a file's frames for the `assert` that is testing them."""
    files = symbolic_shapes.uninteresting_files() | {file}
    return patch.object(symbolic_shapes, "uninteresting_files", lambda: files)


def protect_real_tensors() -> AbstractContextManager[object]:
    """Stops fake mode from really running `add_` and a few like it when no operand is fake."""
    original = fake_tensor.should_allow_numbers_as_tensors

    def may_run(op: OpOverload) -> bool:
        return original(op) and not schema_of(op).is_mutable

    return patch.object(fake_tensor, "should_allow_numbers_as_tensors", may_run)


@contextmanager
def replace_stack_traces(frames: Callable[[], StackSummary]) -> Iterator[None]:
    """Makes export record `frames()` in each node's `stack_trace`, without reading the stack."""
    captured = SimpleNamespace(extract=lambda: SimpleNamespace(summary=frames))
    with (
        patch.object(torch.fx.proxy, "CapturedTraceback", captured),
        patch.object(proxy_tensor._ModuleStackTracer, "_filter_traceback_frames", lambda _, x: x),
    ):
        yield


# Export


def _ignore(*_: object, **__: object) -> None:
    pass


@contextmanager
def relax_export() -> Iterator[None]:
    """Turns off the parts of `torch.export` whose work `capture` does itself."""
    from torch._export import non_strict_utils
    from torch._export.passes import lift_constants_pass
    from torch.export import _trace

    original = lift_constants_pass._unused_constant

    def unused_constant(node: Node) -> list[Node] | None:
        """The original fails on a constant whose only use was a `detach` that export removed."""
        return original(node) if node.users else [node]

    with (
        # Export's own handling of assignments would undo or repeat ours.
        patch.object(_trace, "_detect_attribute_assignment", nullcontext),
        patch.object(_trace, "register_buffer_assignment_hook", _ignore),
        # A case's regions say for which sizes its graph holds, so export need not solve for that.
        patch.object(_trace, "produce_guards_and_solve_constraints", _ignore),
        patch.object(non_strict_utils, "_constrain_user_specified_dimhint_range", _ignore),
        patch.object(_trace, "print", _ignore, create=True),  # a failure prints the graph so far
        # Nothing reads a node's `tensor_meta`, and symbolic sizes make it slow to find.
        patch.object(proxy_tensor, "_extract_tensor_metadata", _ignore),
        patch.object(lift_constants_pass, "_unused_constant", unused_constant),
    ):
        yield


def map_inputs(function: Callable[[], object], arguments: dict[str, object]) -> dict[str, object]:
    """Builds a `dynamic_shapes` for named arguments, calling `function` for each flat input."""
    return dynamic_shapes._tree_map_with_path(lambda *_: function(), arguments, tree_name="inputs")


def flatten_dynamic_shapes(arguments: dict[str, object], shapes: Any) -> list[object]:
    """Validates a `dynamic_shapes`, and returns its entry for each flat input."""
    from torch._export.non_strict_utils import _flatten_dynamic_shapes

    arguments = pytree.tree_map_only(int, dynamic_shapes._IntWrapper, arguments)
    dynamic_shapes._check_dynamic_shapes(arguments, shapes)
    if not isinstance(shapes, dict):
        arguments = type(shapes)(arguments.values())
    return _flatten_dynamic_shapes(arguments, shapes)


def set_program_fields(program: ExportedProgram, **fields: object) -> None:
    """Assigns to a program's read-only properties, such as `graph_module`, with no validation."""
    for name, value in fields.items():
        if f"_{name}" not in vars(program):
            raise AttributeError(f"an ExportedProgram has no field {name}")
        setattr(program, f"_{name}", value)


guards_code: Callable[[ExportedProgram], list[str]] = attrgetter("_guards_code")


def load_programs(file: BinaryIO) -> dict[str, ExportedProgram]:
    """Reads a `.pt2` archive. `torch.export.load` would hide the reason for a failure."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(file).exported_programs


# Dynamo


def is_fullgraph() -> bool:
    """Whether Dynamo is tracing under `fullgraph=True`, so that the model has no other graph."""
    from torch._dynamo.symbolic_convert import tls

    return bool(getattr(getattr(tls, "current_tx", None), "one_graph", False))


def is_static_input(node: Node) -> bool:
    """Whether Dynamo has marked a placeholder as a tensor that a module holds."""
    return bool(node.meta.get("tensor_dict", {}).get(_STATIC_INPUT))


def mark_static_input(node: Node) -> None:
    node.meta["tensor_dict"] = {_STATIC_INPUT: "guarded"}


# Distributed tensors


def local_shard(value: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, unseen by autograd, or a plain tensor itself."""
    return getattr(value, "_local_tensor", value)


def dtensor_like(model: DTensor, shard: torch.Tensor) -> DTensor:
    """Wraps a shard in a DTensor that has the mesh, placements and global shape of `model`."""
    return type(model)(shard, model._spec, requires_grad=False)  # type: ignore[call-arg, arg-type]


def dtensor_spec_class() -> type | None:
    """Returns the class of a DTensor's layout, or None if nothing has imported DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module._dtensor_spec.DTensorSpec if module else None


def shard_extent(tensor: DTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shape of this rank's shard, and its offset in the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    return compute_local_shape_and_global_offset(tensor.shape, mesh, placements)


def process_group_named(name: str) -> ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
