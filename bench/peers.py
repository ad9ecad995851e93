"""The servers under test, each started as its users would and spoken to over HTTP."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil


class Timing(NamedTuple):
    first: float  # seconds to the first token
    total: float
    prompt_tokens: int
    tokens: int
    text: str

    @property
    def decode_rate(self):
        return (self.tokens - 1) / (self.total - self.first)


class Peer:
    """Subclasses give a command, and say how their API differs from OpenAI's."""

    name, health, path = "", "/health", "/v1/completions"

    def __init__(self, model, threads, flags=()):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model, self.threads, self.flags, self.environment = str(model), threads, flags, dict(os.environ)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=3600, trust_env=False)
        command = list(map(str, [*self.command(), *flags]))
        self.spawned = time.perf_counter()
        self.process = subprocess.Popen(
            command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while not self._ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"this ended before it was ready: {' '.join(command)}")
            time.sleep(0.005)

    def _ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(self.health).status_code == 200

    def close(self):
        self.http.close()
        self.process.terminate()
        self.process.wait()

    def peak_megabytes(self):
        """Linux keeps a high-water mark; elsewhere this is the present size."""
        processes = [own := psutil.Process(self.process.pid), *own.children(recursive=True)]
        if sys.platform != "linux":
            return sum(process.memory_info().rss for process in processes) / 1e6
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6

    def body(self, prompt, count):
        usage = {"stream_options": {"include_usage": True}}
        return {"prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True, **usage}

    def read(self, event):
        """A streamed event's text, and the two token counts if it has them."""
        usage = event.get("usage")
        text = "".join(choice["text"] for choice in event.get("choices", []))
        return text, usage and (usage["prompt_tokens"], usage["completion_tokens"])

    def complete(self, prompt, count, **options):
        started, first, pieces, counts = time.perf_counter(), 0, [], None
        with self.http.stream("POST", self.path, json=self.body(prompt, count) | options) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                if (line := line.removeprefix("data: ")).startswith("{"):
                    text, own = self.read(json.loads(line))
                    first, counts = first or time.perf_counter() - started, own or counts
                    pieces.append(text)
        return Timing(first, time.perf_counter() - started, *counts, "".join(pieces))

    def letters(self, prompts):
        """One token's log-probabilities after each prompt, in turn, so that each finds the last one's prefix cached."""
        for prompt in prompts:
            self.complete(prompt, 1, logprobs=5)


class Ours(Peer):
    name = "mlxrunner"

    def command(self):
        return [
            sys.executable,
            "-m",
            "mlxrunner",
            "serve",
            "--model",
            self.model,
            "--port",
            self.port,
            "--threads",
            self.threads,
        ]

    def letters(self, prompts):
        rows = [{"prompt": prompt, "candidates": list("ABC")} for prompt in prompts]
        self.http.post("/v1/score", json={"rows": rows}).raise_for_status()


class LlamaServer(Peer):
    name, binary = "llama-server", os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")

    def command(self):
        return [
            self.binary,
            "-m",
            self.model,
            "--port",
            self.port,
            "-t",
            self.threads,
            "-c",
            8192,
            "-np",
            1,
            "-fa",
            "on",
        ]


class MlxLm(Peer):
    name = "mlx_lm.server"

    def command(self):
        return [sys.executable, "-m", "mlx_lm", "server", "--model", self.model, "--port", self.port]


class Ollama(Peer):
    """Its own engine on the same GGUF file."""

    name, health, path = "Ollama", "/api/version", "/api/generate"
    binary = shutil.which("ollama") or shutil.which("ollama", path=Path(__file__).parent.parent / "build/ollama/bin")

    def __init__(self, *arguments):
        self.home = tempfile.TemporaryDirectory()
        super().__init__(*arguments)
        (file := Path(self.home.name) / "Modelfile").write_text(f"FROM {self.model}\n")
        subprocess.run([self.binary, "create", "m", "-f", file], env=self.environment, check=True, capture_output=True)

    def command(self):
        self.environment |= {"HOME": self.home.name, "OLLAMA_MODELS": self.home.name, "OLLAMA_NO_CLOUD": "1"}
        self.environment["OLLAMA_HOST"] = f"127.0.0.1:{self.port}"
        return [self.binary, "serve"]

    def close(self):
        super().close()
        self.home.cleanup()

    def body(self, prompt, count):
        options = {"num_predict": count, "temperature": 0, "repeat_penalty": 1, "num_thread": self.threads}
        return {"model": "m", "prompt": prompt, "raw": True, "options": options}

    def read(self, event):
        return event["response"], event["done"] and (event["prompt_eval_count"], event["eval_count"])
