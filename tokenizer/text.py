"""Text to token ids and back."""

import codecs
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import tokenizers

# Put inside text that spells a control token, so that the token is not matched; `encode_shielded` drops it again.
_SHIELD = f"z{secrets.token_hex(12)}z"
_TAIL, _UNSETTLED = 400, 16  # characters, and tokens
# Each thread has its own cache of words. In text without spaces a word takes kilobytes, and the default is 10,000.
_CACHED_WORDS = 256
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


class Tokenizer:
    """A model's tokenizer. Safe to use from several threads."""

    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
        self.backend = _prepared(backend)
        self.size: int = backend.get_vocab_size()
        # Such as {"bos_token": "<s>"}; chat templates read these.
        self.named: dict[str, str] = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        added = backend.get_added_tokens_decoder()
        self._added = {index: token.content for index, token in added.items()}
        self.controls: dict[str, int] = {token.content: index for index, token in added.items() if token.special}
        self._decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
        self._bytes: dict[int, bytes] = {}
        self._opening = self._opening_ids(config)

    def _opening_ids(self, config: Mapping[str, Any]) -> list[int]:
        """What the model expects before any text: its BOS, if it uses one."""
        probe = self.backend.encode("a")
        opening: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        if not opening and config.get("add_bos_token") and (bos := self.id_of("bos_token")) is not None:
            return [bos]
        return opening

    def id_of(self, name: str) -> int | None:
        """The id of a named token such as "eos_token"."""
        return self.backend.token_to_id(self.named[name]) if name in self.named else None

    def encode(self, text: str, *, bos: bool = False) -> list[int]:
        """Control tokens in `text` are live. With `bos`, the ids open with the model's BOS exactly once."""
        ids = _encode(self.backend, text)
        return ids if not bos or ids[: len(self._opening)] == self._opening else self._opening + ids

    def encode_continued(self, text: str, ids: list[int], ending: str) -> list[int]:
        """`encode(text + ending)`, given that `ids` is `encode(text)`. An ending changes only the last few tokens."""
        tail = text[-_TAIL:]
        before, after = self.encode(tail), self.encode(tail + ending)
        settled = len(before) - _UNSETTLED
        if (
            settled > _UNSETTLED
            and before[-2 * _UNSETTLED :] == ids[-2 * _UNSETTLED :]
            and before[:settled] == after[:settled]
        ):
            return ids[:-_UNSETTLED] + after[settled:]
        return after if tail == text else self.encode(text + ending)

    def shield(self, value: Any) -> Any:
        """Marks the control-token spellings in a string, or in the strings of a JSON value, as plain text."""
        if isinstance(value, str):
            return self._control_pattern.sub(lambda match: match[0][0] + _SHIELD + match[0][1:], value)
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.shield(item) for item in value]
        return value

    def encode_shielded(self, text: str) -> list[int]:
        """Encodes text in which the parts that went through `shield` yield no control token."""
        return _encode(self._unshielding if _SHIELD in text else self.backend, text)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        spellings = sorted(self.controls, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @cached_property
    def _unshielding(self) -> tokenizers.Tokenizer:
        """A twin that matches control tokens first and removes the shields after, while normalizing."""
        spec = json.loads(self.backend.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        remove = {"type": "Replace", "pattern": {"String": _SHIELD}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
        return _prepared(tokenizers.Tokenizer.from_str(json.dumps(spec)))

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same in both. One may have a few more added tokens than the other."""
        smaller, larger = sorted((self.backend.get_vocab(), other.backend.get_vocab()), key=len)
        return bool(
            smaller.items() <= larger.items() and len(larger) - len(smaller) <= len(self._added) + len(other._added)
        )

    def fewest_tokens(self, text: str) -> int:
        """A lower bound on the token count that needs no tokenizing."""
        return (len(text) - text.count(_SHIELD) * len(_SHIELD)) // self._longest_token

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. Ids that only pad the model's vocabulary add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece: str | None = self.backend.id_to_token(token)
        if piece is None:
            return b""
        if '"ByteFallback"' in self._decoder and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if '"ByteLevel"' in self._decoder:
            alphabet = _byte_level_alphabet()
            literal = token in self._added or not set(piece) <= alphabet.keys()
            return piece.encode() if literal else bytes(alphabet[char] for char in piece)
        # Decoders trim the space that opens a text, so decode behind another piece.
        text: str = self.backend.decoder.decode(["a", piece])[1:] if self.backend.decoder else piece
        return text.encode()

    def decode(self, ids: Iterable[int]) -> str:
        """The text of a whole sequence, control tokens included."""
        text: str = self.backend.decode(list(ids), skip_special_tokens=False)
        return text


def _prepared(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    backend.no_padding()
    backend.no_truncation()
    if resize := getattr(backend.model, "_resize_cache", None):  # only BPE and Unigram have a cache
        resize(_CACHED_WORDS)
    return backend


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # The batch call releases the GIL, so a long prompt does not stall generation.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


class TextStream:
    """Turns a reply's tokens into text as they come, holding back incomplete UTF-8."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
