"""The one step: run these tokens on these sequences and give the logits at these positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlxrunner.cache.layout import Layout
from mlxrunner.cache.sequence import SequenceCache

Array = Any  # an MLX array, or a NumPy array from the CPU kernels


class Given(NamedTuple):
    """Embeddings that replace those of some of a row's tokens."""

    offsets: list[int]
    vectors: Any  # [offsets, width], NumPy float32

    def spread(self, length: int) -> tuple[Any, Any]:
        """For each of `length` tokens: whether it has one, and the vector."""
        flags, vectors = np.zeros(length, np.int32), np.zeros((length, self.vectors.shape[1]), np.float32)
        flags[self.offsets], vectors[self.offsets] = 1, self.vectors
        return flags, vectors


@dataclass
class Row:
    cache: SequenceCache
    tokens: list[int] | mx.array  # an array holds a token that the device may still be computing
    wanted: int  # logits are returned for this many positions at the end
    given: Given | None = None

    def __len__(self) -> int:
        return len(self.tokens)


class Tokens(NamedTuple):
    """Consecutive tokens of one sequence, for a TokenFunction."""

    cache: SequenceCache
    position: int  # of the first
    inputs: Sequence[Any]  # for each of the function's inputs, a value per token; None where it is not read
    wanted: Sequence[int]  # the tokens whose results are returned, counted from the first

    @property
    def size(self) -> int:
        return len(self.inputs[0])


class TokenFunction(NamedTuple):
    """A network of our own, written for tokens that each form a row: see tokenwise.py."""

    forward: Callable[..., list[mx.array]]  # (layer caches, positions [tokens], *inputs)
    widths: tuple[int, ...]  # for each input: 0 for integers [tokens, 1], otherwise floats [tokens, 1, width]
    most_tokens: int
    most_with_experts: int = 0  # if more, for a network that has experts


# A TokenFunction ready to run. Gives each result as [wanted tokens, elements], valid until the next call.
Compiled = Callable[[Sequence[Tokens]], list[Array]]


class Model(Protocol):
    layout: Layout
    vocab_size: int
    nbytes: int  # weights and fixed working memory
    step_tokens: int  # more tokens than this in a step gain nothing
    pipelines: bool  # whether a step can be queued before the tokens that it takes are known
    description: str
    side: Compiled | None  # the network's side function, if it has one

    def step(self, rows: list[Row]) -> list[Array | None]:
        """Appends each row's tokens to its cache. Returns [wanted, vocabulary] logits per row, None if none."""
