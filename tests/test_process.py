"""The command line, the client, signals, faults and installation."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from mlxrunner.client import Runner, RunnerDied, RunnerError
from tests.harness import Server, eventually
from tests.soak import soak

ROOT = Path(__file__).parent.parent
MLXRUNNER = [sys.executable, "-m", "mlxrunner"]
ENDLESS = {"logit_bias": {0: -100, 2: -100}, "temperature": 1}


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_run_streams_a_reply_and_its_speed(smol_folder):
    result = run(*MLXRUNNER, "run", smol_folder, "--temperature", "0", input="What is the capital of France?")
    assert "Paris" in result.stdout
    assert re.search(r"\d+ tokens at [\d.]+ tok/s", result.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_end_it_cleanly_during_generation(number, smol_folder):
    with Runner.spawn(smol_folder) as runner:
        stream = runner.stream("a", **ENDLESS)
        next(stream)
        os.kill(runner.pid, number)
        with pytest.raises(RunnerError, match="shutting down"):
            list(stream)
        assert runner._child.process.wait(2) == 0


def test_runner_ends_when_its_parent_is_killed(tiny):
    command = [*MLXRUNNER, "runner", "--imagegen-engine", "--verbose", "--model", str(tiny()), "--port", "0"]
    code = f"import subprocess; subprocess.run({command!r})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        assert json.loads(parent.stdout.readline())["port"]
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    eventually(lambda: gone(child.pid))


def test_a_port_in_use_and_a_bad_setting_are_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(*MLXRUNNER, "serve", "--model", tiny(), "--port", taken.getsockname()[1])
    assert (result.returncode, "pick another with --port" in result.stderr) == (1, True)
    result = run(*MLXRUNNER, "serve", "--model", tiny(), env=os.environ | {"MLXRUNNER_MEMORY": "lots"})
    assert "MLXRUNNER_MEMORY must be a size" in result.stderr


@pytest.mark.parametrize("writable", [True, False])
def test_two_runners_start_at_once_on_a_cold_or_unwritable_kernel_cache(writable, tiny, tmp_path, monkeypatch, server):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path if writable else tmp_path / "file"))

    def reply(folder):
        with Runner.spawn(folder) as runner:
            return runner.generate("x", num_predict=8)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(reply, [tiny()] * 2)) == [server.complete("x", num_predict=8)[0]] * 2


def test_the_process_exits_if_the_generation_thread_dies(tiny):
    code = "from mlxrunner import cli, scheduler; scheduler.Scheduler.plan = lambda self: 1 / 0; cli.main()"
    command = [sys.executable, "-c", code, "serve", "--model", tiny(), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        with httpx.Client(base_url=json.loads(process.stdout.readline())["url"], trust_env=False) as http:
            assert "generation thread died" in http.post("/completion", json={"prompt": "x"}).text
        assert process.wait(5) == 1
        assert "Error: the generation thread died" in process.stderr.read()


def test_client(smol):
    runner = Runner.connect(smol.url)
    reply = runner.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.content
    assert runner.profile.stop_reason == "end_of_turn"
    assert runner.profile.tokens_per_second > 0
    paris, rome = runner.score("The capital of France is", [" Paris", " Rome"])
    assert paris > rome
    stream = runner.stream("a", **ENDLESS)
    next(stream)
    threading.Thread(target=runner.cancel).start()
    list(stream)
    assert runner.profile.stop_reason == "cancelled"
    with pytest.raises(RunnerError, match="top_p") as caught:
        runner.generate("a", top_p=7)
    assert caught.value.status == 400


def test_a_dead_runner_raises_with_its_last_words(tiny):
    with Server(tiny()) as server:
        os.kill(server.runner.pid, signal.SIGKILL)
        with pytest.raises(RunnerDied, match="killed by signal 9: loaded"):
            server.runner.generate("x")


def test_the_client_imports_nothing_heavy():
    code = "import sys, mlxrunner.client; print({'mlx', 'numpy', 'starlette'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_generates_when_installed_outside_the_checkout(source, tiny, tmp_path):
    copy, target = tmp_path / "copy", tmp_path / "site"
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines()
    for name in (name for name in listed if (ROOT / name).is_file()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes((ROOT / name).read_bytes())
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", copy, check=True)
        (package,) = copy.glob("dist/*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m."]):
            run("git", *step, cwd=copy, check=True)
        package = f"git+file://{copy}"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, "--target", target, package, check=True)
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "mlxrunner"}
    # Without the site module the checkout's editable install is out of reach, and the dependencies are not.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), str(Path(httpx.__file__).parent.parent)])}
    command = [sys.executable, "-S", "-m", "mlxrunner", "serve", "--model", tiny(), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, cwd=tmp_path) as process:
        try:
            assert Runner.connect(json.loads(process.stdout.readline())["url"]).generate("x", num_predict=8)
        finally:
            process.terminate()


def test_a_short_soak(tiny, tmp_path):
    kinds, _ = soak(tiny("qwen3_5"), 200, tmp_path)
    assert kinds.total() == 200


def test_new_words_do_not_pile_up_in_memory(tiny):
    with Server(tiny()) as server:
        sizes = []
        for first in range(0, 10_000, 50):
            server.post("/tokenize", content=" ".join(f"{word:0200}" for word in range(first, first + 50)))
            sizes.append(psutil.Process(server.runner.pid).memory_info().rss)
    assert sizes[-1] - sizes[10] < 25e6  # the tokenizer's default cache would take 75 MB


def test_the_parent_in_the_docs(smol_folder):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/running.md").read_text(), re.DOTALL)[1]
    with subprocess.Popen([sys.executable, "-c", code, smol_folder], stdout=subprocess.PIPE) as parent:
        try:
            url = f"http://127.0.0.1:{int(parent.stdout.readline())}"
            assert "Paris" in httpx.post(url, content="What is the capital of France?", trust_env=False).text
        finally:
            parent.kill()
