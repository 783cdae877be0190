"""Small models as files, and a way to see which of them get compiled."""

import os
import subprocess
import sys

import numpy as np
import onnx
from onnx import numpy_helper, parser

from tessera_tvm.base import config
from tessera_tvm.caching import writer

X = np.linspace(-1, 1, 3 * 160, dtype=np.float32).reshape(3, 160)


def weights(seed=0):
    """Returns two matrices, each of which is large enough for a blob of its own."""
    return list(np.random.default_rng(seed).standard_normal((2, 160, 160), np.float32) / 8)


def expected(first, second, x=X):
    return np.maximum(x @ first, 0) @ second


def save(path, first, second, rows="N", **options):
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18], doc_string: "two layers">
        net (float[{rows}, 160] x) => (float[{rows}, 160] y) {{
            h = MatMul(x, first)  a = Relu(h)  y = MatMul(a, second)
        }}
    """)
    model.graph.initializer.extend(
        map(numpy_helper.from_array, (first, second), ("first", "second"))
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **options)
    return path


def overwrite(path, old, new):
    """Replaces some bytes of a file in place, and keeps its size and its times."""
    status, offset = path.stat(), path.read_bytes().index(old)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def stored_files(pattern="*"):
    writer.wait()
    return set(config.model_folder().glob(pattern))


def python(program, *arguments):
    """Starts a new process, which uses the same cache."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.strip()
