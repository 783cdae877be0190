"""Compares the standard operators with ONNX Runtime, on cases that can go silently wrong."""

import itertools

import numpy as np
import pytest

import tessera_tvm as tessera
from tests.frontends.onnx.kit import check, f32, i32, i64, integers, model_of, noise


def test_integers_and_bools():
    check(
        """neg = Neg(a)  div = Div(a, b)  floor = Mod(a, b)  trunc = Mod<fmod=1>(a, b)
        sign = Sign(a)  cube = Pow(a, three)  power = Pow(b, k)  clip = Clip(a, "", three)
        mean = ReduceMean(a)  l2 = ReduceL2(b)  bytes = Cast<to=2>(a)  flag = Cast<to=9>(a)
        shifted = BitShift<direction="LEFT">(bytes, two)
        any = ReduceMax(flag)  same = Equal(flag, flag)  sums = CumSum<reverse=1>(a, axis)""",
        {"a": i32([-7, 7, 0, 300]), "b": i32([2, -2, 3, 7]), "k": i32([0, 1, 2, 3])},
        three=i32(3),
        two=np.array(2, np.uint8),
        axis=i64(-1),
    )


def test_nan_infinity_and_rounding():
    check(
        """relu = Relu(x)  high = Max(x, y)  low = Min(y, x)  round = Round(x)  clip = Clip(x, zero)
        nan = IsNaN(x)  inf = IsInf<detect_negative=0>(x)  leaky = LeakyRelu(x)
        sigmoid = Sigmoid(x)
        soft = Softplus(x)  fmod = Mod<fmod=1>(x, y)  selu = Selu(x)  cut = ThresholdedRelu(x)""",
        {"x": f32([np.nan, np.inf, -np.inf, 0.5, 2.5, -1.5, 100, -100]), "y": noise(8)},
        zero=f32(0),
    )


def test_symbolic_sizes_broadcast_when_one_turns_out_to_be_1():
    compiled = check(
        """low = Min(a, b)  s = Shape(a)  wide = Expand(b, s)  t = Transpose<perm=[0,2,1]>(b)
        product = MatMul(a, t)  sum = Einsum<equation="bij,bij->bi">(a, b)""",
        *({"a": noise(m, 2, 3), "b": noise(n, 2, 3)} for m, n in [(2, 1), (1, 4), (3, 3)]),
    )
    with pytest.raises(tessera.errors.RuntimeError, match="cannot be broadcast"):
        compiled(noise(2, 2, 3), noise(3, 2, 3))


def test_empty_tensors():
    check(
        """sum = ReduceSum(x, axes)  high = ReduceMax(x, axes)  joined = Concat<axis=0>(x, x)
        t = Transpose(x)  gram = MatMul(t, x)  soft = Softmax(x)  found = NonZero(x)
        flat = Reshape(x, free)  back = Slice(x, free, far, axes, free)  tiled = Tile(x, twice)""",
        {"x": noise(4, 3)},
        {"x": noise(0, 3)},
        {"x": noise(1, 3)},
        axes=i64([0]),
        free=i64([-1]),
        far=i64([-(2**63)]),
        twice=i64([2, 2]),
    )


@pytest.mark.parametrize("symbolic", [False, True])
def test_slices_with_constant_bounds(symbolic):
    big = 2**63 - 1
    bounds = [
        (1, big, 1),
        (-3, -1, 1),
        (0, -2, 3),
        (-100, 100, 2),
        (4, 2, 1),
        (-1, -big, -2),
        (100, 1, -1),
        (-100, -big, -1),
        (2, big, big),
    ]
    check(
        " ".join(f"y{i} = Slice(x, c{i}_0, c{i}_1, axis, c{i}_2)" for i in range(len(bounds))),
        *({"x": noise(2, n)} for n in ([7, 1, 2, 12] if symbolic else [7])),
        axis=i64([-1]),
        **{f"c{i}_{j}": i64([v]) for i, row in enumerate(bounds) for j, v in enumerate(row)},
    )


def test_shapes_and_axes_at_run_time():
    def feed(shape, axis, start, end, step, pads):
        bounds = {"start": i64([start]), "end": i64([end]), "step": i64([step])}
        return {
            "x": noise(2, 3, 4),
            "shape": i64(shape),
            "axes": i64([axis]),
            "pads": i64(pads),
            "axis": i64(axis),
            **bounds,
        }

    compiled = check(
        """reshaped = Reshape(x, shape)  sliced = Slice(x, start, end, axes, step)
        mean = ReduceMean<keepdims=0>(x, axes)  sums = CumSum<exclusive=1>(x, axis)
        wider = Unsqueeze(x, axes)  back = Squeeze(wider, axes)  padded = Pad(x, pads, "", axes)""",
        feed([0, -1], 1, -1, -9, -2, [2, -1]),
        feed([-1, 8], -1, 1, 99, 1, [0, 3]),
    )
    for wrong in (
        feed([5, 5], 1, 0, 1, 1, [0, 0]),
        feed([0, -1], 3, 0, 1, 1, [0, 0]),
        feed([0, -1], 1, 0, 1, 0, [0, 0]),
    ):
        with pytest.raises(tessera.errors.RuntimeError):
            compiled(**wrong)


def test_gathers_and_scatters():
    compiled = check(
        """rows = Gather<axis=1>(x, i)  each = GatherElements<axis=1>(x, i)
        nd = GatherND<batch_dims=1>(x, j)
        put = ScatterElements<axis=1, reduction="add">(x, i, u)  last = Gather<axis=1>(x, minus)
        values, places = TopK<largest=0>(x, two)  hot = OneHot<axis=0>(i, depth, onoff)
        distinct, first, inverse, counts = Unique<sorted=0>(i)""",
        *(
            {
                "x": noise(2, n),
                "i": i64([[-1, 0, 0], [2, -3, 1]]),
                "j": i64([[-1], [2]]),
                "u": noise(2, 3),
            }
            for n in (3, 6)
        ),
        minus=i64(-1),
        two=i64([2]),
        depth=i64(3),
        onoff=f32([2, 5]),
    )
    with pytest.raises(tessera.errors.RuntimeError, match="index 9") as caught:
        compiled(noise(2, 3), i64([[9, 0, 0], [0, 0, 0]]), i64([[0], [0]]), noise(2, 3))
    assert caught.value.code == "E_ILLEGAL_ADDRESS"


@pytest.mark.parametrize("sizes", [[(8, 9)], [(8, 9), (7, 12)]], ids=["static", "symbolic"])
def test_windows(sizes):
    check(
        """lower = Conv<auto_pad="SAME_LOWER", strides=[2,3], group=2>(x, w, b)
        uneven = Conv<pads=[0,1,2,0], dilations=[2,1], group=2>(x, w)
        up = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0], group=2>(x, w, b)
        same = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)
        high, places = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1,
            storage_order=1>(x)
        mean = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,0], ceil_mode=1,
            count_include_pad=1>(x)
        inner = AveragePool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_UPPER">(x)
        lp = LpPool<kernel_shape=[2,2], p=3>(x)  mirrored = Pad<mode="reflect">(x, pads)""",
        *({"x": noise(2, 4, *size)} for size in sizes),
        w=noise(4, 2, 3, 2),
        b=noise(4),
        pads=i64([0, 0, 2, -1, 0, 0, -1, 3]),
    )


def test_resizing():
    check(
        """near = Resize(x, "", scales)
        cubic = Resize<mode="cubic", exclude_outside=1>(x, "", "", sizes)
        corners = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "",
            scales)
        smooth = Resize<mode="linear", antialias=1>(x, "", "", sizes)
        fitted = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, "", "", box)""",
        {"x": noise(1, 2, 7, 10)},
        {"x": noise(1, 2, 11, 5)},
        scales=f32([1, 1, 0.7, 2]),
        sizes=i64([1, 2, 4, 9]),
        box=i64([9, 9]),
    )


@pytest.mark.parametrize("opset", [7, 9])
def test_attributes_of_old_opsets(opset):
    upsample = (
        "Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"
        if opset == 7
        else 'Upsample<mode="linear">(x, scales)'
    )
    check(
        f"""soft = Softmax(x)  hard = Hardmax<axis=2>(x)  clip = Clip<min=-0.5>(x)  up = {upsample}
        cut = Slice<starts=[1], ends=[-1], axes=[3]>(x)  a, b = Split<axis=1, split=[1,2]>(x)
        pad = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)  top, at = TopK<k=2>(x)  kept = Dropout(x)
        wide = Unsqueeze<axes=[0,5]>(x)  sum = ReduceSum<axes=[1,3], keepdims=0>(x)
        local = LRN<size=3>(x)
        norm = BatchNormalization(x, p, p, p, p)""",
        {"x": noise(2, 3, 4, 4)},
        opset=opset,
        scales=f32([1, 1, 2, 1.5]),
        p=f32([0.5, 1, 2]),
    )


def test_resize_of_opset_10():
    check(
        'near = Resize(x, s)  linear = Resize<mode="linear">(x, s)',
        {"x": noise(1, 1, 5, 5)},
        opset=10,
        s=f32([1, 1, 0.7, 1.6]),
    )


def test_half_precision_accumulates_widely():
    feed = {"x": np.ones((2, 4096), np.float16)}
    compiled = tessera.compile(model_of("mean = ReduceMean(x)  norm = ReduceL2(x)", feed))
    np.testing.assert_allclose(np.ravel(compiled(**feed)), [1, 8192**0.5], rtol=1e-3)


def test_recurrent_layers():
    def feed(steps, lengths):
        return {
            "x": noise(steps, len(lengths), 3),
            "n": i32(lengths),
            "h": noise(2, len(lengths), 4),
        }

    shared = 'hidden_size=4, direction="bidirectional"'
    check(
        f"""a, ah, ac = LSTM<{shared}, clip=0.8>(x, w4, r4, b4, n, h, h, p)
        b, bh = GRU<{shared}, linear_before_reset=1>(x, w3, r3, b3, n, h)
        c, ch = GRU<{shared}, activations=["HardSigmoid","LeakyRelu","Sigmoid","Softsign"],
            activation_alpha=[0.3,0.1], activation_beta=[0.4]>(x, w3, r3)
        d, dh = RNN<{shared}>(x, w1, r1, b1, n, h)""",
        feed(4, [4, 2, 0]),
        feed(2, [1]),
        p=noise(2, 12),
        **{
            f"{name}{g}": noise(2, *dims)
            for g in (1, 3, 4)
            for name, dims in (("w", (4 * g, 3)), ("r", (4 * g, 4)), ("b", (8 * g,)))
        },
    )


def test_detection():
    def feed(count):
        corner = np.abs(noise(count, 2)) * 3
        boxes = np.concatenate([corner, corner + 1 + np.abs(noise(count, 2)) * 4], 1)
        return {
            "x": noise(2, 3, 8, 9),
            "boxes": boxes,
            "scores": noise(1, 2, count),
            "images": integers(count, dtype=np.int64, low=0, high=1),
        }

    check(
        """batched = Unsqueeze(boxes, zero)
        kept = NonMaxSuppression(batched, scores, most, overlap, least)
        mean = RoiAlign<output_height=2, output_width=3>(x, boxes, images)
        first = Cast<to=1>(images)  column = Unsqueeze(first, one)
        rois = Concat<axis=1>(column, boxes)  pooled = MaxRoiPool<pooled_shape=[2,3]>(x, rois)
        high = RoiAlign<mode="max", sampling_ratio=2, spatial_scale=0.5>(x, boxes, images)""",
        feed(30),
        feed(1),
        zero=i64([0]),
        one=i64([1]),
        most=i64([9]),
        overlap=f32([0.3]),
        least=f32([-0.5]),
    )


def test_long_fourier_transforms_are_factored():
    feed = {"x": noise(2, 8400, 1)}
    compiled = tessera.compile(model_of("y = DFT<onesided=1>(x)", feed))
    np.testing.assert_allclose(
        compiled(**feed).view(np.complex64), np.fft.rfft(feed["x"], axis=1), atol=1e-4
    )


@pytest.mark.extended
def test_fourier_transforms_of_a_fixed_length_keep_their_dtype():
    feed = {"x": noise(2, 300, 1), "window": noise(40), "z": noise(3, 21, 2)}
    text = "frames = STFT(x, hop, window)  y = DFT<onesided=1, inverse=1>(z)"
    compiled = tessera.compile(model_of(text, feed, hop=np.array(16)))
    frames, y = compiled(**feed)
    pieces = np.lib.stride_tricks.sliding_window_view(feed["x"][..., 0], 40, 1)[:, ::16]
    wanted = np.fft.rfft(pieces * feed["window"])
    np.testing.assert_allclose(frames.view(np.complex64)[..., 0], wanted, atol=1e-5)
    np.testing.assert_allclose(y, np.fft.irfft(feed["z"].view(np.complex64), axis=1), atol=1e-6)
    assert "float64" not in compiled.inspect("graph")


def test_random_operators_follow_their_distributions_and_change_with_each_call():
    feed = {
        "x": np.full(20000, 0.25, np.float32),
        "logits": np.log(f32([[0.1, 0.9]])),
        "on": np.array(True),
    }
    model = model_of(
        """u = RandomUniformLike<low=2.0, high=4.0>(x)
        n = RandomNormal<shape=[20000], mean=1.0, scale=3.0>()
        b = Bernoulli<seed=1.0>(x)  m = Multinomial<sample_size=20000>(logits)
        d = Dropout(x, "", on)""",
        feed,
    )
    compiled = tessera.compile(model)
    first, second = compiled(**feed), compiled(**feed)
    np.testing.assert_allclose([x.mean() for x in first], [3, 1, 0.25, 0.9, 0.25], rtol=0.08)
    np.testing.assert_allclose([x.std() for x in first], [3**-0.5, 3, 0.433, 0.3, 0.25], rtol=0.05)
    assert not any(map(np.array_equal, first, second))


@pytest.mark.parametrize(
    ("node", "least"),
    [
        ("Conv<strides=[2]>(x, w)", 3),
        ("ConvTranspose<pads=[2,2]>(x, w)", 3),
        ("MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>(x)", 2),
        ("AveragePool<kernel_shape=[3], pads=[2,2]>(x)", 1),
        ("GlobalMaxPool(x)", 1),
    ],
)
def test_an_input_too_small_for_one_window_is_refused(node, least):
    weight, small = noise(1, 1, 3), noise(1, 1, least - 1)
    compiled = check(f"y = {node}", {"x": noise(1, 1, least)}, {"x": noise(1, 1, 8)}, w=weight)
    with pytest.raises(tessera.errors.RuntimeError, match="E_SHAPE_MISMATCH"):
        compiled(small)
    with pytest.raises(tessera.errors.ModelImportError, match="E_SHAPE_MISMATCH"):
        tessera.compile(model_of(f"y = {node}", {"x": small}, w=weight))


def test_a_convolution_of_an_empty_input_reads_only_padding():
    bias = noise(1)
    model = model_of(
        "y = Conv<pads=[2,2]>(x, w, b)", {"x": noise(1, 1, 0)}, w=noise(1, 1, 3), b=bias
    )
    np.testing.assert_array_equal(tessera.compile(model)(noise(1, 1, 0)), np.full((1, 1, 2), bias))


def test_resizing_spreads_nan_as_onnx_runtime_does():
    x = noise(1, 2, 4, 5)
    x[0, 0, 1, 1] = x[0, 1, 2, 3] = np.nan
    check(
        """linear = Resize<mode="linear">(x, "", "", sizes)
        corners = Resize<mode="linear", coordinate_transformation_mode="align_corners">(
            x, "", "", sizes)
        cubic = Resize<mode="cubic">(x, "", "", sizes)""",
        {"x": x},
        sizes=i64([1, 2, 12, 9]),
    )


def test_nearest_resizing_breaks_ties_as_onnx_runtime_does():
    modes = [
        ("half_pixel", "round_prefer_floor"),
        ("asymmetric", "round_prefer_ceil"),
        ("half_pixel_symmetric", "floor"),
    ]
    nodes = (
        f'{mode} = Resize<coordinate_transformation_mode="{mode}", nearest_mode="{rounding}">'
        '(x, "", "", sizes)'
        for mode, rounding in modes
    )
    pairs = itertools.product(range(2, 22), range(1, 44))
    check(" ".join(nodes), *({"x": noise(1, n), "sizes": i64([1, size])} for n, size in pairs))


def test_a_grid_may_hold_nan_and_infinity():
    grid = f32([[[[np.nan, 0.3], [np.inf, 0.2], [0.1, -np.inf]]]])
    check("y = GridSample(x, grid)", {"x": noise(1, 1, 3, 4), "grid": grid})
