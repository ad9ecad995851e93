"""The command line. Each command imports what it needs, so that none pays for another's."""

import argparse
import dataclasses
import gc
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from mlxrunner.settings import Settings, positive

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MODEL_HELP = "a folder, a name in Ollama's store, or a Hugging Face id"


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mlxrunner", description="Runs one language or decision model on MLX.")
    parser.epilog = "Each flag is also an environment variable, MLXRUNNER_<FLAG>."
    commands = parser.add_subparsers(dest="command", required=True)
    model, port = os.environ.get("MLXRUNNER_MODEL"), os.environ.get("MLXRUNNER_PORT")

    run = commands.add_parser("run", help="stream a reply and print its speed; without a prompt, chat")
    run.add_argument("model", nargs="?", default=model or DEFAULT_MODEL, help=_MODEL_HELP)
    run.add_argument("prompt", nargs="?", help="read from standard input if absent and that is not a terminal")
    run.add_argument("--max-tokens", type=positive, metavar="N", help="most tokens in a reply")
    run.add_argument("--temperature", type=float, metavar="T", help="default: the model's, or 0.7 if it has none")
    run.add_argument("--seed", type=int, metavar="N")
    run.add_argument("--file", type=Path, action="append", default=[], help="a picture or sound for the first message")
    run.add_argument("--grammar", type=Path, metavar="FILE", help="a GBNF grammar that replies must follow")

    serve = commands.add_parser("serve", help="serve HTTP; prints its port as a JSON line once ready")
    serve.add_argument("--with-parent", action="store_true", help="end when the process that started this one does")
    runner = commands.add_parser("runner", help="`serve` as Ollama starts it: on loopback, never downloading")
    runner.add_argument("--mlx-engine", "--imagegen-engine", action="store_true", help="accepted and ignored")
    for command in (serve, runner):
        command.add_argument("--model", default=model, required=not model, help=_MODEL_HELP)
        command.add_argument("--port", type=_port, default=port or "8080", help="0 picks a free one (default: 8080)")

    ollama = commands.add_parser("ollama", help="start your own Ollama server with this runner as its MLX engine")
    for command in (run, serve, runner, ollama):
        Settings.add_flags(command)
    return parser


def _follow_parent() -> None:
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _serve(arguments: argparse.Namespace, settings: Settings) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # while loading there is nothing to finish
        signal.signal(number, lambda *_: os._exit(0))
    under_ollama = arguments.command == "runner"
    if under_ollama or arguments.with_parent:
        _follow_parent()
    if under_ollama:  # the parent calls on loopback and sends no key, whatever the environment holds
        settings = dataclasses.replace(settings, host=Settings.host, api_key=None)
    gc.disable()  # what importing makes stays, so no collection needs to walk it; the engine turns this on again
    from mlxrunner.serve import serve

    gc.freeze()
    serve(arguments.model, arguments.port, settings, download=not under_ollama)


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        settings = Settings.resolve(vars(arguments))
        logging.getLogger("mlxrunner").setLevel(logging.DEBUG if settings.verbose else logging.INFO)
        if arguments.command == "run":
            from mlxrunner.terminal import run

            run(arguments, settings)
        elif arguments.command == "ollama":
            from mlxrunner.ollama import serve_ollama

            sys.exit(serve_ollama(settings))
        else:
            _serve(arguments, settings)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit:
        raise
    except BaseException as error:
        logging.getLogger(__name__).debug("its traceback", exc_info=True)
        # Ollama shows its user what follows "Error:" on the line.
        print("Error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr, flush=True)
        os._exit(1)
