"""How likely guesses are to be accepted, learned from what came next."""

import bisect
from dataclasses import dataclass, field

from mlxrunner.drafting.drafter import Draft

_LEADS = (0.2, 0.45, 0.8, 1.25, 1.8, 2.5, 3.5, 5.0)
_LEAD_PRIORS = [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97]


class Odds:
    """Running rates of success, one per kind of guess. Early results weigh more, until there are enough."""

    def __init__(self, priors: list[float], memory: int) -> None:
        self._rates, self._counts, self._memory = list(priors), [4] * len(priors), memory

    def __getitem__(self, kind: int) -> float:
        return self._rates[min(kind, len(self._rates) - 1)]

    def record(self, kind: int, success: bool) -> None:
        kind = min(kind, len(self._rates) - 1)
        self._counts[kind] = min(self._counts[kind] + 1, self._memory)
        self._rates[kind] += (success - self._rates[kind]) / self._counts[kind]


@dataclass
class Guesses:
    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    def draft(self) -> Draft:
        return Draft(self.tokens, self.chances)


class LeadOdds:
    """Classes a model's guess by how far it scored above the runner-up, under the noise that the target will draw."""

    def __init__(self) -> None:
        self._by_lead, self._overall = Odds(_LEAD_PRIORS, memory=128), Odds([0.65], memory=64)

    @property
    def overall(self) -> float:
        return self._overall[0]

    def guess(self, guesses: Guesses, candidates: list[int], scores: list[float]) -> float:
        """Appends the best candidate, and returns its chance."""
        (top, token), *others = sorted(zip(scores, candidates), reverse=True)
        guesses.tokens.append(token)
        guesses.kinds.append(bisect.bisect(_LEADS, top - others[0][0]) if others else len(_LEADS))
        guesses.chances.append(self._by_lead[guesses.kinds[-1]])
        return guesses.chances[-1]

    def settle(self, guesses: Guesses, came: list[int]) -> int:
        """Learns from the tokens that came, and returns how many guesses held."""
        held = 0
        for guess, kind, token in zip(guesses.tokens, guesses.kinds, came):
            self._by_lead.record(kind, guess == token)
            self._overall.record(0, guess == token)
            if guess != token:
                break
            held += 1
        return held
