"""A checkpoint's tokenizer, chat template and end-of-turn tokens."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from mlxrunner.models.checkpoint import Checkpoint, LoadError, read_text
from mlxrunner.tokenizer.template import ChatTemplate, TemplateError
from mlxrunner.tokenizer.text import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    end_tokens: frozenset[int]


def load_vocabulary(checkpoint: Checkpoint, template_file: Path | None = None) -> Vocabulary:
    tokenizer = load_tokenizer(checkpoint)
    template = _template(checkpoint, tokenizer, template_file)
    configs = (checkpoint.config, checkpoint.config.get("text_config") or {}, checkpoint.json("generation_config.json"))
    ends = [tokenizer.id_of("eos_token"), template.end_of_turn() if template else None]
    for config in configs:
        value = config.get("eos_token_id")
        ends += value if isinstance(value, list) else [value]
    return Vocabulary(tokenizer, template, frozenset(end for end in ends if isinstance(end, int) and end >= 0))


def load_tokenizer(checkpoint: Checkpoint, folder: str = "") -> Tokenizer:
    config = checkpoint.json(f"{folder}special_tokens_map.json") | checkpoint.json(f"{folder}tokenizer_config.json")
    text = checkpoint.text(f"{folder}tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(text) if text is not None else _converted(checkpoint)
    except Exception as error:  # tokenizers raises plain Exception
        problem = "an unreadable" if text is not None else "no"
        raise LoadError(f"{checkpoint.name} has {problem} tokenizer.json ({error}); {checkpoint.remedy}") from error
    return Tokenizer(backend, config)


def _converted(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    """Older models ship a SentencePiece model or a merges file, which transformers can convert."""
    from transformers import AutoTokenizer

    if not {"tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"} & checkpoint.files.keys():
        raise ValueError("nor a vocabulary to make one from")
    with tempfile.TemporaryDirectory() as folder:
        for name, path in checkpoint.files.items():
            if name == Path(name).name and isinstance(path, Path):
                (Path(folder) / name).symlink_to(path.resolve())
        backend: tokenizers.Tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        return backend


def _template(checkpoint: Checkpoint, tokenizer: Tokenizer, chosen: Path | None) -> ChatTemplate | None:
    if chosen:
        if not (text := read_text(chosen)).strip():
            raise LoadError(f"{chosen} is empty; give --chat-template a Jinja template")
        return ChatTemplate({"default": text}, tokenizer)
    source = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("tokenizer_config.json").get("chat_template")
        or checkpoint.json("chat_template.json").get("chat_template")
    )
    sources: dict[str, Any] = (
        {entry["name"]: entry["template"] for entry in source} if isinstance(source, list) else {"default": source}
    )
    if not sources.get("default"):
        return None
    try:
        return ChatTemplate(sources, tokenizer)
    except TemplateError as error:  # raw completions need no template
        log.warning("%s; chat needs --chat-template", error)
        return None
