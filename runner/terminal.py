"""`mlxrunner run`: one reply, or a chat, on a terminal."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxrunner.client import Reply, Runner, RunnerError
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.settings import Settings

_TEMPERATURE = 0.7  # for a model that states none; the API's 1.0 is too wild for small ones


def run(arguments: argparse.Namespace, settings: Settings) -> None:
    # Downloading here rather than in the runner puts the progress bars on this terminal.
    checkpoint = find_checkpoint(arguments.model, download=True)
    if settings.draft:
        find_checkpoint(settings.draft, download=True)
    stated = checkpoint.json("generation_config.json").get("temperature", _TEMPERATURE)
    options = {
        "temperature": stated if arguments.temperature is None else arguments.temperature,
        "seed": arguments.seed,
        "grammar_file": arguments.grammar,
    }
    prompt = arguments.prompt if arguments.prompt is not None or sys.stdin.isatty() else sys.stdin.read()
    with Runner.spawn(arguments.model, show_log=settings.verbose, **dataclasses.asdict(settings)) as runner:
        conversation = _Conversation(runner, options, arguments.max_tokens, arguments.file)
        if prompt is not None:
            return conversation.say(prompt)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing)
        print("Ctrl-C stops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
        with contextlib.suppress(EOFError):
            while True:
                conversation.take_turn(input(">>> "))


class _Conversation:
    def __init__(self, runner: Runner, options: dict[str, Any], max_tokens: int | None, files: list[Path]) -> None:
        self._runner, self._options, self._max_tokens, self._files = runner, options, max_tokens, files
        self._messages: list[dict[str, Any]] = []
        try:
            runner.apply_chat_template([{"role": "user", "content": "Hello"}])
            self._chats = True
        except RunnerError as error:
            if "--chat-template" not in str(error):
                raise
            print("This model has no chat template, so it continues your text as it is.", file=sys.stderr)
            self._chats = False

    def _pieces(self, messages: list[dict[str, Any]]) -> Iterator[Reply]:
        if self._chats:
            return self._runner.stream_chat(messages, max_tokens=self._max_tokens, **self._options)
        files = messages[-1].get("files", [])
        prompt = "".join(f"[img-{i}]" for i in range(len(files))) + messages[-1]["content"]
        return map(Reply, self._runner.stream(prompt, files=files, num_predict=self._max_tokens, **self._options))

    def say(self, text: str) -> None:
        files = {"files": self._files} if self._files and not self._messages else {}
        messages, reply = [*self._messages, {"role": "user", "content": text, **files}], ""
        for piece in self._pieces(messages):
            print(piece.reasoning, end="", file=sys.stderr, flush=True)
            print(piece.content, end="", flush=True)
            reply += piece.content
        self._messages = [*messages, {"role": "assistant", "content": reply}]
        print(flush=True)
        if profile := self._runner.profile:
            print(
                f"[{profile.generated_tokens} tokens at {profile.tokens_per_second:.1f} tok/s; "
                f"{profile.prompt_tokens} prompt tokens ({profile.cached_tokens} cached) "
                f"in {profile.prompt_time:.2f} s]",
                file=sys.stderr,
            )

    def take_turn(self, text: str) -> None:
        try:
            if text.strip():
                self.say(text)
        except KeyboardInterrupt:
            self._runner.cancel()
            print()
        except RunnerError as error:
            if error.status is None:
                raise
            print(f"Error: {error}", file=sys.stderr)
