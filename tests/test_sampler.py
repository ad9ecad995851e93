"""The sampler against transformers' logits processors, on both array libraries."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers.generation import logits_process as reference

from mlxrunner.request import Sampling
from mlxrunner.sampler import Sampler

libraries = pytest.mark.parametrize("array", [np.array, mx.array], ids=["numpy", "mlx"])


def expected_probabilities(logits, history, options):
    steps = [
        reference.RepetitionPenaltyLogitsProcessor(options.repeat_penalty),
        reference.TemperatureLogitsWarper(options.temperature),
        reference.TopKLogitsWarper(options.top_k or len(logits)),
        reference.TopPLogitsWarper(options.top_p),
        reference.MinPLogitsWarper(options.min_p),
        *([reference.TypicalLogitsWarper(options.typical_p)] if options.typical_p < 1 else []),
    ]
    return (
        reference.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits)[None])[0].softmax(-1).numpy()
    )


@libraries
@pytest.mark.parametrize("seed", range(40))
def test_filters_keep_the_tokens_that_transformers_keeps(array, seed):
    rng = np.random.RandomState(seed)
    logits = (rng.standard_normal(rng.choice([200, 20_000])) * rng.choice([2, 5])).astype(np.float32)
    history = np.argsort(-logits)[[0, 3, 3, 50]].tolist()
    options = Sampling(
        temperature=float(rng.choice([0.5, 1.0, 1.3])),
        top_k=int(rng.choice([0, 0, 5, 40])),
        top_p=float(rng.choice([1, 0.9, 0.5])),
        min_p=float(rng.choice([0, 0, 0.05])),
        typical_p=float(rng.choice([1, 1, 0.7])),
        repeat_penalty=float(rng.choice([1, 1.3])),
        repeat_window=64,
    )
    ids, scores = Sampler(options, 0).scores(array(logits), history, [])
    kept = (np.arange(len(logits)) if ids is None else np.array(ids))[np.isfinite(np.array(scores))]
    wanted = np.flatnonzero(expected_probabilities(logits, history, options))
    assert len(set(kept) ^ set(wanted)) <= len(wanted) // 500  # sums of many terms round differently


@libraries
@pytest.mark.parametrize("by", ["seed", "position"])
def test_draws_follow_the_distribution(array, by):
    logits, draws = np.linspace(0, 3, 12, dtype=np.float32), 3000
    counts = np.zeros(12)
    for i in range(draws):
        options = Sampling(temperature=0.9, top_p=0.95, seed=i if by == "seed" else 1)
        counts[Sampler(options, 0).choose(array(logits), [0] * (i if by == "position" else 1), []).item()] += 1
    expected = expected_probabilities(logits, [0], options) * draws
    assert not counts[expected == 0].any()
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 30  # chi-square at p = 0.001


def test_both_libraries_draw_the_same_token():
    logits = np.random.RandomState(0).standard_normal(5000).astype(np.float32) * 3
    for seed in range(30):
        sampler = Sampler(Sampling(temperature=1, top_k=seed % 2 * 40, top_p=1 - seed % 3 / 10, seed=seed), 0)
        assert sampler.choose(logits.copy(), [1], []).item() == sampler.choose(mx.array(logits), [1], []).item()


@libraries
def test_penalties_count_within_their_window(array):
    options = Sampling(presence_penalty=0.5, frequency_penalty=0.25, presence_window=4, logit_bias={0: 2})
    logits = array(np.zeros(5, np.float32))
    assert Sampler(options, 0).scores(logits, [4, 1, 2, 2], [2])[1].tolist() == [2, -0.75, -1.25, 0, 0]
    assert not np.array(logits).any()
