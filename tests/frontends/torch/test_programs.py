"""Signatures, state, weights, files and refusals."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, ModelImportError
from tessera_tvm.frontends.torch.export import export
from tessera_tvm.frontends.torch.importer.program import import_program
from tessera_tvm.frontends.torch.tracing import shape_rules
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK
from tests.frontends.torch.kit import check


@dataclass
class Result:
    total: torch.Tensor
    nothing: None = None


def test_keywords_and_nested_results():
    def model(x, *, extra, scale):
        return {"result": Result(x + extra["bias"] * scale), "pair": (x.max(0), None)}

    inputs = {"x": torch.randn(3), "extra": {"bias": torch.randn(3)}, "scale": 2}
    actual, expected = tessera.compile(model, inputs)(**inputs), model(**inputs)
    assert isinstance(actual["result"], Result) and actual["result"].nothing is None
    torch.testing.assert_close(actual["result"].total, expected["result"].total)
    assert actual["pair"][0].indices == expected["pair"][0].indices


def test_buffers_last_between_calls_and_inputs_are_updated():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total += x
            x.mul_(2)
            return self.total + 0

    x = torch.ones(2)
    model = tessera.compile(Total(), (x,))
    assert [model(x).tolist(), model(x).tolist(), x.tolist()] == [[1, 1], [3, 3], [4, 4]]


def test_tied_weights_are_held_once_and_not_copied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    (weight,) = import_program(export(model, torch.tensor([1]), None)).weights.values()
    assert np.shares_memory(weight.array(), model[0].weight.detach().numpy())


def test_weights_that_change_between_import_and_compile_are_not_mixed():
    model = nn.Linear(3, 2)
    program = tessera.import_model(model, torch.ones(3))
    nn.init.zeros_(model.weight)
    with pytest.raises(tessera.errors.TesseraError, match="weight has changed since"):
        tessera.compile(program)


def test_missing_operators_are_listed_together_with_their_lines():
    def model(x):
        values = torch.special.airy_ai(x)
        return torch.linalg.eig(x + values)

    with pytest.raises(ModelImportError, match=r"(?s)airy_ai.*test_programs.*eig") as caught:
        tessera.import_model(model, torch.eye(3))
    assert caught.value.code == "E_UNSUPPORTED_OP"
    assert "airy_ai" in caught.value.location.source


def test_a_branch_on_data_names_its_line():
    def model(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ExportError, match=r"torch\.where") as caught:
        tessera.import_model(model, torch.ones(2))
    assert "x.sum() > 0" in caught.value.location.source


def test_training_mode_is_named():
    with pytest.raises(ExportError, match="training mode"):
        tessera.import_model(nn.Sequential(nn.Dropout()), torch.ones(2))


def test_files(tmp_path):
    model, x, path = nn.Linear(2, 3), torch.randn(1, 2), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (x,)), path)
    torch.testing.assert_close(tessera.compile(path)(x), model(x))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ExportError, match="truncated"):
        tessera.import_model(path)
    for zipped in (True, False):
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(ExportError, match="state dict"):
            tessera.import_model(path)


class Running(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.total = first

    def forward(self, x):
        self.total = self.total + x.numel() * (x if torch.is_tensor(self.total) else 1)
        return x * self.total


def test_a_plain_tensor_attribute_lasts_between_calls():
    model, x = Running(torch.ones(2)), torch.tensor([1.0, 2.0])
    check(model, (x,), (x,), (-x,))
    assert model.total.tolist() == [1, 1] and not list(model.buffers())


def test_a_singular_matrix_is_an_error():
    model = check(lambda x: torch.linalg.inv(x), (torch.tensor([[0.0, 2.0], [1.0, 3.0]]),))
    with pytest.raises(tessera.errors.RuntimeError, match="singular"):
        model(torch.ones(2, 2))


def test_complex_tensors_go_in_and_come_out():
    def spectra(x, z):
        return torch.fft.rfft(x), torch.fft.ifft(z) * z

    given = torch.randn(3, 10), torch.randn(7, dtype=torch.complex64)
    torch.testing.assert_close(tessera.compile(spectra, given)(*given), spectra(*given))


def test_a_complex32_result_is_widened_only_for_numpy():
    x = torch.randn(3, 4)
    model = tessera.compile(lambda x: x.chalf(), (x,))
    torch.testing.assert_close(torch.view_as_real(model(x)), torch.view_as_real(x.chalf()))
    torch.testing.assert_close(torch.from_numpy(model(x.numpy())), x.half().cfloat())


def test_a_saved_program_keeps_the_conditions_that_tracing_relied_on(tmp_path):
    class Branch(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 == 1 else x - 1

    shapes, path = ({0: torch.export.Dim.AUTO},), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Branch(), (torch.ones(4),), dynamic_shapes=shapes), path)
    model = tessera.compile(path)
    assert model(torch.ones(7)).tolist() == [2] * 7
    with pytest.raises(tessera.errors.TesseraError, match="exported assuming"):
        model(torch.ones(5))


def test_weights_in_one_memory_with_opposite_signs_stay_apart():
    net, z = nn.Module(), torch.tensor([1 + 2j, 3 + 4j])
    net.register_buffer("plus", z.imag)
    net.register_buffer("minus", z.conj().imag)
    net.forward = lambda x: x * net.plus + net.minus
    x = torch.tensor([5.0, 6.0])
    torch.testing.assert_close(tessera.compile(net, (x,))(x), net(x))


def test_kernels_are_replaced_under_the_one_tracing_lock():
    """With a second lock, two threads could each wait for the one that the other holds."""
    with shape_rules.symbolic_kernels(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(TRACING_LOCK.acquire, blocking=False).result()


def test_outputs_are_named_by_their_keys_and_fields(tmp_path):
    def model(x):
        y = x + 1
        return x * 2, {"sum": y, "again": y, "layers": [x - 1], "best": x.max(0)}, {"output_0": -x}

    x = torch.arange(3.0)
    tessera.compile(model, (x,)).save(tmp_path / "model.tessera")
    names = [spec.name for spec in tessera.load(tmp_path / "model.tessera").signature.outputs]
    nested = "1.sum 1.again 1.layers.0 1.best.values 1.best.indices 2.output_0"
    assert names == ["output_0", *nested.split()]
    assert tessera.compile(lambda x: {"logits": -x}, (x,)).signature.outputs[0].name == "logits"
