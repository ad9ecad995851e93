"""Drafts a whole block in one pass of a DFlash model."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.drafting.drafter import MOST_TOKENS, NO_DRAFT, Draft, Drafter, Worthwhile
from mlxrunner.drafting.odds import Guesses, LeadOdds
from mlxrunner.generation import Generation
from mlxrunner.models.dflash import MOST_BLOCK_TOKENS, DraftedModel
from mlxrunner.models.step import Array, Compiled, Tokens
from mlxrunner.sampler import as_float32, largest, library


class BlockDrafter(Drafter):
    def __init__(self, model: DraftedModel, block: Compiled, prefix: PrefixCache) -> None:
        self._block, self._prefix = block, prefix
        self._mask: int = model.config["mask_token_id"]
        self._most = min(model.config.get("block_size", 16) - 1, MOST_TOKENS)
        self._candidates: int = model.config.get("selector_top_k") or 16
        self._selector = model.draft.get("candidate_selector")
        self._odds = LeadOdds()
        self._last: dict[Generation, tuple[int, Guesses]] = {}  # the length that the guesses followed

    def propose(self, generations: list[Generation], worthwhile: Worthwhile) -> list[Draft]:
        runs = {}
        for generation in generations[: MOST_BLOCK_TOKENS // 2]:
            self.forget(generation)
            # The block's keys go where the target's next step will write the real context.
            cache, anchor = generation.cache, len(generation.tokens) - 1
            masks = min(self._most, generation.remaining - 1, max(1, MOST_BLOCK_TOKENS // len(generations) - 1))
            if cache.attended >= anchor and self._prefix.reserve(cache, anchor + 1 + masks):
                cache.prepare(anchor + 1 + masks - cache.length)
                runs[generation] = Tokens(
                    cache, anchor, [[generation.tokens[-1], *[self._mask] * masks]], range(1, masks + 1)
                )
        if runs:
            logits, *hidden = self._block(list(runs.values()))
            ids = largest(logits, self._candidates)
            columns = [
                np.asarray(a)
                for a in (ids, as_float32(library(logits).take_along_axis(logits, ids, -1)), *map(as_float32, hidden))
            ]
            for generation, run in runs.items():
                own, columns = [c[: len(run.wanted)] for c in columns], [c[len(run.wanted) :] for c in columns]
                self._last[generation] = (len(generation.tokens), self._walk(generation, *own))
        return [self._last[generation][1].draft() if generation in runs else NO_DRAFT for generation in generations]

    def _walk(self, generation: Generation, ids: Array, logits: Array, hidden: Array = None) -> Guesses:
        """Picks among each position's candidates, left to right."""
        guesses, previous = Guesses(), generation.tokens[-1]
        if self._selector:
            known = [previous, *ids.reshape(-1).tolist()]
            before, after = (_rows(self._selector[f"{name}_codebook"], known) for name in ("predecessor", "successor"))
        for i in range(len(ids)):
            scores = logits[i]
            if self._selector:
                scores = scores + after[1:].reshape(*ids.shape, -1)[i] @ (before[known.index(previous)] * hidden[i])
            scores = generation.sampler.among(ids[i], scores, len(generation.tokens) + i)
            self._odds.guess(guesses, ids[i].tolist(), scores.tolist())
            previous = guesses.tokens[-1]
        return guesses

    def forget(self, generation: Generation) -> None:
        if last := self._last.pop(generation, None):
            self._odds.settle(last[1], generation.tokens[last[0] :])


def _rows(table: mx.array, ids: list[int]) -> Any:
    return np.asarray(table[mx.array(ids)].astype(mx.float32))
