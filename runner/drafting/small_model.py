"""Drafts with a smaller model that has the same tokenizer."""

import time
from dataclasses import dataclass, field

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.drafting.drafter import MOST_TOKENS, Draft, Drafter, Worthwhile
from mlxrunner.drafting.odds import Guesses, LeadOdds
from mlxrunner.generation import Generation
from mlxrunner.models.step import Array, Model, Row
from mlxrunner.sampler import largest


@dataclass
class _Follower:
    """The small model's side of one generation. Its cache holds the first `base` tokens, then guesses."""

    cache: SequenceCache
    base: int
    guesses: Guesses = field(default_factory=Guesses)


class SmallModelDrafter(Drafter):
    def __init__(self, model: Model, prefix: PrefixCache, target_vocab_size: int, context: int) -> None:
        self._model, self._prefix, self._context = model, prefix, context
        self._vocab_size = min(model.vocab_size, target_vocab_size)  # models pad one tokenizer differently
        self.nbytes = model.nbytes
        self._followers: dict[Generation, _Follower] = {}
        self._odds = LeadOdds()
        self._step_seconds = 0.0

    def catch_up(self, generation: Generation) -> None:
        follower = self._settled(generation)
        while follower and (count := min(len(generation.tokens) - follower.base - 2, self._model.step_tokens)) > 0:
            tokens = self._known(generation.tokens[follower.base : follower.base + count])
            self._model.step([Row(follower.cache, tokens, 0)])
            follower.base += count

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _settled(self, generation: Generation) -> _Follower | None:
        """Scores the last guesses against what came, and takes the wrong ones out of the cache."""
        tokens, room = generation.tokens, len(generation.tokens) + MOST_TOKENS
        if generation not in self._followers:
            cache = self._prefix.open(tokens[:-1])
            self._followers[generation] = _Follower(cache, cache.length)
        follower = self._followers[generation]
        follower.base += self._odds.settle(follower.guesses, tokens[follower.base :])
        follower.cache.rewind(min(follower.base, len(tokens) - 1))
        follower.base, follower.guesses = follower.cache.length, Guesses()
        return follower if room <= self._context and self._prefix.reserve(follower.cache, room) else None

    def propose(self, generations: list[Generation], worthwhile: Worthwhile) -> list[Draft]:
        active = {g: 1.0 for g in generations if self._settled(g)}  # the chance that all its guesses so far hold
        while active:
            started = time.perf_counter()
            rows = [self._next_row(generation) for generation in active]
            for generation, logits in zip(list(active), self._model.step(rows)):
                assert logits is not None
                active[generation] *= self._guess(generation, logits[0, : self._vocab_size])
            seconds = time.perf_counter() - started
            usual = self._step_seconds or seconds
            self._step_seconds = usual + (min(seconds, 2 * usual) - usual) * 0.1
            each = self._step_seconds / len(active)
            active = {
                g: chance
                for g, chance in active.items()
                if len(self._followers[g].guesses.tokens) < min(MOST_TOKENS, g.remaining - 1)
                and worthwhile(chance * self._odds.overall, each)
            }
        return [self._followers[generation].guesses.draft() for generation in generations]

    def _next_row(self, generation: Generation) -> Row:
        follower = self._followers[generation]
        return Row(follower.cache, follower.guesses.tokens[-1:] or self._known(generation.tokens[follower.base :]), 1)

    def _guess(self, generation: Generation, logits: Array) -> float:
        follower = self._followers[generation]
        if not follower.guesses.tokens:
            follower.base = len(generation.tokens)
            follower.cache.checkpoint()
        ids, scores = generation.sampler.scores(logits, generation.tokens, follower.guesses.tokens)
        best = largest(scores, 2)
        return self._odds.guess(follower.guesses, (best if ids is None else ids[best]).tolist(), scores[best].tolist())

    def forget(self, generation: Generation) -> None:
        if generation in self._followers:
            self._settled(generation)
            self._prefix.keep(generation.tokens, self._followers.pop(generation).cache, closing=True)
            self._prefix.make_room(0)

    def reset(self) -> None:
        self._prefix.reset()
