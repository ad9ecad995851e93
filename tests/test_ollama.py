"""End to end under the real Ollama."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama
import psutil
import pytest

from tests.harness import eventually

PATH = os.pathsep.join([str(Path(__file__).parent.parent / "build/ollama/bin"), os.environ["PATH"]])
BINARY = shutil.which("ollama", path=PATH)
TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
LAUNCH = [sys.executable, "-m", "mlxrunner", "ollama"]
ASK = [{"role": "user", "content": "What is the capital of France?"}]
pytestmark = pytest.mark.skipif(not BINARY, reason="no ollama; `make test` installs it where there is micromamba")


class Parent:
    def __init__(self, home, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.home, self.client = home, ollama.Client(f"127.0.0.1:{self.port}", trust_env=False)
        self.environment = os.environ | {
            **{"PATH": PATH, "HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"},
            **{"OLLAMA_HOST": f"127.0.0.1:{self.port}", "XDG_CACHE_HOME": str(Path.home() / ".cache")},
        }
        self.process = subprocess.Popen([*LAUNCH, *flags], env=self.environment)
        eventually(self._listens, 60)

    def _listens(self):
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0

    def cli(self, *arguments):
        options = {"env": self.environment, "capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        result = subprocess.run([BINARY, *arguments], timeout=200, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create(self, name, folder, *flags):
        copy = self.home / "source"
        shutil.copytree(folder, copy, dirs_exist_ok=True)  # Ollama refuses links
        (self.home / "Modelfile").write_text(f'FROM {copy}\nTEMPLATE """{TEMPLATE}"""\nPARAMETER temperature 0\n')
        self.cli("create", name, "-f", self.home / "Modelfile", *flags)

    def runners(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        pids = {child.pid for child in children}
        return [
            p for p in psutil.process_iter(["cmdline"]) if p.pid in pids and "mlxrunner" in (p.info["cmdline"] or ())
        ]

    def close(self):
        self.process.terminate()
        self.process.wait(20)


@pytest.fixture(scope="module")
def parent(smol_folder, tmp_path_factory):
    parent = Parent(tmp_path_factory.mktemp("ollama"), "--context", "777")
    try:
        parent.create("smol", smol_folder, "--experimental")
        yield parent
    finally:
        parent.close()


def test_run_ps_and_stop(parent):
    assert "Paris" in parent.cli("run", "SMOL", ASK[0]["content"])
    assert len(parent.runners()) == 1
    assert "777" in parent.cli("ps")
    parent.cli("stop", "smol")
    eventually(lambda: not parent.runners())


def test_chat_stop_strings_and_logprobs(parent):
    reply = parent.client.chat("smol", ASK, options={"stop": ["is Par"]}, logprobs=True, top_logprobs=2)
    assert (reply.message.content, reply.done_reason) == ("The capital of France ", "stop")
    assert reply.eval_count == len(reply.logprobs) == 6
    assert len(reply.logprobs[0].top_logprobs) == 2
    with pytest.raises(ollama.ResponseError, match="context holds 777"):
        parent.client.generate("smol", "7" * 800)


def test_four_requests_at_once(parent):
    def ask(i):
        reply = parent.client.generate("smol", f"Write about the number {i}.", options={"num_predict": 12})
        return reply.response, reply.done_reason

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == list(map(ask, range(4)))


def test_gguf_models_stay_with_ollamas_engine(parent, smol_folder):
    parent.cli("stop", "smol")
    parent.create("gguf", smol_folder)
    assert "Paris" in parent.client.chat("gguf", ASK).message.content
    assert not parent.runners()


def test_a_second_server_is_told_what_to_do(parent):
    result = subprocess.run(LAUNCH, env=parent.environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "pick another port, with OLLAMA_HOST=" in result.stderr
