"""A model as the HTTP side sees it: what is needed to check a request, and the engine to send it to."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mlxrunner.assembly import assemble, find_drafts
from mlxrunner.engine import Engine
from mlxrunner.media import Attachment, MediaReader
from mlxrunner.metrics import Metrics
from mlxrunner.models.checkpoint import Checkpoint
from mlxrunner.models.load import context_length
from mlxrunner.models.vocabulary import load_vocabulary
from mlxrunner.request import RequestError
from mlxrunner.settings import Settings
from mlxrunner.tokenizer.template import ChatTemplate, Message, TemplateError

if TYPE_CHECKING:
    from mlxrunner.grammar import GrammarCompiler


class LanguageService:
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, on_death: Callable[[BaseException], None], *, download: bool
    ) -> None:
        """Returns once the model is loaded."""
        self.checkpoint, self.settings = checkpoint, settings
        self.metrics = Metrics()
        self.vocabulary = load_vocabulary(checkpoint, settings.chat_template)
        self.tokenizer = self.vocabulary.tokenizer
        self.generation_config = checkpoint.json("generation_config.json")
        self.context = context_length(checkpoint, settings.context)
        self._drafts = drafts = find_drafts(checkpoint, self.tokenizer, settings, download=download)
        self.media = MediaReader(checkpoint)
        self.engine = Engine(lambda: assemble(checkpoint, drafts, self.media, settings, self.metrics), on_death)
        self.vocab_size: int = self.engine.call(lambda decoder: decoder.model.vocab_size).result()

    @property
    def template(self) -> ChatTemplate:
        if self.vocabulary.template is None:
            raise RequestError(
                400, f"{self.checkpoint.name} has no chat template; start the runner with --chat-template FILE"
            )
        return self.vocabulary.template

    def content(self, given: str | list[dict[str, str]]) -> str | list[dict[str, str]]:
        """A message's content as this model's template expects it: in parts if the model takes media."""
        if self.media.kinds and re.search("image|audio", self.template.source):
            return [{"type": "text", "text": given}] if isinstance(given, str) else given
        return given if isinstance(given, str) else "\n".join(part.get("text", "") for part in given)

    def chat_prompt(self, messages: Sequence[Message], variables: Mapping[str, Any], *, shielded: bool = True) -> str:
        """A shielded prompt is for `encode`: control tokens that the messages spell will stay text."""
        if shielded:
            messages, variables = self.tokenizer.shield([list(messages), dict(variables)])
        try:
            return self.template.render(messages, **variables)
        except TemplateError as error:
            raise RequestError(400, str(error), "messages") from error

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from mlxrunner.grammar import GrammarCompiler

        return GrammarCompiler(self.vocabulary, self.vocab_size)

    @cached_property
    def identity(self) -> str:
        """What a saved cache must have been made by. Saved files hold it, so its recipe cannot change."""
        dflash = self._drafts.dflash.digest if self._drafts.dflash else ""
        parts = f"{self.checkpoint.digest} {self.settings.quantize or 0} {self.settings.kv_bits or 0} {dflash}"
        return hashlib.sha256(parts.encode()).hexdigest()

    def encode(
        self,
        text: str,
        field: str,
        *,
        bos: bool = False,
        shielded: bool = False,
        spare: int = 0,
        media: Sequence[Attachment] = (),
    ) -> list[int]:
        """A prompt's tokens, checked. `spare` tokens of the context must be left after it."""
        if len(text) > self.context and (fewest := self.tokenizer.fewest_tokens(text)) > self.context:
            raise self._too_long(f"at least {fewest}", field)
        tokens = self.tokenizer.encode_shielded(text) if shielded else self.tokenizer.encode(text, bos=bos)
        if media:
            tokens = self.media.place(tokens, media, self.tokenizer)
        return self.checked(tokens if text else [], field, spare=spare)

    def checked(self, tokens: list[int], field: str, *, spare: int = 0) -> list[int]:
        if not tokens:
            raise RequestError(400, f"{field} is empty", field)
        if len(tokens) + spare > self.context:
            raise self._too_long(str(len(tokens)), field)
        if min(tokens) < 0 or max(tokens) >= self.vocab_size:
            token = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise RequestError(
                400, f"{field} has token id {token}; the model's ids are 0 to {self.vocab_size - 1}", field
            )
        decoder = self.engine.worker
        if decoder and len(tokens) + spare > (longest := decoder.prefix.longest_sequence):
            raise RequestError(
                400, f"{field} has {len(tokens)} tokens and the memory budget holds {longest}; raise --memory", field
            )
        return tokens

    def _too_long(self, count: str, field: str) -> RequestError:
        return RequestError(
            400, f"{field} is too long: it has {count} tokens and the context holds {self.context}", field
        )
