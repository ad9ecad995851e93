"""Drafts without a model: what followed the longest earlier occurrence of the latest tokens."""

import bisect
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlxrunner.drafting.drafter import MOST_TOKENS, NO_DRAFT, Draft, Drafter, Worthwhile
from mlxrunner.drafting.odds import Odds
from mlxrunner.generation import Generation

_REMEMBERED = 1 << 16  # tokens of earlier replies
_MATCH_CLASSES = (2, 3, 4, 5, 7, 10, 16, 32)  # a guess is classed by how long a match it continues
_PRIORS = [0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92, 0.96]
_GAP = -1


def longest_match(text: Any, suffix: list[int]) -> tuple[int, int]:
    """(length, end) of the longest and then latest run in `text` that `suffix` ends with and that something follows."""
    ends = np.flatnonzero(text[:-1] == suffix[-1]) + 1
    ends = ends[text[ends] != _GAP]
    length = 0
    while len(ends):
        length, end = length + 1, int(ends[-1])
        if length == len(suffix):
            break
        ends = ends[(ends > length) & (text[ends - length - 1] == suffix[-length - 1])]
    return (length, end) if length else (0, 0)


@dataclass
class _Trail:
    text: Any  # the generation's tokens, with room to grow
    known: int = 0
    guess: list[int] = field(default_factory=list)  # the last proposal, which followed `known` tokens
    matched: int = 0
    remembered: bool = True  # whether the reply will join the earlier ones


class SuffixDrafter(Drafter):
    """Learns its odds for nothing: each guess is compared with what came next, whether or not it was fed."""

    free = True

    def __init__(self) -> None:
        self._odds = Odds(_PRIORS, memory=48)
        self._trails: dict[Generation, _Trail] = {}
        self._replies = np.zeros(0, np.int32)

    def propose(self, generations: list[Generation], worthwhile: Worthwhile) -> list[Draft]:
        return [self._propose(generation) for generation in generations]

    def _propose(self, generation: Generation) -> Draft:
        tokens = generation.tokens
        trail = self._trails.get(generation) or self._trails.setdefault(generation, _Trail(np.zeros(0, np.int32)))
        if trail.known < len(tokens):
            for i, (guess, token) in enumerate(zip(trail.guess, tokens[trail.known :])):
                self._odds.record(bisect.bisect(_MATCH_CLASSES, trail.matched + i), guess == token)
                if guess != token:
                    break
            if len(trail.text) < len(tokens):
                trail.text = np.resize(trail.text, 2 * len(tokens))
            trail.text[trail.known : len(tokens)] = tokens[trail.known :]
            trail.known = len(tokens)
            trail.matched, trail.guess = self._search(trail.text[: len(tokens)], tokens[-_MATCH_CLASSES[-1] :])
        chances = [self._odds[bisect.bisect(_MATCH_CLASSES, trail.matched + i)] for i in range(len(trail.guess))]
        return Draft(trail.guess, chances) if trail.guess else NO_DRAFT

    def _search(self, own: Any, suffix: list[int]) -> tuple[int, list[int]]:
        length, end = longest_match(own, suffix)
        if length < len(suffix) and (earlier := longest_match(self._replies, suffix))[0] > length:
            guess = [*self._replies[earlier[1] : earlier[1] + MOST_TOKENS].tolist(), _GAP]
            return earlier[0], guess[: guess.index(_GAP)]
        # A match that runs into the present is a loop, and goes on repeating.
        return length, np.resize(own[end : end + MOST_TOKENS], MOST_TOKENS).tolist() if length else []

    def forget(self, generation: Generation) -> None:
        if (trail := self._trails.pop(generation, None)) and trail.remembered:
            reply = np.array([*generation.tokens[generation.prompt_length :], _GAP], np.int32)
            self._replies = np.concatenate([self._replies, reply])[-_REMEMBERED:]

    def reset(self) -> None:
        self._replies = self._replies[:0].copy()
        for trail in self._trails.values():
            trail.remembered = False
