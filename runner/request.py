"""What crosses between the HTTP side and the generation thread: typed requests one way, typed events back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol


class RequestError(Exception):
    """A request cannot be served. The message is for the user, and `field` names the part to blame."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy, with every filter and penalty off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # How many of the last tokens count. None is the reply without the prompt.
    repeat_window: int | None = None
    presence_window: int | None = None  # for the frequency penalty too
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0


class Guide(Protocol):
    """Restricts which tokens may come next."""

    def allowed(self, draft: Sequence[int]) -> list[Any]:
        """After each prefix of a legal draft, the empty one first: a NumPy mask of the vocabulary, or None for all."""

    def legal(self, draft: Sequence[int]) -> int:
        """How many of these tokens could come next."""

    def forced(self) -> list[int]:
        """Tokens that spell the only text that can come next."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    max_tokens: int  # already within the context
    sampling: Sampling = Sampling()
    stops: Sequence[str] = ()
    top_logprobs: int | None = None  # None for no log-probabilities, 0 for the chosen token's alone
    guides: Sequence[Guide] = ()


class Logprob(NamedTuple):
    token: int
    value: float
    top: list[tuple[int, float]]


class Text(NamedTuple):
    """One generated token. Its text may be held back, and come with a later one."""

    text: str
    logprob: Logprob | None = None


StopReason = Literal["end_of_turn", "stop_string", "length"]


class Done(NamedTuple):
    """Durations are in nanoseconds."""

    reason: StopReason
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    prompt_duration: int
    tokens: int
    duration: int
    drafted: int
    accepted: int
    logprob: Logprob | None = None  # of the end-of-turn token


class Scores(NamedTuple):
    """For each position asked about, a Logprob for each token asked about."""

    positions: dict[int, list[Logprob]]
    cached_tokens: int


Event = Text | Done | Scores | RequestError  # all but Text end the request
Sink = Callable[[Event], None]
