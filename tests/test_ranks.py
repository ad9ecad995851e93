"""Two ranks on loopback, under MLX's own launcher and its ring backend."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from mlxrunner.client import Runner, RunnerError
from tests.harness import Server, eventually
from tests.test_process import ENDLESS, gone

BIN = Path(sys.executable).parent
PROMPTS = [f"{'0123456789' * 20}{'ab' * i}" for i in range(6)]


def first_of_two_free_ports():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe, contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", (port := probe.getsockname()[1]) + 1)).close()
            return port


@contextlib.contextmanager
def launched(folder, *flags):
    port = first_of_two_free_ports()
    command = [BIN / "mlx.launch", "--backend", "ring", "-n", "2", "--starting-port", str(port), "--"]
    command += [BIN / "mlxrunner", "serve", "--model", folder, "--port", "0", *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as launcher:
        try:
            yield launcher
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


def ranks(launcher):
    return {int(child.environ()["MLX_RANK"]): child for child in psutil.Process(launcher.pid).children()}


def connect(launcher):
    line = launcher.stdout.readline()
    assert line, launcher.stderr.read()
    return Runner.connect(json.loads(line)["url"])


@pytest.mark.parametrize(("name", "memory"), [("llama", "900K"), ("glm4_moe_lite", "1G"), ("qwen3_5", "1G")])
def test_two_ranks_give_one_process_s_text(name, memory, tiny, monkeypatch):
    monkeypatch.setenv("MLXRUNNER_KERNELS", "off")
    with Server(tiny(name)) as single:
        whole = single.runner.status()["Memory"]
        expected = [single.runner.generate(prompt, num_predict=70) for prompt in PROMPTS]
    with launched(tiny(name), "--memory", memory) as launcher, ThreadPoolExecutor(6) as pool:
        runner = connect(launcher)
        assert runner.status()["Memory"] < 0.72 * whole  # the embedding is not split
        abandoned = runner.stream("x", **ENDLESS)
        next(abandoned)
        abandoned.close()
        assert list(pool.map(lambda prompt: runner.generate(prompt, num_predict=70), PROMPTS)) == expected
        runner.reset_cache()
        assert [runner.generate(PROMPTS[0], num_predict=70) for _ in range(2)] == expected[:1] * 2
        assert runner.profile.cached_tokens > 190


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_requests_fail_and_every_rank_exits(victim, busy, tiny):
    # With many layers, a busy rank is nearly always inside a step, with more exchanges queued.
    with ThreadPoolExecutor(1) as pool, launched(tiny(num_hidden_layers=48)) as launcher:
        stream, processes = connect(launcher).stream("x", **ENDLESS), ranks(launcher)
        launcher.send_signal(signal.SIGSTOP)  # so that the ranks must find out by themselves
        if busy:
            next(stream)
            rest = pool.submit(list, stream)
            time.sleep(0.3)  # a token arrives just as a step ends
        processes[victim].kill()
        eventually(lambda: all(gone(process.pid) for process in processes.values()))
        if busy:
            with pytest.raises(RunnerError, match="a rank stopped" if victim else "lost the runner"):
                rest.result()


@pytest.mark.parametrize(
    ("options", "cause"), [({"architecture": "gpt2"}, "no tensor sharding"), ({"num_key_value_heads": 1}, "heads is 1")]
)
def test_a_model_that_cannot_be_split_is_refused(options, cause, tiny):
    with launched(tiny(**options)) as launcher:
        assert re.search(f"Error: .* cannot be split over 2 ranks.*{cause}", launcher.stderr.read())
        launcher.wait(20)
