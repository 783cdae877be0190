"""Compiles a model for an Arm CPU, and runs it under QEMU."""

import subprocess
from pathlib import Path

import numpy as np
import torch

import tessera_tvm as tessera
from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.runtime import container
from tests.system_tools import require

_SYSTEM_ROOT = "/usr/aarch64-linux-gnu"


def run_on_arm(source, inputs, folder, cpu, emulated="max", **options):
    """Returns the flat outputs and the assembly. QEMU stops at an unknown instruction."""
    require("aarch64", "qemu")
    model = tessera.compile(source, inputs, target=f"cpu:{cpu}", **options)
    model.save(folder / "model")
    artifact = container.read(folder / "model")
    specs = artifact.signature.outputs
    outputs = [np.zeros(spec.shape, numpy_dtype(spec.dtype)) for spec in specs]
    arrays = [artifact.weights, *map(to_numpy, inputs), *outputs]
    files = [folder / f"{number}.bin" for number in range(len(arrays))]
    for array, file in zip(arrays, files, strict=True):
        file.write_bytes(array.tobytes())
    (folder / "model.so").write_bytes(artifact.library)

    runner = Path(__file__).with_name("run_artifact.c")
    subprocess.run(["aarch64-linux-gnu-gcc", runner, "-o", folder / "run"], check=True)
    qemu = ["qemu-aarch64", "-cpu", emulated, "-L", _SYSTEM_ROOT, folder / "run"]
    sizes = map(str, (artifact.arena_bytes, len(inputs)))
    subprocess.run([*qemu, folder / "model.so", *sizes, *files], check=True, timeout=300)
    for output, file in zip(outputs, files[-len(outputs) :], strict=True):
        output[...] = np.fromfile(file, output.dtype).reshape(output.shape)
    assembly = str(model.inspect("target")).partition("; Assembly")[2]
    return list(map(torch.from_numpy, outputs)), assembly
