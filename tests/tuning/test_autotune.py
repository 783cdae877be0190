import pytest

import tessera_tvm as tessera
from tessera_tvm import autotune
from tessera_tvm.errors import AutotuneError, OptionError
from tests.tuning.kit import layer, slow_down_default


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")


def attention(**candidates):
    signature = autotune.signature(
        op="flash_attention",
        shape=(2, 24, 1024, 64),
        dtype="fp8_e4m3",
        mesh={"tp": 12, "dp": 1},
        arch="GB200",
        policy="stable",
    )
    constraints = {"HBM_util": "<0.85", "deterministic": True}
    return autotune.plan(candidates, ["latency", "bytes_moved"], constraints, signature=signature)


def test_a_search_for_a_gpu_that_is_not_here():
    request = attention(tiles=[(128, 128, 64), (64, 128, 64)], fuse_bias=[True, False])
    best = autotune.search(request, mode="hybrid")
    assert len(best.ranking) == 4 and best.config["fuse_bias"] and not best.measured
    assert best.plan["queries"] * best.plan["warps"] == best.config["tiles"][0]
    moved = {
        (x.config["tiles"][0], x.config["fuse_bias"]): x.metrics["bytes_moved"]
        for x in best.ranking
    }
    assert moved[128, True] < moved[64, True] < moved[64, False]
    (record,) = autotune.records()
    assert (record["key"]["arch"], record["key"]["mesh"]) == ("cuda:sm_100", "tp=12")
    assert record["key"]["shape"].startswith("2x1024x2x64") and record["kept"] is None


def test_a_measured_winner_is_used_by_compile(monkeypatch):
    slow_down_default(monkeypatch)
    signature = autotune.signature("matmul", (96, 384, 256))
    best = autotune.search(autotune.plan({"prefetches": [8, 1]}, signature=signature), "measured")
    assert best.measured and best.config == {"prefetches": 1}
    assert "reason: tuned" in tessera.import_model(layer()).lower("schedule")


def test_fused_and_unfused_candidates_are_both_measured():
    signature = autotune.signature("matmul", (8, 64, 32))
    best = autotune.search(autotune.plan({"fuse_bias": [True, False]}, signature=signature))
    assert [x.measured for x in best.ranking] == [True, True]
    assert len(autotune.records()[0]["trials"]) == 1


@pytest.mark.parametrize(
    ("op", "shape", "arch", "candidates"),
    [
        ("matmul", (512, 512, 512), "MI300X", {"tiles": [(64, 64, 32), (48, 48, 48)]}),
        ("conv2d", (1, 16, 14, 14, 64, 3), "cpu", {"tiles": [(64, 64, 64)]}),
        ("layernorm", (64, 512), "sm_90", {"threads": [128, 256], "fuse_bias": [False]}),
    ],
)
def test_other_operators_by_the_cost_model(op, shape, arch, candidates):
    signature = autotune.signature(op, shape, "fp16", arch=arch)
    best = autotune.search(
        autotune.plan(candidates, "bytes_moved", signature=signature), "cost model"
    )
    assert best.metrics["latency"] > 0 and not best.measured


def test_errors():
    tight = autotune.plan(
        {"stages": [2]}, constraints={"latency": "<1e-12"}, signature=attention().signature
    )
    for request, mode, code in [
        (attention(tiles=[(48, 48, 48)]), "hybrid", "E_TUNE_SPACE_EMPTY"),
        (tight, "cost_model", "E_TUNE_SPACE_EMPTY"),
        (attention(stages=[1]), "measured", "E_TUNE_MEASURE_FAIL"),
    ]:
        with pytest.raises(AutotuneError) as caught:
            autotune.search(request, mode)
        assert caught.value.code == code
    for wrong in (
        lambda: autotune.signature("matmul", (1, 2)),
        lambda: autotune.signature("matmul", (1, 2, 3), arch="abacus"),
        lambda: autotune.signature("matmul", (1, 2, 3), mesh={"TP": 2}),
        lambda: attention(fuse_bias=["no"]),
        lambda: autotune.search(attention(colour=[1])),
        lambda: autotune.search(attention(), "guess"),
    ):
        with pytest.raises(OptionError):
            wrong()
