"""Drafts without a model: what followed the longest earlier occurrence of the latest tokens."""

import bisect
import sys
from dataclasses import dataclass, field

from mlxrunner.drafting.drafter import MOST_TOKENS, NO_DRAFT, Draft, Drafter, Worthwhile
from mlxrunner.drafting.odds import Odds
from mlxrunner.generation import Generation

_REMEMBERED = 1 << 16  # tokens of earlier replies
_MATCH_CLASSES = (2, 3, 4, 5, 7, 10, 16, 32)  # a guess is classed by how long a match it continues
_PRIORS = [0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92, 0.96]
_GAP = chr(sys.maxunicode)


def spelled(tokens: list[int]) -> str:
    """A character per token, so that searching is `str.rfind`."""
    return "".join(map(chr, tokens))


def longest_match(text: str, suffix: str) -> tuple[int, int]:
    """(length, end) of the longest and then latest run in `text` that `suffix` ends with and that something follows."""
    length, end = 0, len(text) - 1
    while length < len(suffix) and (at := text.rfind(suffix[-length - 1 :], 0, end)) >= 0:
        length, end = length + 1, at + length + 1
    return length, end


@dataclass
class _Trail:
    text: str = ""  # the generation's tokens
    guess: list[int] = field(default_factory=list)  # the last proposal, which followed `text`
    matched: int = 0
    remembered: bool = True  # whether the reply will join the earlier ones


class SuffixDrafter(Drafter):
    """Learns its odds for nothing: each guess is compared with what came next, whether or not it was fed."""

    free = True

    def __init__(self) -> None:
        self._odds = Odds(_PRIORS, memory=48)
        self._trails: dict[Generation, _Trail] = {}
        self._replies = ""

    def propose(self, generations: list[Generation], worthwhile: Worthwhile) -> list[Draft]:
        return [self._propose(generation) for generation in generations]

    def _propose(self, generation: Generation) -> Draft:
        tokens = generation.tokens
        trail = self._trails.get(generation) or self._trails.setdefault(generation, _Trail())
        if came := tokens[len(trail.text) :]:
            for i, (guess, token) in enumerate(zip(trail.guess, came)):
                self._odds.record(bisect.bisect(_MATCH_CLASSES, trail.matched + i), guess == token)
                if guess != token:
                    break
            trail.text += spelled(came)
            trail.matched, guessed = self._search(trail.text)
            # A short match is seldom right for long.
            trail.guess = list(map(ord, guessed[: min(MOST_TOKENS, 4 * trail.matched)]))
        chances = [self._odds[bisect.bisect(_MATCH_CLASSES, trail.matched + i)] for i in range(len(trail.guess))]
        return Draft(trail.guess, chances) if trail.guess else NO_DRAFT

    def _search(self, own: str) -> tuple[int, str]:
        suffix = own[-_MATCH_CLASSES[-1] :]
        length, end = longest_match(own, suffix)
        if length < len(suffix) and suffix[-length - 1 :] in self._replies:
            length, end = longest_match(self._replies, suffix)
            return length, self._replies[end : end + MOST_TOKENS].partition(_GAP)[0]
        # A match that runs into the present is a loop, and goes on repeating.
        return length, own[end : end + MOST_TOKENS] * MOST_TOKENS

    def forget(self, generation: Generation) -> None:
        if (trail := self._trails.pop(generation, None)) and trail.remembered:
            reply = spelled(generation.tokens[generation.prompt_length :])
            self._replies = (self._replies + reply + _GAP)[-_REMEMBERED:]

    def reset(self) -> None:
        self._replies = ""
        for trail in self._trails.values():
            trail.remembered = False
