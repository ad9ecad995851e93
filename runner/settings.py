"""The runner's settings. Each is a flag, and an environment variable for when a parent fixes the command line."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def size(text: str) -> int:
    """G and GiB are powers of 1024, as for `docker --memory`; GB is a power of 1000."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?b|i)?|b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a size such as 8G or 512MB, not {text!r}")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def _one_of(*allowed: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.strip() not in map(str, allowed):
            raise argparse.ArgumentTypeError(f"must be {' or '.join(map(str, allowed))}, not {text!r}")
        return type(allowed[0])(text.strip())

    return parse


def _switch(text: str) -> bool:
    answers = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
    if text.strip().lower() not in answers:
        raise argparse.ArgumentTypeError(f"must be 1 or 0, not {text!r}")
    return answers[text.strip().lower()]


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _flag(default: Any, parse: Callable[[str], Any], metavar: str | None, meaning: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": meaning})


@dataclass(frozen=True)
class Settings:
    quantize: int | None = _flag(None, _one_of(4, 8), "4|8", "quantize unquantized weights on load")
    context: int | None = _flag(None, positive, "N", "most tokens in a prompt and its reply (default: the model's)")
    parallel: int = _flag(16, positive, "N", "most sequences that run at once (default: 16)")
    prefill_chunk: int = _flag(2048, positive, "N", "most prompt tokens in one step (default: 2048)")
    threads: int | None = _flag(None, positive, "N", "threads for the CPU kernels (default: the usable cores)")
    memory: int | None = _flag(None, size, "SIZE", "budget for weights and caches (default: from free memory)")
    kv_bits: int | None = _flag(None, _one_of(8), "8", "keep cached keys and values in 8 bits")
    cache_dir: Path | None = _flag(None, _path, "DIR", "folder for saved caches (default: ~/.local/share/mlxrunner)")
    draft: str | None = _flag(None, str, "MODEL", "a smaller model with the same tokenizer, or a DFlash draft")
    no_drafting: bool = _flag(False, _switch, None, "turn speculative decoding off")
    chat_template: Path | None = _flag(None, _path, "FILE", "a Jinja chat template to use instead of the model's")
    precision: str = _flag("float16", _one_of("float16", "float32"), "float16|float32", "for decision models on a GPU")
    host: str = _flag("127.0.0.1", str, "H", "address to listen on; beyond loopback it needs --api-key")
    api_key: str | None = _flag(None, str, "K", "require `Authorization: Bearer K`")
    verbose: bool = _flag(False, _switch, None, "log more")

    @property
    def saved_caches(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "mlxrunner"

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        for each in dataclasses.fields(Settings):
            name, about = "--" + each.name.replace("_", "-"), each.metadata
            if about["metavar"]:
                parser.add_argument(name, type=about["parse"], metavar=about["metavar"], help=about["help"])
            else:
                parser.add_argument(name, action="store_true", default=None, help=about["help"])

    @staticmethod
    def resolve(given: Mapping[str, Any]) -> "Settings":
        """What is given wins over the environment, which wins over the defaults."""
        values = {}
        for each in dataclasses.fields(Settings):
            if given.get(each.name) is not None:
                values[each.name] = given[each.name]
            elif text := os.environ.get(variable(each.name)):
                try:
                    values[each.name] = each.metadata["parse"](text)
                except argparse.ArgumentTypeError as error:
                    raise ValueError(f"{variable(each.name)} {error}") from error
        return Settings(**values)

    def environment(self) -> dict[str, str]:
        """These settings as variables for a child process."""
        return {variable(name): str(value) for name, value in dataclasses.asdict(self).items() if value is not None}


def variable(name: str) -> str:
    return f"MLXRUNNER_{name.upper()}"
