"""Runs the C++ example on arrays."""

import re
import subprocess

import numpy as np

SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def run_example(program, model, *inputs, launcher=()):
    """Runs the example program. The files of its inputs and outputs go beside the model."""
    arguments = []
    for n, array in enumerate(inputs):
        array.tofile(model.with_name(f"input{n}.bin"))
        arguments.append(f"{array.dtype}:{'x'.join(map(str, array.shape))}:input{n}.bin")
    command = [*launcher, program, model, *arguments]
    return subprocess.run(command, cwd=model.parent, capture_output=True, text=True, timeout=120)


def outputs_of(result, folder):
    assert result.returncode == 0, result.stderr
    return [
        np.fromfile(folder / name, dtype).reshape([int(n) for n in shape.split("x") if n])
        for dtype, shape, name in re.findall(r" (\w+):([\dx]*):(\S+)$", result.stdout, re.MULTILINE)
    ]


def failure_of(result):
    """Returns the code, message and place of the error that the example printed."""
    assert result.returncode == 1 and "Sanitizer" not in result.stderr, result
    return re.search(r"(E_\w+): (.*)\n  where: (.+)\n  hints: .+", result.stderr).groups()


def contents(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]
