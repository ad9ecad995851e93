"""Products of quantized weights on the CPU kernels, at the edges of their integers."""

import dataclasses
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from tests.kernels import compiled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux")
OUTPUTS, INPUTS, ROWS = 40, 128, 24


class Network(nn.Module):
    def __init__(self, codes, bits, group):
        super().__init__()
        self.linear = nn.QuantizedLinear(INPUTS, OUTPUTS, bias=False, group_size=group, bits=bits)
        words = codes.reshape(OUTPUTS, -1, 32 // bits) << np.arange(0, 32, bits)
        self.linear.weight = mx.array(words.sum(-1).astype(np.uint32))
        self.linear.scales = mx.ones((OUTPUTS, INPUTS // group))
        self.linear.biases = self.linear.scales * -3

    def __call__(self, _caches, _positions, x):
        return [self.linear(x)]


def multiplier(codes, bits, group, target, monkeypatch):
    from mlxrunner.models.cpu import replay

    monkeypatch.setattr(replay, "chosen_target", lambda: target)
    run = compiled(replay.Machine(2), Network(codes, bits, group), (INPUTS,), ROWS)
    return lambda x: run(x)[0]


@pytest.mark.parametrize(("bits", "group"), [(4, 64), (4, 32), (8, 64)])
def test_extreme_codes_sum_alike_paired_or_not(bits, group, monkeypatch):
    from mlxrunner.models.cpu.target import host_target, named_target

    rng, top, host = np.random.default_rng(0), 2**bits - 1, host_target()
    codes = np.concatenate([[[0] * INPUTS, [top] * INPUTS], rng.choice([0, top], (OUTPUTS - 2, INPUTS))])
    codes[20:] = rng.integers(0, top + 1, codes[20:].shape)
    edges = [np.full(INPUTS, value) for value in (1, -1, 0)] + [rng.choice([1, -1], INPUTS) for _ in range(5)]
    x = np.concatenate([edges, rng.normal(size=(ROWS - len(edges), INPUTS))]).astype(np.float32)
    x[-2, 5], x[-1, 70] = np.nan, -np.inf
    targets = [named_target("portable"), dataclasses.replace(host, spare_adders=False)]
    targets += [dataclasses.replace(host, spare_adders=True)] * (host.dot == "vnni")

    results = []
    for target in targets:
        multiply = multiplier(codes, bits, group, target, monkeypatch)
        results.append(alone := np.concatenate([multiply(row[None]) for row in x]))
        for count in (5, 6, 7, 8, ROWS):
            assert np.array_equal(multiply(x[:count]), alone[:count], equal_nan=True)
        rounding = np.abs(x[:-2]).max(-1, keepdims=True) / (2 ** (2 * bits) - 2 ** (bits + 1))  # half a step
        assert (np.abs(alone[:-2] - x[:-2] @ (codes - 3).T) <= rounding * np.abs(codes - 3).sum(-1) * 1.05).all()
        assert np.isnan(alone[-2:]).all()
    assert np.array_equal(results[1], results[-1], equal_nan=True)
