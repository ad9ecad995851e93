"""Checks an architecture against mlx-lm. `python -m tests.sweep` prints the lists in docs/models.md."""

import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.models.load import LoadOptions, load_model
from mlxrunner.models.plain import PlainModel
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.models.step import Row
from tests.configs import VOCAB, architectures
from tests.tiny import random_tokens, reference_logits, write_model


def load(folder, **options):
    return load_model(find_checkpoint(str(folder), download=False), LoadOptions(**options))


def as_numpy(logits):
    return logits if isinstance(logits, np.ndarray) else np.array(logits.astype(mx.float32))


def worst_error(model, tokens, expected, summary=np.max):
    """Runs three copies of `tokens` out of step with each other, in chunks of many sizes, with a fork and a rewind."""
    expected = expected[:, :VOCAB]  # one architecture has fixed ids beyond it, at minus infinity
    prefix, errors = PrefixCache(model.layout, 1 << 30, model.step_tokens), []

    def step(*feeds):
        rows = [Row(cache, tokens[cache.length : cache.length + size], min(size, 3)) for cache, size in feeds]
        for row, logits in zip(rows, model.step(rows)):
            wanted = expected[row.cache.length - row.wanted : row.cache.length]
            errors.append(np.abs(as_numpy(logits)[:, :VOCAB] - wanted).max())

    first, second = prefix.open([]), prefix.open([])
    step((first, 5))
    step((first, 1), (second, 17))
    prefix.keep(tokens, second)
    third = prefix.open(tokens)
    assert third.length == 17
    step((first, 9), (second, 1), (third, 2))
    second.checkpoint()
    model.step([Row(second, [tokens[18], 7, 8, 9], 4)])
    second.rewind(19)
    for _ in range(4):
        step((first, 1), (second, 1), (third, 1))
    step((third, 6))
    return summary(errors) / expected.std()


def check(name, folder):
    """How the architecture runs: on the kernels or not, sharing passes or not. Raises if an answer differs."""
    tokens = random_tokens(1, 30)
    expected = reference_logits(write_model(folder, name), tokens)
    models, before = {}, os.environ.get("MLXRUNNER_KERNELS", "on")
    try:
        for setting in ("off", "on"):
            os.environ["MLXRUNNER_KERNELS"] = setting
            models[setting] = load(folder)
            error = worst_error(models[setting], tokens, expected)
            assert error < 2e-3, f"{name} with kernels {setting}: off by {error:.2g} standard deviations"
    finally:
        os.environ["MLXRUNNER_KERNELS"] = before
    return not isinstance(models["on"], PlainModel), models["off"].batches


if __name__ == "__main__":
    mx.disable_compile()
    groups = defaultdict(list)
    for name in sys.argv[1:] or architectures():
        try:
            with tempfile.TemporaryDirectory() as folder:
                kernels, batches = check(name, Path(folder))
            groups[f"CPU kernels: {kernels}; shared passes on plain MLX: {batches}"].append(name)
            if not kernels:
                print(f"  ({name})", file=sys.stderr)
        except Exception as error:
            print(f"{name} failed: {error!r}"[:260])
    for title, names in groups.items():
        print(f"{title} ({len(names)})\n{', '.join(names)}")
