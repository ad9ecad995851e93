"""The one step: run these tokens on these sequences and give the logits at these positions."""

from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlxrunner.cache.layout import Layout
from mlxrunner.cache.sequence import SequenceCache

Array = Any  # an MLX array, or a NumPy array from the CPU kernels


@dataclass
class Row:
    cache: SequenceCache
    tokens: list[int] | mx.array  # an array holds a token that the device may still be computing
    wanted: int  # logits are returned for this many positions at the end

    def __len__(self) -> int:
        return len(self.tokens)


class Model(Protocol):
    layout: Layout
    vocab_size: int
    nbytes: int  # weights and fixed working memory
    step_tokens: int  # more tokens than this in a step gain nothing
    pipelines: bool  # whether a step can be queued before the tokens that it takes are known
    description: str

    def step(self, rows: list[Row]) -> list[Array | None]:
        """Appends each row's tokens to its cache. Returns [wanted, vocabulary] logits per row, None if none."""
