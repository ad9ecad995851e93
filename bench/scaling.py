"""`python -m bench.scaling`: time and memory for large requests at one and ten times a size, on a tiny model."""

import contextlib
import tempfile
import time
from pathlib import Path

from bench.inputs import document
from bench.peers import Ours
from tests.tiny import write_model

TEXT = document(400)
CHAT, ONE = "/v1/chat/completions", {"prompt": "x", "num_predict": 1}
CASES = {
    "tokenize, 0.4 MB": lambda n: ("/tokenize", {"content": TEXT * 220 * n}),
    "a prompt past the context, 3 MB": lambda n: ("/completion", {"prompt": TEXT * 1700 * n}),
    "100 score rows": lambda n: (
        "/v1/score",
        {"rows": [{"prompt": f"{TEXT}{i}", "candidates": list("123")} for i in range(100 * n)]},
    ),
    "40 questions": lambda n: (
        "/v1/systemone",
        {"state": TEXT, "questions": {i: {"type": "noul", "instructions": f"{i}"} for i in range(40 * n)}},
    ),
    "100 messages": lambda n: (CHAT, {"messages": [{"role": "user", "content": "x"}] * 100 * n, "max_tokens": 1}),
    "an enum of 5,000 values": lambda n: (
        "/completion",
        ONE | {"format": {"enum": [f"v{i}" for i in range(5000 * n)]}},
    ),
    "6 stop strings of 1,000 characters": lambda n: (
        "/completion",
        {
            "prompt": "x",
            "num_predict": 200,
            "logit_bias": {"100": 100},
            "stop": [f"{chr(97 + i % 9) * 990}{i}" for i in range(6 * n)],
        },
    ),
    "a million values in an unknown field": lambda n: ("/completion", ONE | {"other": [0] * 10**6 * n}),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), "llama", max_position_embeddings=32768)
        for name, make in CASES.items():
            cells = []
            for path, body in map(make, (1, 10)):
                with contextlib.closing(Ours(model, 2)) as peer:
                    before, started = peer.peak_megabytes(), time.perf_counter()
                    status = peer.http.post(path, json=body).status_code
                    cells.append(
                        f"{time.perf_counter() - started:.2f} s, {peer.peak_megabytes() - before:.0f} MB ({status})"
                    )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
