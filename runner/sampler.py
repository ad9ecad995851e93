"""Chooses tokens from logits, on whichever library holds them: MLX on a device, NumPy after the CPU kernels.

The order is bias, penalties, temperature, top-k, top-p, min-p, typical-p. The draw adds Gumbel noise that is a hash of
the seed, the position and the token id, so it does not depend on batching, drafting or the order of the candidates.
"""

import hashlib
import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.models.step import Array
from mlxrunner.request import Sampling

_LOWEST_TEMPERATURE = 1e-5  # below this, dividing could overflow and the choice is the greedy one anyway


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else mx


def as_float32(logits: Array) -> Array:
    return logits if isinstance(logits, np.ndarray) else logits.astype(mx.float32)


def log_softmax(logits: Array) -> Array:
    logits = as_float32(logits)
    if isinstance(logits, mx.array):
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def largest(values: Array, count: int) -> Array:
    """The indices of the largest values along the last axis, in no order."""
    size = values.shape[-1]
    return library(values).argpartition(values, max(0, size - count), axis=-1)[..., max(0, size - count) :]


class Sampler:
    def __init__(self, options: Sampling, prompt_length: int) -> None:
        self.options = options
        self._prompt_length = prompt_length
        self.greedy = options.temperature < _LOWEST_TEMPERATURE or options.top_k == 1
        self._repeats = options.repeat_penalty != 1 and options.repeat_window != 0
        self._counts = bool(options.presence_penalty or options.frequency_penalty) and options.presence_window != 0
        self._adjusts = self._repeats or self._counts or bool(options.logit_bias)
        self.is_argmax = self.greedy and not self._adjusts

    def choose(self, logits: Array, tokens: list[int], more: Array | list[int], allowed: Any = None) -> Array:
        """The token to follow `tokens` and then `more`, as an array of one. `logits` is [vocabulary]."""
        ids, scores = self.scores(logits, tokens, more, allowed)
        best = library(scores).argmax(scores, keepdims=True)
        return best if ids is None else ids[best]

    def scores(
        self, logits: Array, tokens: list[int], more: Array | list[int], allowed: Any = None
    ) -> tuple[Array | None, Array]:
        """The candidates (None for the whole vocabulary) and scores whose largest is the choice."""
        xp, options, position = library(logits), self.options, len(tokens) + len(more)
        if self._adjusts:
            logits = self._adjusted(logits.astype(xp.float32), tokens, more)
        if allowed is not None:
            logits = xp.where(xp.asarray(allowed), logits, -math.inf)
        if self.greedy:
            return None, logits
        ids = largest(logits, options.top_k) if 0 < options.top_k < len(logits) else None
        scores = _filtered(as_float32(logits if ids is None else logits[ids]) / options.temperature, options)
        filtered = options.top_p < 1 or options.min_p or options.typical_p < 1 or allowed is not None
        if ids is None and xp is np and filtered:
            ids = np.flatnonzero(~(scores == -math.inf))  # shapes are free to vary here, and noise is the dear part
            scores = scores[ids]
        noise = _gumbel(
            xp.arange(len(scores), dtype=xp.uint32) if ids is None else ids.astype(xp.uint32), options.seed, position
        )
        return ids, scores + noise

    def among(self, ids: Array, logits: Array, position: int) -> Array:
        """Scores for a few candidates under the noise that `choose` will use, with no penalty or filter."""
        return (
            logits
            if self.greedy
            else logits / self.options.temperature + _gumbel(ids.astype(np.uint32), self.options.seed, position)
        )

    def _adjusted(self, logits: Array, tokens: list[int], more: Array | list[int]) -> Array:
        xp, options = library(logits), self.options
        if options.logit_bias:
            ids = xp.array(list(options.logit_bias))
            logits[ids] = logits[ids] + xp.array(list(options.logit_bias.values()), xp.float32)

        def recent(window: int | None) -> Array:
            start = self._prompt_length if window is None else max(0, len(tokens) + len(more) - window)
            later = more[max(0, start - len(tokens)) :]
            return xp.concatenate([xp.array(tokens[start:], xp.uint32), xp.array(later, xp.uint32)])

        if self._repeats and len(ids := recent(options.repeat_window)):
            values = logits[ids]
            logits[ids] = xp.where(values > 0, values / options.repeat_penalty, values * options.repeat_penalty)
        if self._counts and len(ids := recent(options.presence_window)):
            counts = np.bincount(ids) if xp is np else mx.zeros(logits.shape).at[ids].add(1)
            logits[ids] = logits[ids] - options.frequency_penalty * counts[ids] - options.presence_penalty
        return logits


def _filtered(scores: Array, options: Sampling) -> Array:
    """Each filter is a threshold, so tokens that tie stay or go together."""
    xp = library(scores)
    if options.top_p < 1:
        peak = scores.max()
        weights = xp.exp(scores - peak)
        total, candidates = weights.sum(), scores
        if xp is np:  # sorting is the dear part, and tokens this light cannot together hold what the nucleus leaves
            candidates = scores[~(weights < (1 - options.top_p) * total / len(scores) / 2)]
        ordered = xp.sort(candidates)[::-1]
        last = xp.minimum((xp.cumsum(xp.exp(ordered - peak)) < options.top_p * total).sum(), len(ordered) - 1)
        scores = xp.where(scores < ordered[last], -math.inf, scores)
    if options.min_p > 0:
        scores = xp.where(scores < scores.max() + math.log(options.min_p), -math.inf, scores)
    if options.typical_p < 1:
        surprise = xp.minimum(-log_softmax(scores), 1e30)
        probabilities = xp.exp(-surprise)
        distance = xp.abs(surprise - (probabilities * surprise).sum())
        order = xp.argsort(distance)
        last = xp.minimum((xp.cumsum(probabilities[order]) < options.typical_p).sum(), len(scores) - 1)
        scores = xp.where(distance > distance[order[last]], -math.inf, scores)
    return scores


def _gumbel(ids: Array, seed: int, position: int) -> Array:
    xp = library(ids)
    keys = np.frombuffer(hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest(), "<u4").tolist()
    first, second, odd, other_odd = (xp.array(n, xp.uint32) for n in (*keys, 0x9E3779B1, 0x85EBCA6B))
    bits = (ids + first) * odd
    bits = (bits ^ (bits >> 16) ^ second) * other_odd
    bits = (bits ^ (bits >> 13)) * odd
    bits = bits ^ (bits >> 16)
    # Small uniforms keep all their bits as floats, and those are the ones that can lift an unlikely token.
    uniform = xp.minimum((bits.astype(xp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -xp.log(-xp.log1p(-uniform))
