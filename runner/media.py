"""Media on both sides of the queue: placed in a prompt by the HTTP side, and embedded by the generation thread."""

import base64
import bisect
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlxrunner.models.checkpoint import Checkpoint
from mlxrunner.models.media.prompt import Kind, Medium, Prompt, media_kinds
from mlxrunner.models.step import Given
from mlxrunner.request import RequestError
from mlxrunner.tokenizer.text import Tokenizer

if TYPE_CHECKING:
    from mlxrunner.models.media.intake import Intake
    from mlxrunner.models.media.towers import Towers

MOST_MEDIA = 64
_KEPT_BYTES = 64 << 20  # of embeddings, so that a medium behind another prefix is not encoded again


class Attachment(NamedTuple):
    kind: Kind
    encoded: str  # base64, bare or as a data URL
    field: str


class MediaReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.kinds = checkpoint, media_kinds(checkpoint)

    @cached_property
    def intake(self) -> "Intake":
        try:
            from mlxrunner.models.media.intake import Intake
        except ImportError as error:
            raise RequestError(400, 'images and audio need the vision extra: pip install ".[vision]"') from error
        return Intake(self.checkpoint)

    def marker(self, attachment: Attachment) -> str:
        if attachment.kind not in self.kinds:
            what = f"{attachment.field} is {attachment.kind}, which this runner cannot give to {self.checkpoint.name}"
            raise RequestError(400, f"{what}; it takes {' and '.join(['text', *sorted(self.kinds)])}", attachment.field)
        return self.intake.marker(attachment.kind)

    def place(self, tokens: list[int], attachments: Sequence[Attachment], tokenizer: Tokenizer) -> Prompt:
        """Expands each marker among `tokens` to the positions that its medium takes."""
        if len(attachments) > MOST_MEDIA:
            raise RequestError(400, f"a prompt may hold at most {MOST_MEDIA} images and sounds", attachments[-1].field)
        markers = [tokenizer.backend.token_to_id(self.marker(attachment)) for attachment in attachments]
        if [token for token in tokens if token in markers] != markers:
            raise RequestError(400, f"the prompt does not place each of its {len(markers)} media once, in order")
        prompt, waiting = Prompt([], {}), iter(attachments)
        for token in tokens:
            if token in markers:
                medium = prompt.media[len(prompt)] = self._read(next(waiting))
                prompt += medium.tokens
            else:
                prompt.append(token)
        return prompt

    def _read(self, attachment: Attachment) -> Medium:
        kind, encoded, field = attachment
        try:
            text = encoded.partition(";base64,")[2] if encoded.startswith("data:") else encoded
            data = base64.b64decode("".join(text.split()), validate=True)
        except ValueError as error:
            raise RequestError(400, f"{field} must be base64 or a data URL; no path or URL is opened", field) from error
        try:
            return self.intake.medium(kind, data)
        except Exception as error:  # each decoder fails in its own way
            raise RequestError(400, f"{field} cannot be read as {kind}: {error}", field) from error


class Embedder:
    def __init__(self, reader: MediaReader, threads: int | None) -> None:
        self._reader, self._threads = reader, threads
        self._towers: Towers | None = None
        self._kept: OrderedDict[int, Any] = OrderedDict()
        self._kept_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._kept_bytes + (self._towers.nbytes if self._towers else 0)

    def reset(self) -> None:
        self._kept.clear()
        self._kept_bytes = 0

    def given(self, media: dict[int, Medium], start: int, stop: int) -> Given | None:
        """The embeddings among positions `start` to `stop`, counted from `start`."""
        offsets: list[int] = []
        vectors = []
        for first, medium in media.items():
            inside = range(*(bisect.bisect_left(medium.slots, edge - first) for edge in (start, stop)))
            if inside:
                offsets += (first + medium.slots[i] - start for i in inside)
                vectors.append(self._embeddings(medium)[inside.start : inside.stop])
        return Given(offsets, np.concatenate(vectors)) if offsets else None

    def _embeddings(self, medium: Medium) -> Any:
        if medium.digest not in self._kept:
            from mlxrunner.models.media.towers import Towers

            self._towers = self._towers or Towers(self._reader.checkpoint, self._reader.intake, self._threads)
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
            self._kept[medium.digest] = self._towers.embed(medium)
            self._kept_bytes += self._kept[medium.digest].nbytes
        self._kept.move_to_end(medium.digest)
        return self._kept[medium.digest]
