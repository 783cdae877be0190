"""The rules that find softplus and Mish."""

import numpy as np
import torch
from torch.nn import functional as F
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.ir.ops import libm
from tests.relax_kit import fired, module_of, run

X = torch.tensor([-torch.inf, -200, -20, -1, 0, 0.5, 20, 200, torch.inf, torch.nan])


def test_softplus_is_found_only_where_exp_cannot_overflow():
    def model(x):
        return F.logsigmoid(x), x.exp().log1p(), x.neg().exp().log1p()

    assert fired(model, (X,))["recognize_softplus"] == 1
    torch.testing.assert_close(tessera.compile(model, (X,))(X), model(X), equal_nan=True)


def test_mish_is_found_only_with_one_operand():
    def model(x):
        gate = R.tanh(libm("softplus", x))
        return gate * x, R.abs(x) * gate

    assert fired(module_of(model, X.numpy()))["recognize_mish"] == 1
    expected = F.mish(X), X.abs() * F.softplus(X).tanh()
    np.testing.assert_allclose(run(model, X.numpy()), expected, rtol=1e-6)
