"""Chooses, each step, whose guesses to verify and how many: those that raise the expected tokens per second."""

import itertools
import operator
import time

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.drafting.costs import StepCosts, Trial
from mlxrunner.drafting.drafter import MOST_TOKENS, NO_DRAFT, Draft, Drafter
from mlxrunner.generation import Generation
from mlxrunner.sequence import Sequence

_MARGIN = 1.03  # the gain that a draft must promise
_FORCED = 0.95  # a grammar forces text, and the model may still spell it with other tokens
_MOST_REFED = 8  # a recurrent model feeds accepted tokens again after a rejection; past this many it catches up first


def _reach(draft: Draft) -> list[float]:
    """The chance that each token is accepted."""
    return list(itertools.accumulate(draft.chances, operator.mul))


class Speculator:
    def __init__(self, drafters: list[Drafter], *, rewinds: bool = True) -> None:
        """With no drafters it never drafts."""
        self._drafters, self._rewinds = drafters, rewinds
        self.nbytes = sum(drafter.nbytes for drafter in drafters)
        self._costs: dict[int, StepCosts] = {}
        self._lengths: list[int] = []  # before the current step, if a drafter that costs time took part in it
        self._drafting_seconds = self._catching_up = 0.0
        self._trial = Trial()

    @property
    def on_trial(self) -> bool:
        """Whether a drafter spent time on the current step. Such a step must be waited for and timed, drafts or not."""
        return bool(self._lengths)

    def _costs_for(self, generations: list[Generation]) -> StepCosts:
        if (count := len(generations)) not in self._costs:
            self._costs[count] = StepCosts(count)
        return self._costs[count]

    def _can_draft(self, generations: list[Generation]) -> bool:
        return bool(self._drafters and generations and self._costs_for(generations).plain)

    def expects_gain(self, generations: list[Generation]) -> bool:
        """While tokens are in flight: whether to stop pipelining and wait for them, in order to draft."""
        if not self._can_draft(generations):
            return False
        if not self._trial.resting and not all(drafter.free for drafter in self._drafters):
            return True
        drafts = [
            Draft(d.tokens[1:], [d.chances[0] * c for c in d.chances[1:2]] + d.chances[2:])
            for d in self._free_drafts(generations)
        ]
        return any(self._depths(generations, drafts))

    def draft(self, generations: list[Generation], prefix: PrefixCache) -> int:
        """Sets each generation's `draft`, and returns how many tokens that adds to the step."""
        self._lengths, self._drafting_seconds, self._catching_up = [], 0.0, 0.0
        if not self._can_draft(generations):
            return 0
        drafts = self._free_drafts(generations)
        if not self._trial.resting:
            self._add_costly_drafts(generations, drafts)
        for generation, draft, depth in zip(generations, drafts, self._depths(generations, drafts)):
            tokens = draft.tokens[:depth]
            for guide in generation.request.guides if tokens else ():
                tokens = tokens[: guide.legal(tokens)]
            if tokens and prefix.reserve(generation.cache, generation.length + len(tokens)):
                generation.cache.checkpoint()
                generation.draft = tokens
        return sum(len(generation.draft) for generation in generations)

    def _free_drafts(self, generations: list[Generation]) -> list[Draft]:
        offers = [drafter.propose(generations, lambda *_: True) for drafter in self._drafters if drafter.free]
        forced = [max((guide.forced() for guide in g.request.guides), key=len, default=[]) for g in generations]
        offers.append([Draft(tokens, [_FORCED] * len(tokens)) if tokens else NO_DRAFT for tokens in forced])
        return [max(own, key=lambda draft: sum(_reach(draft))) for own in zip(*offers)]

    def _add_costly_drafts(self, generations: list[Generation], drafts: list[Draft]) -> None:
        costs = self._costs_for(generations)
        row_seconds = costs.plain * (costs.ratios(3)[-1] - 1) / 3
        needy = [i for i, draft in enumerate(drafts) if sum(_reach(draft)) < 2 and self._limit(generations[i])]

        def worthwhile(chance: float, seconds: float) -> bool:
            return chance > (seconds + row_seconds) / costs.plain * self._trial.rate * len(generations)

        for drafter in (drafter for drafter in self._drafters if needy and not drafter.free):
            begun = time.perf_counter()
            for i in needy:
                drafter.catch_up(generations[i])
            self._catching_up += time.perf_counter() - begun
            for i, draft in zip(needy, drafter.propose([generations[i] for i in needy], worthwhile)):
                drafts[i] = max(drafts[i], draft, key=lambda draft: sum(_reach(draft)))
            self._drafting_seconds += time.perf_counter() - begun
            self._lengths = [generation.length for generation in generations]
        self._trial.caught_up(self._catching_up)

    def _limit(self, generation: Generation) -> int:
        return 0 if generation.pending > _MOST_REFED else min(MOST_TOKENS, generation.remaining - 1)

    def _depths(self, generations: list[Generation], drafts: list[Draft]) -> list[int]:
        """Takes the likeliest tokens first, as far as gives the most tokens per unit of cost."""
        offers = [
            (chance, i)
            for i, (generation, draft) in enumerate(zip(generations, drafts))
            for chance in _reach(draft)[: max(0, self._limit(generation))]
            if chance > 0.05
        ]
        depths = [0] * len(generations)
        if not offers:
            return depths
        offers.sort(key=lambda offer: -offer[0])
        ratios = self._costs_for(generations).ratios(2 * len(offers))
        best, taken, tokens = len(generations) * _MARGIN, 0, float(len(generations))
        for count, (chance, _) in enumerate(offers, 1):
            tokens += chance
            # Without rewinding, a rejection means that the tokens before it are fed again.
            rows = count if self._rewinds else count + round((1 - chance) * min(count, tokens))
            if tokens / ratios[rows] > best:
                best, taken = tokens / ratios[rows], count
        for _, i in offers[:taken]:
            depths[i] += 1
        return depths

    def timed(self, generations: list[Generation], rows: int, seconds: float) -> None:
        """Learns from a step that fed `rows` tokens for these generations; none are given if it prefilled too."""
        if self._drafters and generations:
            costs = self._costs_for(generations)
            costs.record(rows - len(generations), seconds - self._drafting_seconds)
            if self._lengths:
                tokens = sum(g.length - before for g, before in zip(generations, self._lengths)) / len(generations)
                self._trial.record(tokens, seconds - self._catching_up, costs.plain)
        self._trial.worked(seconds)
        self._lengths, self._drafting_seconds, self._catching_up = [], 0.0, 0.0

    def forget(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation):
            self._trial.review()
            for drafter in self._drafters:
                drafter.forget(sequence)

    def reset(self) -> None:
        for drafter in self._drafters:
            drafter.reset()
