import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.families.winograd import cpu
from tests.relax_kit import module_of, noise

OUTLIERS = np.nan, np.inf, -np.inf, 1e10, -9999, 3e38


def compiled(w, image, padding=1, epilogue=lambda y, x: y, **options):
    def layer(x):
        return epilogue(R.nn.conv2d(x, const(w), padding=padding), x)

    model = tessera.compile(module_of(layer, (("n", *image[1:]), "float32")), **options)
    assert "# plan: winograd" in model.inspect("schedule")
    return model


def check(actual, x, w, padding=1, epilogue=lambda y: y):
    """Allows each result an error that is relative to the values in its own window."""
    x, w = torch.tensor(x).double(), torch.tensor(w).double()
    expected = epilogue(F.conv2d(x, w, padding=padding)).float().numpy()
    scale = F.conv2d(x.square(), w.square(), padding=padding).sqrt().numpy()
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    errors = np.abs(actual[finite] - expected[finite])
    assert (errors <= 1e-4 * np.nan_to_num(scale[finite])).all()


@pytest.mark.parametrize(
    ("image", "columns", "padding", "tile"),
    [((2, 70, 30, 27), 75, 1, 4), ((1, 256, 13, 14), 200, (0, 2), 2)],
)
@pytest.mark.extended
def test_an_outlier_reaches_only_its_own_windows(target, image, columns, padding, tile):
    x, w = noise(*image), noise(columns, image[1], 3, 3) / 8
    w[::3, :, 1] = 0  # so some results ignore an outlier that lies in their window
    model = compiled(w, image, padding, lambda y, _: R.nn.relu(y), target=target)
    assert f"tile={tile}" in model.inspect("schedule") or target.vector_bytes < 64
    check(model(x), x, w, padding, torch.relu)
    places = [(0, 0), (4, 7), (7, 3), (9, 9), (-1, -1), (-2, 0)]
    for shift in range(3):
        spoilt = x.copy()
        for value, (row, column) in zip(np.roll(OUTLIERS, 2 * shift), places, strict=True):
            spoilt[-1, row * 5, row, column] = value
        check(model(spoilt), spoilt, w, padding, torch.relu)


def test_regions_without_data_give_the_same_bits_on_any_threads(tmp_path):
    x, w = noise(2, 64, 32, 30), noise(64, 64, 3, 3) / 8
    x[0, :, 5:, 7:], x[1, :, :14], x[1, 3, 3, 3] = -9999, 0, 1e10

    def epilogue(y, x):
        return R.nn.pad(y + x, [0, 0, 0, 0, 1, 2, 3, 0], pad_value=7)

    model = compiled(w, x.shape, epilogue=epilogue, threads=1)
    assert "add_pad" in model.inspect("schedule")
    result = model(x)
    check(result[..., 1:-2, 3:], x, w, epilogue=lambda y: y + torch.tensor(x))
    assert (result[..., :3] == 7).all() and (result[..., [0, -2, -1], :] == 7).all()
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(tessera.load(tmp_path / "model", threads=3)(x), result)


def test_a_weight_that_is_not_finite_affects_only_its_own_channel():
    x, w = noise(1, 64, 32, 32), noise(64, 64, 3, 3)
    w[0, 0, 0, 0], w[1, 5, 1, 1], w[2, 9, 2, 1] = np.inf, np.nan, -np.inf
    check(compiled(w, x.shape, padding=0)(x), x, w, padding=0)


def test_ordinary_activations_are_not_convolved_again(monkeypatch):
    def poison(tile, channels):
        tile._write(0, 0, channels, tile.kernel.e.keep(vec.number(np.nan, "float32")))

    monkeypatch.setattr(cpu._OutputTile, "_convolve", poison)
    scales = np.exp(noise(64, 1, 1))
    x, w = np.maximum(noise(4, 64, 32, 32) - 0.5, 0) * scales, noise(64, 64, 3, 3) * scales[:, None]
    model = compiled(w, x.shape)
    assert not np.isnan(model(x)).any() and not model(0 * x).any()
    x[0, 0, 9, 9] = -9999
    assert np.isnan(model(x)).any()
