"""A client that spawns and supervises a runner, or connects to one. It imports only the standard library."""

import base64
import contextlib
import http.client
import json
import mimetypes
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from mlxrunner.settings import Settings, variable

Message = Mapping[str, Any]


class RunnerError(Exception):
    """The runner refused a request or failed it. `status` is the HTTP status, if it got that far."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RunnerDied(RunnerError):
    """The runner's process ended. The message carries its last words."""


@dataclass(frozen=True)
class Profile:
    """One generation. Times are in seconds; the time to the first token is as this client saw it."""

    stop_reason: str  # "end_of_turn", "stop_string", "length" or "cancelled"
    first_token_time: float
    stop_string: str | None = None
    prompt_time: float = 0.0
    decode_time: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def tokens_per_second(self) -> float:
        """Decoding speed. The first token comes with the prompt, and an end-of-turn token takes a step too."""
        steps = self.generated_tokens - (self.stop_reason != "end_of_turn")
        return steps / self.decode_time if steps > 0 and self.decode_time else 0.0


@dataclass
class Reply:
    """A chat reply, or one streamed piece of it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Runner:
    """Use as a context manager. Several threads may share one."""

    def __init__(self, url: str, api_key: str | None = None, child: "_Child | None" = None) -> None:
        self.url, self._api_key, self._child = url, api_key, child
        self.profile: Profile | None = None  # of the last generation to end
        self._streams: set[socket.socket] = set()

    @classmethod
    def spawn(cls, model: str | os.PathLike[str], *, show_log: bool = False, **settings: Any) -> Self:
        """Starts a runner and returns once it is ready. `settings` are the flags, as in `quantize=4`."""
        Settings(**settings)  # a misspelt name fails here
        environment = os.environ | {variable(name): str(value) for name, value in settings.items() if value is not None}
        child = _Child(os.fspath(model), environment, show_log)
        return cls(child.url, environment.get(variable("api_key")), child)

    @classmethod
    def connect(cls, url: str, api_key: str | None = None) -> Self:
        runner = cls(url, api_key)
        runner.status()
        return runner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the runner if this client started it."""
        self.cancel()
        if self._child:
            self._child.stop()

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child else None

    def generate(self, prompt: str, **options: Any) -> str:
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """`options` are those of /completion, `grammar_file`, and `files` for the prompt's `[img-N]` markers.

        Closing the iterator cancels the generation.
        """
        media = [{"kind": kind, "data": data} for kind, data in map(_media_file, options.pop("files", ()))]
        for line in self._generation("/completion", {"prompt": prompt, "media": media, **options}):
            if line["content"]:
                yield line["content"]

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        pieces = list(self.stream_chat(messages, **options))
        calls = [call for piece in pieces for call in piece.tool_calls]
        return Reply("".join(p.content for p in pieces), "".join(p.reasoning for p in pieces), calls)

    def stream_chat(self, messages: Sequence[Message], **options: Any) -> Iterator[Reply]:
        """`options` are those of /v1/chat/completions, and `grammar_file`. A message may list `files` of media."""
        messages = list(map(_with_files, messages))
        for choice in self._generation("/v1/chat/completions", {"messages": messages, **options, "stream": True}):
            delta = choice["delta"]
            piece = Reply(delta.get("content", ""), delta.get("reasoning", ""), delta.get("tool_calls", []))
            if piece != Reply():
                yield piece

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> str:
        """`options`: tools, enable_thinking, add_generation_prompt."""
        return str(self._call("/v1/template", {"messages": list(map(_with_files, messages)), **options})["prompt"])

    def score(self, prompt: str, candidates: Sequence[str]) -> list[float]:
        """The log-probability of each candidate as the prompt's continuation."""
        return list(self._call("/v1/score", {"rows": [{"prompt": prompt, "candidates": candidates}]})["logits"][0])

    def decide(self, state: Any, questions: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """The answers to /v1/systemone questions, by name. `files` are pictures that go with the state."""
        options.setdefault("images", [_media_file(path)[1] for path in options.pop("files", ())])
        return dict(self._call("/v1/systemone", {"state": state, "questions": questions, **options})["answers"])

    def save_cache(self, name: str, prompt: str) -> int:
        """Returns the number of tokens saved."""
        return int(self._call("/v1/cache/save", {"name": name, "prompt": prompt})["tokens"])

    def load_cache(self, name: str) -> int:
        return int(self._call("/v1/cache/load", {"name": name})["tokens"])

    def reset_cache(self) -> None:
        self._call("/v1/cache/reset", {})

    def eject(self) -> None:
        """Frees the model. The next request loads it again."""
        self._call("/v1/unload", {})

    def status(self) -> dict[str, int]:
        return dict(self._call("/v1/status", None))

    def cancel(self) -> None:
        """Ends this client's generations, from any thread. They return what they have so far."""
        for stream in list(self._streams):
            self._streams.discard(stream)
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def _generation(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if file := body.pop("grammar_file", None):
            body["grammar"] = Path(file).read_text(encoding="utf-8-sig")
            if not body["grammar"]:  # which the API would take as no grammar
                raise RunnerError(f"the grammar file {file} is empty")
        started, first = time.perf_counter(), 0.0
        with self._connection() as connection:
            stream = connection.sock
            self._streams.add(stream)
            try:
                for raw in self._send(connection, path, body):
                    if not (text := raw.removeprefix(b"data: ").strip()).startswith(b"{"):
                        continue
                    line = json.loads(text)
                    if problem := line.get("Error") or line.get("error"):
                        raise RunnerError(problem.get("error") or problem["message"], problem.get("StatusCode", 500))
                    line = line["choices"][0] if "choices" in line else line
                    if "role" not in line.get("delta", {}):
                        first = first or time.perf_counter() - started
                    if ending := line if line.get("done") else line.get("profile"):
                        self.profile = _profile(ending, first)
                    yield line
                    if ending:
                        return
                raise ConnectionError("the reply ended early")
            except (OSError, ValueError, http.client.HTTPException, GeneratorExit) as error:
                if stream in self._streams and not isinstance(error, GeneratorExit):
                    raise
                self.profile = Profile("cancelled", first)
            finally:
                self._streams.discard(stream)

    def _call(self, path: str, body: Any) -> Any:
        with self._connection() as connection:
            return json.load(self._send(connection, path, body))

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPConnection]:
        address = urlsplit(self.url if "//" in self.url else f"http://{self.url}")
        kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(address.netloc)) as connection:
                connection.connect()
                yield connection
        except (OSError, http.client.HTTPException) as error:
            raise self._died() or RunnerError(f"lost the runner at {self.url}: {error}") from error

    def _send(self, connection: http.client.HTTPConnection, path: str, body: Any) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            message: Any = response.read().decode(errors="replace")
            if response.getheader("Content-Type") == "application/json":
                message = json.loads(message)["error"]
            raise RunnerError(message["message"] if isinstance(message, dict) else message, response.status)
        return response

    def _died(self) -> RunnerDied | None:
        return self._child.death(wait=1.0) if self._child else None


def _media_file(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The file's kind, and its bytes in base64."""
    kind = "audio" if (mimetypes.guess_type(path)[0] or "").startswith("audio/") else "image"
    return kind, base64.b64encode(Path(path).expanduser().read_bytes()).decode()


def _with_files(message: Message) -> Message:
    if not message.get("files"):
        return message
    parts = [
        {"type": "input_audio", "input_audio": {"data": data}}
        if kind == "audio"
        else {"type": "image_url", "image_url": {"url": data}}
        for kind, data in map(_media_file, message["files"])
    ]
    content = message.get("content", "")
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {key: value for key, value in message.items() if key != "files"} | {"content": [*parts, *content]}


def _profile(line: Mapping[str, Any], first_token_time: float) -> Profile:
    counts = ("prompt_eval_count", "prompt_eval_cached_count", "eval_count", "draft_count", "draft_accepted_count")
    times = (line["prompt_eval_duration"] / 1e9, line["eval_duration"] / 1e9)
    return Profile(line["stop_reason"], first_token_time, line["stop_string"], *times, *(line[key] for key in counts))


class _Child:
    def __init__(self, model: str, environment: Mapping[str, str], show_log: bool) -> None:
        command = [sys.executable, "-P", "-m", "mlxrunner", "serve", "--with-parent", "--port=0", f"--model={model}"]
        # In a session of its own, Ctrl-C at a terminal interrupts the parent alone.
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._log: deque[bytes] = deque(maxlen=20)
        self._reader = threading.Thread(target=self._read_log, args=(show_log,), daemon=True)
        self._reader.start()
        assert self.process.stdout
        try:
            with self.process.stdout as output:
                ready = next((line for line in output if line.startswith(b'{"port"')), None)
            if ready is None:
                raise self.death(wait=5.0) or RunnerDied("the runner closed its output before it was ready")
            self.url: str = json.loads(ready)["url"]
        except BaseException:
            self.stop()
            raise

    def _read_log(self, show: bool) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self._log.append(line)
                if show:
                    sys.stderr.write(line.decode(errors="replace"))

    def death(self, wait: float) -> RunnerDied | None:
        try:
            code = self.process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(wait)
        words = b"".join(self._log).decode(errors="replace").strip()
        if "Error: " in words:
            return RunnerDied(words.rpartition("\nError: ")[2].removeprefix("Error: "))
        return RunnerDied(
            f"the runner {f'was killed by signal {-code}' if code < 0 else f'exited with status {code}'}: {words}"
        )

    def stop(self) -> None:
        self.process.terminate()
        if not self.death(wait=3.0):
            self.process.kill()
            self.process.wait()
