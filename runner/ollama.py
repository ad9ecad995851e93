"""`mlxrunner ollama`: the user's own Ollama server, starting this runner wherever it would start its MLX engine.

Ollama starts its runners by executing its own path again. So a private copy of it is started, and that path is then
given to a script which sends MLX models here and everything else to the real binary.
"""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from mlxrunner.settings import Settings

# Ollama points these at its own libraries, which would shadow MLX's.
_RESTORED = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME")
_SCRIPT = """#!/bin/sh
if [ "$1" = runner ]; then
    case " $* " in
        *" --mlx-engine "*) mlx=yes ;;
        *"-engine "* | *" --model /"*) mlx=no ;;  # another engine, or the path of a GGUF blob
        *" --model "*) mlx=yes ;;
    esac
    if [ "$mlx" = yes ]; then
        {restore}
        exec {python} -P -m mlxrunner "$@"
    fi
fi
exec {ollama} "$@"
"""


def _address() -> tuple[str, int]:
    text = os.environ.get("OLLAMA_HOST", "").strip("\"' ")
    address = urlsplit(text if "//" in text else f"//{text}")
    return address.hostname or "127.0.0.1", address.port or {"http": 80, "https": 443}.get(address.scheme, 11434)


def _check_port() -> None:
    host, port = _address()
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        stop = "quit Ollama from the menu bar" if sys.platform == "darwin" else "run `sudo systemctl stop ollama`"
        raise OSError(
            f"cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}). If another Ollama holds it, {stop} "
            f"or end its `ollama serve`; or pick another port, with OLLAMA_HOST=127.0.0.1:{port + 1} here and for "
            "its clients"
        ) from error


def _script(real: Path) -> str:
    restore = [
        f"export {name}={shlex.quote(os.environ[name])}" if name in os.environ else f"unset {name}"
        for name in _RESTORED
    ]
    return _SCRIPT.format(restore="; ".join(restore), python=shlex.quote(sys.executable), ollama=shlex.quote(str(real)))


def _private_copy(real: Path, folder: Path) -> Path:
    """Ollama finds its libraries in ../lib or, on macOS, beside itself."""
    (folder / "bin").mkdir()
    (folder / "lib").symlink_to(real.parent.parent / "lib")
    for neighbour in real.parent.iterdir():
        if neighbour.name != "ollama":
            (folder / "bin" / neighbour.name).symlink_to(neighbour)
    return Path(shutil.copy(real, folder / "bin" / "ollama"))


def serve_ollama(settings: Settings) -> int:
    """Returns the server's exit status."""
    found = shutil.which("ollama")
    if not found:
        raise OSError("there is no `ollama` on PATH; install it from https://ollama.com/download")
    real = Path(found).resolve()
    _check_port()
    with tempfile.TemporaryDirectory(prefix="mlxrunner-ollama-") as folder:
        copy = _private_copy(real, Path(folder))
        script = Path(folder) / "script"
        script.write_text(_script(real))
        script.chmod(0o700)
        server = subprocess.Popen([copy, "serve"], env=os.environ | settings.environment())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: server.terminate())
        if sys.platform == "darwin":  # its loader may still be reading the file; Linux is done once exec returns
            time.sleep(1)
        script.replace(copy)
        return server.wait()
