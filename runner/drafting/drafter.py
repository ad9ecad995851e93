"""What a source of guesses offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from mlxrunner.generation import Generation

MOST_TOKENS = 24  # in one draft; must stay below cache.sequence.REWIND


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token is accepted if those before it are


NO_DRAFT = Draft([], [])
# Given the chance that a further token would be accepted and the seconds that guessing it takes: is it worth that?
Worthwhile = Callable[[float, float], bool]


class Drafter(ABC):
    free = False  # whether proposing costs nothing, and may be done while a token is still in flight
    nbytes = 0

    @abstractmethod
    def propose(self, generations: list[Generation], worthwhile: Worthwhile) -> list[Draft]:
        """For each generation, guesses at what follows its `tokens`."""

    def catch_up(self, generation: Generation) -> None:  # noqa: B027
        """Takes in what was not seen yet, such as the prompt. This is paid once, so it is timed apart."""

    def forget(self, generation: Generation) -> None:  # noqa: B027
        """The generation has ended."""

    def reset(self) -> None:  # noqa: B027
        """Drops all that was kept from earlier requests."""
