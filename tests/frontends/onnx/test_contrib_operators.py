"""The com.microsoft operators that ONNX Runtime's transformer optimizer writes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tessera_tvm as tessera
from tessera_tvm.errors import ModelImportError, TesseraError
from tessera_tvm.frontends.onnx.default_attributes import DEFAULTS
from tests.frontends.onnx.kit import check, f32, i32, i64, integers, model_of, noise

MS = "com.microsoft"


def test_norms_and_activations():
    def feed(batch, length):
        ids = integers(batch, length, dtype=np.int32, low=0, high=1)
        mask = (np.arange(length) < np.arange(1, batch + 1)[:, None]).astype(np.int32)
        return {"x": noise(batch, length, 8), "ids": ids, "mask": mask}

    check(
        f"""a, mean, inverse, total = {MS}.SkipLayerNormalization<epsilon=0.01>(x, x, g, b, b)
        c, "", "", again = {MS}.SkipSimplifiedLayerNormalization(x, x, g, b)
        d = SimplifiedLayerNormalization(x, g)
        e, counts, sum = {MS}.EmbedLayerNormalization(ids, ids, t, t, t, g, b, mask)
        f = {MS}.Gelu(x)  h = {MS}.BiasGelu(x, b)  i = {MS}.FastGelu(x, b)  j = {MS}.QuickGelu(x)
        k = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, x)
        l = {MS}.FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, x)""",
        feed(2, 5),
        feed(1, 3),
        opset=16,
        g=noise(8),
        b=noise(8),
        t=noise(6, 8),
    )


def test_attention_with_masks_and_caches():
    def feed(batch, length, past):
        lengths = integers(batch, dtype=np.int32, low=1, high=length)
        return {
            "x": noise(batch, length, 8),
            "lengths": lengths,
            "past": noise(2, batch, 2, past, 4),
            "flags": (np.arange(length) < lengths[:, None]).astype(np.int32),
            "cache": noise(batch, 2, past, 4),
            "scores": noise(1, 2, length, length + past),
        }

    compiled = check(
        f"""a = {MS}.Attention<num_heads=2>(x, w, b, lengths)
        c = {MS}.Attention<num_heads=2, qkv_hidden_sizes=[6,6,12], mask_filter_value=-2.0>(x, w,
            b, flags)
        d, present = {MS}.Attention<num_heads=2, unidirectional=1, scale=0.1>(x, w, b, "", past)
        e = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, b, flags)
        f, keys, values = {MS}.MultiHeadAttention<num_heads=2>(x, x, x, "", "", scores, cache,
            cache)
        g = {MS}.MultiHeadAttention<num_heads=2>(x, cache, cache, b)""",
        feed(2, 5, 3),
        feed(3, 1, 6),
        w=noise(8, 24) / 2,
        b=noise(24),
    )
    assert str(compiled.inspect("graph")).count("tessera.attention") == 6


@pytest.mark.parametrize(
    "options",
    [
        "do_rotary=1",
        "do_rotary=1, rotary_interleaved=1, local_window_size=2, softcap=2.0, smooth_softmax=1",
    ],
)
def test_group_query_attention(options):
    def feed(length, room, ends):
        batch = len(ends)
        return {
            "q": noise(batch, length, 64),
            "k": noise(batch, length, 32),
            "v": noise(batch, length, 32),
            "past": noise(batch, 2, room, 16),
            "last": i32(ends) - 1,
            "total": i32(max(ends)),
        }

    check(
        f"""y, keys, values = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=2, {options}>
            (q, k, v, past, past, last, total, cos, sin)""",
        feed(4, 0, [4, 4]),
        feed(1, 5, [6, 3]),
        feed(3, 2, [5]),
        feed(1, 9, [4]),
        cos=np.cos(noise(12, 8)),
        sin=np.sin(noise(12, 8)),
    )


def test_convolution_and_gemm_fused_with_activations():
    check(
        f"""a = {MS}.FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, w, b)
        c = {MS}.FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, w, b, a)
        d = {MS}.FusedGemm<activation="HardSigmoid", activation_alpha=0.4, activation_beta=0.1,
            transA=1>(m, m, b)""",
        {"x": noise(1, 2, 4, 4), "m": noise(5, 3)},
        w=noise(3, 2, 2, 2),
        b=noise(3),
    )


def test_rotary_embedding():
    check(
        f"""a = {MS}.RotaryEmbedding(x, start, cos, sin)
        b = {MS}.RotaryEmbedding<interleaved=1>(x, places, cos, sin)
        c = {MS}.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, places, cos, sin)""",
        {"x": noise(2, 3, 16), "start": i64([2]), "places": i64([[0, 1, 2], [5, 3, 3]])},
        cos=noise(8, 2),
        sin=noise(8, 2),
    )


@pytest.mark.parametrize(
    ("node", "text"),
    [
        ("FusedGemm<transBatchA=1>(m, m)", "with the attribute transBatchA"),
        ("QLinearSoftmax<opset=13>(q, s, z, s)", "without the result's zero point"),
        ("QLinearReduceMean(q, s, z, s)", "missing a required .*argument: 'axes'"),
    ],
)
def test_converters_that_inherit_attributes_still_refuse_bad_nodes(node, text):
    feed = {"m": noise(2, 2), "q": integers(2, 2), "s": noise(), "z": integers()}
    with pytest.raises(ModelImportError, match=text):
        tessera.compile(model_of(f"y = {MS}.{node}", feed))


def test_every_attribute_may_be_spelled_at_its_default():
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        for name, value in DEFAULTS.get(schema.name, {}).items():
            attribute = schema.attributes.get(name) if schema.domain == "com.microsoft" else None
            stored = onnx.AttributeProto.FromString(attribute._default_value if attribute else b"")
            if stored.type:
                default = onnx.helper.get_attribute_value(stored)
                assert value == (default.decode() if isinstance(default, bytes) else default), name
    text = 'y = com.microsoft.FusedGemm<activation="Relu", activation_gamma={}>(a, b)'
    feed = {"a": noise(2, 3), "b": noise(3, 4)}
    check(text.format(0.0), feed)
    with pytest.raises(TesseraError, match="activation_gamma"):
        check(text.format(2.0), feed)


@pytest.mark.extended
def test_an_lstm_with_quantized_weights():
    """ONNX Runtime also rounds the inputs and states to 8 bits, so the reference is in floats."""
    feed, scales = {"x": noise(5, 2, 3)}, f32(np.linspace(0.002, 0.01, 16))[None]
    w, r = (integers(1, n, 16, dtype=np.int8) for n in (3, 4))
    text = f'y = {MS}.DynamicQuantizeLSTM<hidden_size=4>(x, w, r, "", "", "", "", "", s, z, s, z)'
    model = model_of(text, feed, w=w, r=r, s=scales, z=np.ones((1, 16), np.int8))
    w, r = ((f32(x) - 1).swapaxes(1, 2) * scales[..., None] for x in (w, r))
    expected = check("y = LSTM<hidden_size=4>(x, w, r)", feed, w=w, r=r)(**feed)
    np.testing.assert_allclose(tessera.compile(model)(**feed), expected, atol=1e-6)
