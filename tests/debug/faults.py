"""A corpus of faults. Each returns the arguments for triage, and may patch the compiler."""

import ctypes
import dataclasses
import math
import os
import signal
import sys
import time
from collections.abc import Callable

import numpy as np
import onnx
import torch
import tvm
from torch import nn
from tvm import relax, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.torch.importer import walker
from tessera_tvm.ir import loops
from tessera_tvm.ir.builder import dtype, scalar
from tessera_tvm.ir.graph import op_name
from tessera_tvm.passes import pipeline
from tessera_tvm.passes.rewrite import Rule, rewriter
from tessera_tvm.passes.schedule import grouping
from tessera_tvm.schedules.families import FAMILIES
from tests.family_kit import patch_family
from tests.relax_kit import module_of

X = torch.linspace(-2, 2, 48).view(3, 16)
HUNG = -1  # an eventfd that each hang signals; see `time_runs_out_at_a_hang`


@dataclasses.dataclass
class Fault:
    build: Callable
    phase: str
    category: str
    code: str
    pass_name: str = ""  # the pass that triage names
    culprit: str = ""  # the pass that bisect finds, where triage cannot
    workaround: dict | None = None


FAULTS = {}


def fault(*fields, **more):
    def register(build):
        FAULTS[build.__name__] = Fault(build, *fields, **more)
        return build

    return register


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8), nn.Sigmoid()).eval()


def case(source, *inputs, **options):
    return source, inputs or None, options


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "my": 1]> g {text}')


def segfault(*_):
    ctypes.string_at(8)


def hang(*_):
    time.sleep(os.eventfd_write(HUNG, 1) or 1000)


def leak(*_):
    kept = b"x" * (450 << 20)
    time.sleep(1000)
    return kept


def user_pass(action, name="Mine"):
    return tvm.transform.module_pass(lambda m, _: action(m) or m, opt_level=0, name=name)


def replacing(old, new, name="Mine"):
    """A user's pass that swaps one operator for another."""

    @relax.expr_functor.mutator
    class Swap(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return new(*call.args) if op_name(call) == old else call

    return relax.transform.function_pass(lambda f, m, _: Swap(m).visit_expr(f), 0, name=name)


def edit_step(patch, name, **changes):
    def edited(steps):
        fields = {s.name: {k: change(s) for k, change in changes.items()} for s in steps}
        return tuple(dataclasses.replace(s, **fields[name]) if s.name == name else s for s in steps)

    patch.setattr(pipeline, "SANITIZE", edited(pipeline.SANITIZE))
    for level, steps in pipeline.LEVELS.items():
        patch.setitem(pipeline.LEVELS, level, edited(steps))


def plant(patch, step, operator, apply, name="planted", required=False):
    rule = Rule(name, frozenset([operator]), apply, required)
    edit_step(patch, step, rules=lambda s: (rule, *s.rules))


def without(patch, name):
    edit_step(patch, "sanitize", rules=lambda s: [r for r in s.rules if r.name != name])


def slightly_wrong(call):
    """Scales an operator's result by 1.01, only once for each operator."""
    if rewriter().notes.setdefault(rewriter().origin, call) is not call:
        return None
    return R.multiply(call, scalar(1.01, dtype(call)))


def in_tuned_matmul(patch, damage):
    """Appends `damage` to each matmul kernel, except one that has the unoptimized plan."""
    original = FAMILIES["matmul"].cpu

    def emit(kernel, plan):
        original.emit(kernel, plan)
        if plan.rows > 1:
            damage(kernel)

    patch_family(patch, "matmul", emit=emit)


def far_store(kernel):
    kernel.e.put(kernel.results[0], 1 << 44, tirx.const(0, "float32"))


def spin(kernel):
    one = tirx.const(1, "uint64")
    kernel.e.add(tirx.Evaluate(tirx.call_extern("int32", "eventfd_write", HUNG, one)))
    with kernel.e.loop_while(tirx.call_extern("int32", "getpid") > 0):
        kernel.e.add(tirx.Evaluate(0))


PLANTED, PLAIN = {"disabled_passes": ["planted"]}, {"disabled_passes": ["plan_matmul"]}
NO_EXTRA = {"extra_passes": []}


# Export


@fault("export", "environment", "E_EXPORT_FAILED")
def missing_file(_):
    return case("no/such/model.onnx")


@fault("export", "environment", "E_EXPORT_FAILED")
def not_a_model(_):
    return case(sys.executable)


@fault("export", "environment", "E_EXPORT_FAILED")
def missing_package(_):
    return case(lambda x: __import__("no_such_package"), X)


@fault("export", "assertion", "E_EXPORT_FAILED")
def failed_assert(_):
    def model(x):
        assert x.ndim == 3

    return case(model, X)


@fault("export", "unsupported_op", "E_EXPORT_FAILED")
def branch_on_a_value(_):
    return case(lambda x: x if x.sum() > 0 else -x, X)


@fault("export", "device_mismatch", "E_EXPORT_FAILED")
def two_devices(_):
    return case(lambda x: x + torch.ones(16, device="meta"), X)


@fault("export", "dtype_mismatch", "E_EXPORT_FAILED")
def double_into_a_float_convolution(_):
    return case(nn.Conv1d(3, 2, 3).eval(), X.double())


@fault("export", "native_error", "E_EXPORT_FAILED")
def axis_out_of_range(_):
    return case(lambda x: x.sum(5), X)


@fault("export", "native_error", "E_CRASH")
def segfault_in_the_model(_):
    return case(segfault, X)


@fault("export", "native_error", "E_CRASH")
def exit_in_the_model(_):
    return case(lambda x: os._exit(3), X)


@fault("export", "timeout", "E_TIMEOUT")
def hang_in_the_model(_):
    return case(lambda x: time.sleep(1000), X, timeout=0.5)  # by the real clock


@fault("export", "environment", "E_OOM")
def killed_by_the_system(_):
    return case(lambda x: os.kill(os.getpid(), signal.SIGKILL), X)


# Import


@torch.library.custom_op("faults::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@fault("import", "unsupported_op", "E_UNSUPPORTED_OP")
def custom_torch_operator(_):
    return case(lambda x: twice(x.relu()).tanh(), X)


@fault("import", "unsupported_op", "E_UNSUPPORTED_OP")
def custom_onnx_operator(_):
    return case(graph("(float[3] x) => (float[3] z) {a = Relu(x) y = my.Odd(a) z = Tanh(y)}"))


@fault("import", "dtype_mismatch", "E_GRAPH_INVALID")
def float_plus_bool(_):
    return case(graph("(float[3] x, bool[3] m) => (float[3] y) {y = Add(x, m)}"))


@fault("import", "assertion", "E_SHAPE_MISMATCH")
def sizes_that_do_not_broadcast(_):
    return case(graph("(float[3] x, float[4] b) => (float[4] y) {y = Add(x, b)}"))


@fault("import", "assertion", "E_GRAPH_INVALID")
def dangling_value(_):
    return case(graph("(float[3] x) => (float[3] y) {y = Add(x, lost)}"))


@fault("import", "native_error", "E_CRASH")
def abort_in_a_converter(patch):
    patch.setattr(walker, "converter_of", lambda _: os.abort())
    return case(net(), X)


@fault("import", "timeout", "E_TIMEOUT")
def hang_in_a_converter(patch):
    patch.setattr(walker, "converter_of", hang)
    return case(torch.export.export(net(), (X,)))


# Compile


@fault("compile", "environment", "E_TOOLCHAIN")
def no_c_compiler(patch):
    patch.setenv("CC", "no-such-cc")
    return case(net(), X)


@fault("compile", "dtype_mismatch", "E_GRAPH_INVALID", "LegalizeOps")
def stock_maximum_of_bools(patch):
    without(patch, "bool_reduction")
    return case(module_of(R.max, X.numpy() > 0), extra_passes=[relax.transform.LegalizeOps()])


@fault("compile", "unsupported_op", "E_UNSUPPORTED_OP", "legalize")
def stock_sort(patch):
    without(patch, "stable_sort")
    return case(module_of(R.sort, X.numpy()))


@fault("compile", "dtype_mismatch", "E_GRAPH_INVALID", "Mine", workaround=NO_EXTRA)
def pass_mixes_dtypes(_):
    broken = replacing("tanh", lambda x: R.add(x, R.astype(x, "int32")))
    return case(net(), X, extra_passes=[broken])


@fault("compile", "assertion", "E_GRAPH_INVALID", "Mine", workaround=NO_EXTRA)
def pass_raises(_):
    return case(net(), X, extra_passes=[user_pass(lambda _: {}["lost"])])


@fault("compile", "native_error", "E_CRASH", "Mine", workaround=NO_EXTRA)
def pass_crashes(_):
    return case(net(), X, extra_passes=[user_pass(segfault)])


@fault("compile", "native_error", "E_MISALIGNED_ACCESS", "Mine")
def pass_meets_a_bus_error(_):
    return case(net(), X, extra_passes=[user_pass(lambda _: signal.raise_signal(signal.SIGBUS))])


@fault("compile", "environment", "E_OOM", "Mine")
def pass_leaks_memory(_):
    return case(net(), X, extra_passes=[user_pass(leak)], memory_limit=400 << 20)


@fault("compile", "assertion", "E_GRAPH_INVALID", "recognize", workaround=PLANTED)
def rule_raises(patch):
    plant(patch, "recognize", "tanh", lambda _: {}[0])
    return case(net(), X)


@fault("compile", "native_error", "E_CRASH", "fold_batch_norm", workaround=PLANTED)
def rule_crashes(patch):
    plant(patch, "fold_batch_norm", "sigmoid", segfault)
    return case(net(), X)


@fault("compile", "timeout", "E_TIMEOUT", "simplify")
def rule_hangs(patch):
    plant(patch, "simplify", "tanh", hang)
    return case(module_of(R.tanh, X.numpy()))


@fault(
    "compile", "assertion", "E_SCHEDULE_FUSE_FAIL", "fuse", workaround={"disabled_passes": ["fuse"]}
)
def fusion_raises(patch):
    patch.setattr(grouping, "fused_operators", lambda _: {}[0])
    return case(net(), X)


@fault("compile", "assertion", "E_TILE_LOWERING", "emit_kernels", "plan_kernels", PLAIN)
def schedule_raises(patch):
    in_tuned_matmul(patch, lambda _: 1 / 0)
    return case(net(), X)


@fault("compile", "native_error", "E_TARGET_CODEGEN", "generate_code", "plan_kernels", PLAIN)
def llvm_refuses_a_kernel(patch):
    undefined = tirx.Var("undefined", "int64")
    in_tuned_matmul(patch, lambda k: k.e.put(k.results[0], undefined, tirx.const(0, "float32")))
    return case(net(), X)


# Run


@fault("run", "native_error", "E_ILLEGAL_ADDRESS")
def token_out_of_range(_):
    return case(nn.Embedding(10, 4).eval(), torch.tensor([3, 10]))


@fault("run", "native_error", "E_DIVISION_BY_ZERO")
def integer_over_zero(_):
    return case(lambda a, b: a // b, torch.tensor([3]), torch.tensor([0]))


@fault("run", "assertion", "E_ASSERTION_FAILED")
def failed_run_time_assert(_):
    def model(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x + 1

    return case(model, X)


@fault("run", "assertion", "E_LAUNCH_INVALID_SHAPE")
def input_of_another_shape(_):
    return case(torch.export.export(net(), (X,)), X[:2])


@fault("run", "dtype_mismatch", "E_LAUNCH_INVALID_DTYPE")
def input_of_another_dtype(_):
    return case(torch.export.export(net(), (X,)), X.half())


@fault("run", "device_mismatch", "E_LAUNCH_DEVICE_MISMATCH")
def input_on_another_device(_):
    return case(torch.export.export(net(), (X,)), X.to("meta"))


@fault("run", "environment", "E_OOM")
def result_too_large(_):
    return case(graph("(int64[1] n) => (float[N] y) {y = ConstantOfShape(n)}"), np.array([1 << 39]))


@fault("run", "native_error", "E_CRASH")
def stock_gather_far_outside(patch):
    without(patch, "guard_gather_elements")
    inputs = X.numpy(), np.full((3, 1), 1 << 42)
    return case(module_of(lambda x, i: R.gather_elements(x, i, 1), *inputs), *inputs)


@fault("run", "native_error", "E_CRASH", "", "plan_kernels", PLAIN)
def kernel_crashes(patch):
    in_tuned_matmul(patch, far_store)
    return case(net(), X)


@fault("run", "native_error", "E_ILLEGAL_ADDRESS")
def kernel_assertion(patch):
    patch.setenv("TESSERA_KERNEL_ASSERT", "1")
    return kernel_crashes(patch)


@fault("run", "timeout", "E_TIMEOUT")
def kernel_hangs(patch):
    in_tuned_matmul(patch, spin)
    return case(module_of(lambda x: R.matmul(x, relax.const(X.T.numpy())), X.numpy()))


# Verify


@fault("verify", "numerical_mismatch", "E_VERIFY_MISMATCH", "", "merge_qkv", PLANTED)
def wrong_rewrite(patch):
    plant(patch, "merge_qkv", "tanh", slightly_wrong)
    return case(net(), X)


@fault("verify", "numerical_mismatch", "E_VERIFY_MISMATCH", "", "pack_weights", PLANTED)
def wrong_rewrite_of_an_onnx_model(patch):
    plant(patch, "pack_weights", "exp", slightly_wrong)
    return case(
        graph("(float[9] x) => (float[9] z) {a = Sin(x) b = Exp(a) c = Add(a, b) z = Abs(c)}")
    )


@fault("verify", "numerical_mismatch", "E_VERIFY_MISMATCH", "", "sanitize")
def wrong_sanitizer(patch):
    plant(patch, "sanitize", "tanh", slightly_wrong, required=True)
    return case(net(), X)


@fault("verify", "numerical_mismatch", "E_VERIFY_MISMATCH", "", "plan_kernels", PLAIN)
def wrong_plan(patch):
    in_tuned_matmul(patch, lambda k: k.e.put(k.results[0], 0, loops.load(k.results[0], 0) + 1.0))
    return case(net(), X)


@fault("verify", "numerical_mismatch", "E_NAN_INF", "", "Mine", NO_EXTRA)
def pass_makes_nan(_):
    return case(net(), X, extra_passes=[replacing("tanh", R.sqrt)])


@fault("verify", "numerical_mismatch", "E_VERIFY_MISMATCH", "", "LegalizeOps", NO_EXTRA)
def stock_maximum_drops_nan(_):
    inputs = torch.tensor([math.nan, 1]), torch.tensor([2, math.nan])
    return case(torch.maximum, *inputs, extra_passes=[relax.transform.LegalizeOps()])


@fault("verify", "numerical_mismatch", "E_VERIFY_MISMATCH")
def model_differs_when_traced(_):
    return case(lambda x: x + torch.compiler.is_exporting(), X)


@fault("verify", "dtype_mismatch", "E_VERIFY_MISMATCH")
def model_gives_another_dtype_when_traced(_):
    return case(lambda x: x.double() if torch.compiler.is_exporting() else x + 1, X)


@fault("verify", "environment", "E_REFERENCE_FAILED")
def reference_cannot_run(_):
    return case(lambda x: x + 1 if torch.compiler.is_exporting() else __import__("no_such"), X)


@fault("verify", "native_error", "E_CRASH")
def reference_crashes(_):
    return case(lambda x: x + 1 if torch.compiler.is_exporting() else segfault(), X)
