"""With the kernels off, a decoded token costs no more operations or waits than in mlx-lm's own loop."""

import io
import re
from collections import Counter

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from tests.harness import Local
from tests.tiny import CACHE_KINDS, random_tokens

STEPS = 20


@pytest.fixture
def counts(monkeypatch):
    """Operations by name as they are queued, and the waits for them."""
    monkeypatch.setenv("MLXRUNNER_KERNELS", "off")
    counts = Counter()

    def counting(owner, name, waits):
        original = getattr(owner, name)

        def call(*arrays):
            mx.export_to_dot(graph := io.StringIO(), *(a for a in flatten(arrays) if isinstance(a, mx.array)))
            counts.update(re.findall(r'label ="(\w+)"', graph.getvalue()))
            counts["waits"] += waits(arrays)
            return original(*arrays)

        monkeypatch.setattr(owner, name, call)

    counting(mx, "async_eval", lambda _: 0)
    counting(mx, "eval", lambda _: 1)
    queued, seen = mx.async_eval, {}

    def remember(*arrays):  # arrays that were queued together are ready together: reading them is one wait
        batch = object()
        seen.update({id(array): (batch, array) for array in flatten(arrays)})
        queued(*arrays)

    def first_read(arrays, waited=set()):  # noqa: B006
        batch = seen.get(id(arrays[0]), (object(),))[0]
        return batch not in waited and not waited.add(batch)

    monkeypatch.setattr(mx, "async_eval", remember)
    for name in ("item", "tolist"):
        counting(mx.array, name, first_read)
    return counts


def flatten(value):
    if isinstance(value, dict | list | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in flatten(item)]
    return [value]


@pytest.mark.parametrize("name", CACHE_KINDS)
def test_operations_and_waits_per_token(name, tiny, counts):
    prompt = random_tokens(0, 30)
    reference = generate_step(mx.array(prompt), load_model(tiny(name))[0], max_tokens=100)
    local = Local(tiny(name))
    local.add(prompt, 100)
    totals = []
    for step in (lambda: next(reference), local.step):
        for i in range(5 + STEPS):
            if i == 5:
                counts.clear()
            step()
        totals.append(Counter(counts))
    theirs, ours = totals
    assert ours.pop("waits") <= theirs.pop("waits") == STEPS
    assert 100 * STEPS < ours.total() <= 1.05 * theirs.total()
    assert ours["Concatenate"] <= theirs["Concatenate"]


def test_a_step_does_not_copy_the_cache(tiny, monkeypatch):
    monkeypatch.setenv("MLXRUNNER_KERNELS", "off")
    local = Local(tiny(head_dim=64))
    job = local.add(random_tokens(0, 800), 100)
    local.step(5)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    local.step(STEPS)
    mx.synchronize()
    assert mx.get_peak_memory() - before < job.sequence.cache.buffer(0).nbytes / 2
