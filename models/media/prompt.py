"""Prompts that hold media. The model sees ordinary positions whose embeddings are given rather than looked up."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from mlxrunner.models.checkpoint import Checkpoint

Kind = Literal["image", "audio"]
# Models whose text part needs nothing but the embeddings: no positions in two dimensions, no mask of its own.
_KINDS: dict[str, tuple[Kind, ...]] = {"idefics3": ("image",), "smolvlm": ("image",), "gemma4": ("image", "audio")}


def media_kinds(checkpoint: Checkpoint) -> set[Kind]:
    config = checkpoint.config
    kinds = _KINDS.get(config.get("model_type", ""), ())
    present = {"image": config.get("vision_config"), "audio": config.get("audio_config")}
    if checkpoint.setting("use_bidirectional_attention"):
        present["image"] = None
    return {kind for kind in kinds if present[kind]}


@dataclass(frozen=True)
class Medium:
    kind: Kind
    digest: int  # of the content; above any token id
    data: bytes = field(repr=False, compare=False)
    tokens: list[int] = field(compare=False)  # what it takes up in a prompt, with 0 for each embedding
    slots: list[int] = field(compare=False)  # which of those are embeddings


class Prompt(list[int]):
    """Token ids, and media by the position at which each starts."""

    def __init__(self, tokens: Iterable[int], media: dict[int, Medium]) -> None:
        super().__init__(tokens)
        self.media = media


def media_of(tokens: list[int]) -> dict[int, Medium]:
    return tokens.media if isinstance(tokens, Prompt) else {}
