"""Builds small ONNX models from text, compiles them, and compares them with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import tessera_tvm as tessera

_RANDOM = np.random.default_rng(0)


def noise(*shape, dtype=np.float32):
    return np.asarray(_RANDOM.standard_normal(shape)).astype(dtype)


def integers(*shape, dtype=np.uint8, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return _RANDOM.integers(low, high, shape, dtype, endpoint=True)


def i64(values):
    return np.array(values, np.int64)


def i32(values):
    return np.array(values, np.int32)


def f32(values):
    return np.array(values, np.float32)


def model_of(nodes, *feeds, opset=21, **constants):
    """Builds a model whose outputs are the values that no node reads.

    A size that differs between `feeds` is symbolic, and sizes that always agree share a symbol.
    """
    graph = onnx.parser.parse_graph(f"test () => () {{ {nodes} }}")
    for name, first in feeds[0].items():
        columns = zip(*(feed[name].shape for feed in feeds), strict=True)
        dims = [c[0] if len(set(c)) == 1 else "n" + "_".join(map(str, c)) for c in columns]
        code = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, code, dims))
    graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    read = {"", *(name for node in graph.node for name in node.input)}
    made = [name for node in graph.node for name in node.output]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in made if name not in read)
    versions = {"": opset, "com.microsoft": 1} | ({"ai.onnx.ml": 3} if ".ml." in nodes else {})
    domains = [onnx.helper.make_opsetid(*x) for x in versions.items()]
    return onnx.helper.make_model(graph, opset_imports=domains, ir_version=10)


def compare(model, *feeds, tolerance=2e-5, steps=0):
    """Compares with ONNX Runtime and returns the compiled model. Integers may differ by `steps`."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    compiled, problems = tessera.compile(model, threads=1), []
    for call, feed in enumerate(feeds):
        results = compiled(**feed)
        results = results if isinstance(results, tuple) else (results,)
        for info, got, want in zip(
            model.graph.output, results, session.run(None, feed), strict=True
        ):
            where = f"{info.name} in call {call}"
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                problems.append(f"{where} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
                continue
            rtol, atol = (tolerance, tolerance) if want.dtype.kind == "f" else (0, steps)
            if (bad := ~np.isclose(got, want, rtol, atol, equal_nan=True)).any():
                problems.append(f"{where} has {got[bad][:4]} for {want[bad][:4]}")
    assert not problems, "\n".join(problems)
    return compiled


def check(nodes, *feeds, opset=21, tolerance=2e-5, steps=0, **constants):
    model = model_of(nodes, *feeds, opset=opset, **constants)
    return compare(model, *feeds, tolerance=tolerance, steps=steps)
