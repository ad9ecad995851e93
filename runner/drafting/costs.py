"""What drafting costs, learned from the steps that run."""

import itertools

_FIRST_GUESS = 0.6  # a row adds this much of a plain step, over the sequences plus three
_MOST_DEVIATION = 1.25  # a single slow step is more likely the machine's doing than the draft's
_FORGETTING = 0.999  # per plain step, so that a depth that was once timed badly gets tried again
_FIRST_CREDIT, _MOST_CREDIT = 4.0, 24.0  # in plain steps
_ALLOWANCE = 0.015  # the share of all working time that may be lost on trying a drafter
_MOST_SAVED = 10.0  # seconds; older gains excuse no loss


class StepCosts:
    """For a fixed number of sequences. Costs are kept relative to the plain step, which drifts as contexts grow.

    Where plain steps are pipelined and drafted ones are not, that loss shows in every ratio.
    """

    def __init__(self, sequences: int) -> None:
        self.plain = 0.0  # seconds; 0 until one has been timed
        self._slope = _FIRST_GUESS / (sequences + 3)
        self._ratios = {0: 1.0}

    def ratios(self, most: int) -> list[float]:
        """The cost of a step with 0 to `most` extra rows, in plain steps."""
        rows = sorted(self._ratios)
        known = [max(1.0, ratio) for ratio in itertools.accumulate((self._ratios[n] for n in reversed(rows)), min)][
            ::-1
        ]
        slope = (known[-1] - 1) / rows[-1] if rows[-1] >= 4 else self._slope
        ratios: list[float] = []
        for (start, low), (stop, high) in itertools.pairwise(zip(rows, known)):
            ratios += (low + (high - low) * (n - start) / (stop - start) for n in range(start, min(stop, most + 1)))
        return ratios + [known[-1] + slope * n for n in range(most + 1 - rows[-1])]

    def record(self, rows: int, seconds: float) -> None:
        if not self.plain:
            self.plain = 0.0 if rows else seconds
            return
        if rows not in self._ratios:
            self._ratios[rows] = seconds / self.plain
            return
        error = min(seconds / (self.plain * self._ratios[rows]), _MOST_DEVIATION) - 1
        self.plain *= 1 + error * (0.1 if rows else 0.4)
        if rows:
            self._ratios[rows] *= 1 + error * 0.2
        else:
            self._ratios = {n: 1 + (ratio - 1) * _FORGETTING for n, ratio in self._ratios.items()}


class Trial:
    """Keeps the accounts of drafters that cost time, and rests them until the allowance has made up for a loss.

    Credit follows the rounds alone, and ends a bad run within a few steps. The balance counts catching up as well,
    which takes a reply to earn back, so it is reviewed only when one ends.
    """

    def __init__(self) -> None:
        self.resting = False
        self.rate = 1.0  # tokens per sequence in the time of a plain step
        self._credit = _FIRST_CREDIT
        self._balance = 1.0  # seconds; a first use is slow
        self._tokens = self._cost = 8.0

    def worked(self, seconds: float) -> None:
        self._balance = min(self._balance + seconds * _ALLOWANCE, _MOST_SAVED)
        self.resting &= self._balance < 0

    def caught_up(self, seconds: float) -> None:
        self._balance -= seconds

    def record(self, tokens: float, seconds: float, plain: float) -> None:
        """A round gave `tokens` per sequence in `seconds`, where a plain step takes `plain`."""
        self._tokens, self._cost = self._tokens * 0.9 + tokens, self._cost * 0.9 + seconds / plain
        self.rate = max(1.0, self._tokens / self._cost)
        self._credit = min(self._credit + tokens - seconds / plain, _MOST_CREDIT)
        self._balance += tokens * plain - seconds
        if self._credit < 0:
            self._credit, self._balance = _FIRST_CREDIT, min(self._balance, -_FIRST_CREDIT * plain)
            self.review()

    def review(self) -> None:
        self.resting = self._balance < 0
