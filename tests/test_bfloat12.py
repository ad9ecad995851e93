"""The CPU kernels hold bfloat16 weights in 12 bits, and no value may be lost."""

import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear

from tests.kernels import compiled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux")
EXPERTS, OUTPUTS, INPUTS = 3, 77, 328
ODD = [0.0, -0.0, 1e-39, -1e-20, 3e-7, 900.0, -70000.0]  # in spreads


class Network(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.table, self.experts = nn.Embedding(OUTPUTS, INPUTS), SwitchLinear(INPUTS, OUTPUTS, EXPERTS, bias=False)
        self.table.weight, self.experts.weight = weights[0], weights

    def __call__(self, _caches, _positions, ids, x):
        return [self.table(ids), self.experts(x[:, :, None, None], ids[:, :, None] % EXPERTS).reshape(len(x), 1, -1)]


@pytest.mark.parametrize("target", [None, "portable", "portable-16"])
@pytest.mark.parametrize(("spread", "odd_share", "bits"), [(0.02, 5e-4, 12), (1e-12, 5e-4, 12), (300, 0.3, 16)])
def test_every_weight_is_kept(target, spread, odd_share, bits, monkeypatch):
    from mlxrunner.models.cpu.replay import Machine

    monkeypatch.setenv("MLXRUNNER_CPU", target or "")
    rng = np.random.default_rng(0)
    values = rng.normal(size=(EXPERTS, OUTPUTS, INPUTS))
    values = np.where(rng.random(values.shape) < odd_share, rng.choice(ODD, values.shape), values) * spread
    weights = mx.array(values).astype(mx.bfloat16)
    exact, network, machine = np.array(weights.astype(mx.float32)), Network(weights), Machine(2)
    run = compiled(machine, network, (0, INPUTS), OUTPUTS)
    assert [m.form.step_bytes * 8 // m.form.step_inputs for m in machine._matrices.values()] == [bits] * 2

    ids, x = np.arange(OUTPUTS), rng.normal(size=(OUTPUTS, INPUTS)).astype(np.float32)
    rows, products = run(ids, x)
    assert np.array_equal(rows.view(np.uint32), exact[0].view(np.uint32))
    terms = exact[ids % EXPERTS].astype(np.float64) * x[:, None]
    assert (np.abs(products - terms.sum(-1)) < 1e-6 * np.abs(terms).sum(-1)).all()
    assert np.array_equal(run(ids[:2], x[:2])[1], products[:2])
