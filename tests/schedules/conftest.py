import dataclasses

import pytest

from tessera_tvm.base.target import resolve


def _shaped(name):
    """Returns a target that gets another CPU's plans but runs here, with vectors split by LLVM."""
    host, other = resolve("cpu", 2), resolve(name, 2)
    if other.triple == host.triple and set(other.features) <= set(host.features):
        return other
    fields = ("vector_bytes", "registers", "l1_bytes", "l2_bytes")
    return dataclasses.replace(host, **{field: getattr(other, field) for field in fields})


@pytest.fixture(params=["x86-64-v3", "x86-64-v4", "aarch64"])
def target(request):
    return _shaped(f"cpu:{request.param}")
