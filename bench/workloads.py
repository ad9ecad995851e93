"""What is raced. Each measure takes a running peer and the round's number, and returns figures by name."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bench.inputs import SUBJECTS, chat, document, edit, essay

PLAIN = ("--no-drafting",)
ATTENTIONS = [("-fa", "on"), ("-fa", "off")]
NGRAMS = [
    ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", n, "--spec-ngram-simple-size-m", m)
    for n, m in ((2, 8), (3, 16), (3, 32))
] + [
    (
        "--spec-type",
        "ngram-mod",
        "--spec-ngram-mod-n-match",
        4,
        "--spec-ngram-mod-n-min",
        2,
        "--spec-ngram-mod-n-max",
        16,
    )
]
DRAFTS = [
    ("--spec-type", "draft-simple", "--spec-draft-n-max", n, "--spec-draft-p-min", p) for n, p in ((3, 0), (7, 0.5))
]


def decode(peer, turn):
    return {"decode, tok/s": peer.complete(essay(turn), 64).decode_rate}


def decode_and_prefill(peer, turn):
    timing = peer.complete(document(1000, turn), 1)
    return decode(peer, turn) | {"prefill of 1,000 tokens, tok/s": timing.prompt_tokens / timing.first}


def memory(peer, turn):
    return decode_and_prefill(peer, turn) | {"peak memory, MB": peer.peak_megabytes()}


def streams(peer, turn):
    started = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        timings = list(pool.map(lambda i: peer.complete(f"{turn} {essay(i)}", 96), range(8)))
    return {"8 streams, tok/s in all": sum(timing.tokens for timing in timings) / (time.perf_counter() - started)}


def questions(peer, turn):
    state, options = document(500, turn), "[A] yes\n[B] no\n[C] unclear\n\nAnswer with the letter only."
    subjects = [*SUBJECTS, "errors", "classes", "numbers", "loops"]
    started = time.perf_counter()
    peer.letters([chat(f"State:\n{state}\n\nQuestion: Is it about {subject}?\n{options}") for subject in subjects])
    return {"12 questions on a new 500-token state, per second": 12 / (time.perf_counter() - started)}


def code_edit(peer, turn):
    return {"code edit, model-free drafting, tok/s": peer.complete(edit(turn), 180).decode_rate}


def prose(peer, turn):
    return {"prose with the 135M draft, tok/s": peer.complete(essay(turn), 128).decode_rate}


def long_context(count):
    def measure(peer, turn):
        timing = peer.complete(chat(document(count - 40, turn) + "\n\nExplain all this at length."), 48)
        return {
            f"prefill of {count:,} tokens, tok/s": timing.prompt_tokens / timing.first,
            f"decode after {count:,} tokens, tok/s": timing.decode_rate,
        }

    return measure


def first_token(peer, turn):
    peer.complete("Hi", 1)
    return {"spawn to first token, seconds": time.perf_counter() - peer.spawned}


class Workload(NamedTuple):
    size: str
    bits: int
    measure: Callable
    ours: tuple = PLAIN
    llama: tuple = ((),)  # sets of flags; the best is reported
    others: tuple = ()  # the further peers that can run it in reasonable time on a CPU
    draft: str | None = None
    most_rounds: int = 99


WORKLOADS = {
    "1.7B-4": Workload("1.7B", 4, memory, llama=(("-c", 2048),), others=("Ollama",)),
    "1.7B-8": Workload("1.7B", 8, decode_and_prefill, others=("Ollama",)),
    "135M-8": Workload("135M", 8, decode, others=("Ollama",)),
    "135M-16": Workload("135M", 16, decode_and_prefill, others=("Ollama",)),
    "streams": Workload("1.7B", 4, streams, llama=[("-np", 8, *flags) for flags in ATTENTIONS]),
    "questions": Workload("1.7B", 4, questions),
    "edit": Workload("1.7B", 4, code_edit, (), NGRAMS),
    "prose": Workload("1.7B", 8, prose, (), DRAFTS, draft="135M"),
    "4000": Workload("1.7B", 4, long_context(4000), llama=ATTENTIONS, most_rounds=3),
    "8000": Workload("1.7B", 4, long_context(8000), llama=ATTENTIONS, most_rounds=1),
    "spawn": Workload("135M", 16, first_token, (), others=("mlx_lm.server",)),
}
