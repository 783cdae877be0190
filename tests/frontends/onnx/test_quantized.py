"""Quantized operators. A requantized result may round to the next step."""

import numpy as np
import onnx
import onnxruntime.quantization as tools
import pytest

import tessera_tvm as tessera
from tests.frontends.onnx.kit import check, compare, f32, i64, integers, model_of, noise

MS = "com.microsoft"


def test_long_integer_matmuls_are_exact():
    check(
        """y = MatMulInteger(a, b, zero, zeros)  z = ConvInteger<pads=[1,0,1,2]>(x, w, zero)
        general = MatMulInteger(short, tall)""",
        *(
            {
                "a": integers(2, 1100, low=240),
                "x": integers(1, 70, 4, 4, low=240),
                "zero": np.array(1, np.uint8),
                "short": integers(2, k),
                "tall": integers(k, 3),
            }
            for k in (3, 900)
        ),
        b=integers(1100, 3, low=240),
        zeros=np.array([0, 1, 2], np.uint8),
        w=integers(2, 70, 3, 3, low=240),
    )


def test_dynamic_quantization():
    check(
        f"""q, scale, zero = DynamicQuantizeLinear(x)
        a = {MS}.MatMulIntegerToFloat(q, w, scale, s, zero, z, b)
        c = {MS}.DynamicQuantizeMatMul(x, w, s, z, b)
        d = {MS}.QAttention<num_heads=2>(q, w, b, scale, s, "", zero, z)""",
        {"x": noise(2, 3, 8)},
        {"x": np.zeros((1, 2, 8), np.float32)},
        w=integers(8, 24),
        s=np.abs(noise(24)) / 100,
        z=integers(24),
        b=noise(24),
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_block_quantized_weights(bits):
    options = f"K=40, N=6, bits={bits}, block_size=16"
    check(
        f"""a = {MS}.MatMulNBits<{options}>(x, w, s)
        c = {MS}.MatMulNBits<{options}>(x, w, s, z, "", b)
        d = {MS}.GatherBlockQuantized<bits={bits}, block_size=16>(table, ids, s, z)""",
        {"x": noise(2, 3, 40), "ids": i64([[5, -2], [0, 1]])},
        w=integers(6, 3, 2 * bits),
        table=integers(6, 6 * bits),
        s=noise(6, 3) / 2**bits,
        z=integers(6, -(-3 * bits // 8)),
        b=noise(6),
    )


def test_qlinear_operators():
    given = "x, s, z"
    check(
        f"""a = {MS}.QLinearAdd({given}, y, t, z, t, z)  b = {MS}.QLinearMul({given}, y, t, z, t, z)
        c = {MS}.QLinearSigmoid({given}, u, z)  d = {MS}.QLinearLeakyRelu<alpha=0.2>({given}, t, z)
        e = {MS}.QLinearConcat<axis=1>(t, z, {given}, x, t, z)
        f = {MS}.QLinearSoftmax<opset=13, axis=1>({given}, u, o)
        g = {MS}.QLinearGlobalAveragePool<channels_last=1>({given}, s, z)
        h = {MS}.QLinearAveragePool<kernel_shape=[2,2], pads=[1,0,0,1]>({given}, s, z)""",
        {"x": integers(2, 3, 4, 5), "y": integers(5)},
        steps=1,
        s=f32(0.03),
        t=f32(0.07),
        u=f32(1 / 256),
        z=np.array(120, np.uint8),
        o=np.array(0, np.uint8),
    )


@pytest.mark.parametrize("form", [tools.QuantFormat.QDQ, tools.QuantFormat.QOperator])
def test_a_network_that_onnx_runtime_quantized(form, tmp_path):
    feed = {"x": noise(2, 3, 8, 8)}
    model = model_of(
        """a = Conv<pads=[1,1,1,1]>(x, w, b)  c = Relu(a)  d = Add(c, a)
        e = MaxPool<kernel_shape=[2,2]>(d)
        f = GlobalAveragePool(e)  g = Flatten(f)  y = Gemm<transB=1>(g, v, b)""",
        feed,
        w=noise(4, 3, 3, 3),
        b=noise(4),
        v=noise(4, 4),
    )

    class Calibration(tools.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    path, unsigned = tmp_path / "quantized.onnx", tools.QuantType.QUInt8
    model = onnx.shape_inference.infer_shapes(model)
    tools.quantize_static(
        model,
        path,
        Calibration(),
        form,
        per_channel=True,
        reduce_range=True,  # without VNNI, ONNX Runtime's own 8-bit accumulators saturate
        activation_type=unsigned,
        weight_type=unsigned,
    )
    compare(onnx.load(path), feed)


@pytest.mark.parametrize("to", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_floats_out_of_a_narrow_range_are_cast_as_the_reference_does(to):
    x = np.arange(-20, 20, dtype=np.float32)
    y = tessera.compile(model_of(f"y = Cast<to={to}>(x)", {"x": x}))(x)
    assert y.tolist() == x.astype(onnx.helper.tensor_dtype_to_np_dtype(to)).tolist()
