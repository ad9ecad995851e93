"""`python -m tests.soak [requests]`: mixed requests with random disconnects, under a small memory budget."""

import json
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.harness import Server, eventually
from tests.test_grammar import SCHEMA
from tests.test_scoring import QUESTIONS
from tests.tiny import write_model

PROMPTS = [f"{'0123456789' * (i % 7 * 6)}{i * 7919}" for i in range(40)]
KINDS = {"greedy": 30, "sampled": 15, "left": 20, "chat": 10, "score": 10, "questions": 4, "saved": 3, "bad": 6}
KINDS |= {"reset": 1, "unload": 0.2}


def one_request(server, expected, seed):
    rng = random.Random(seed)
    (kind,), prompt = rng.choices(list(KINDS), list(KINDS.values())), rng.choice(PROMPTS)
    if kind == "greedy":
        assert server.complete(prompt, num_predict=24)[0] == expected[prompt]
    elif kind == "sampled":
        server.complete(f"{prompt}{seed}", temperature=1, top_p=0.9, top_logprobs=2, num_predict=rng.randint(1, 200))
    elif kind == "left":
        with server.http.stream("POST", "/completion", json={"prompt": f"{seed}{prompt}"}) as response:
            list(zip(range(rng.randint(0, 5)), response.iter_lines()))
    elif kind == "chat":
        form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        messages = [{"role": "user", "content": prompt}]
        json.loads(server.runner.chat(messages, response_format=form, thinking_budget=4).content)
    elif kind == "score":
        assert max(server.runner.score(prompt, ["1", "23"])) < 0
    elif kind == "questions":
        assert server.runner.decide(prompt, QUESTIONS).keys() == QUESTIONS.keys()
    elif kind == "saved":
        server.runner.save_cache(name := f"cache {seed % 4}", prompt)
        response = server.http.post("/v1/cache/load", json={"name": name})
        assert response.status_code == 200 or "memory budget" in response.text, response.text
    elif kind == "bad":
        assert server.http.post("/completion", json={"prompt": "7" * 2000}).status_code == 400
    else:
        server.post("/v1/cache/reset" if kind == "reset" else "/v1/unload")
    return kind


def soak(model, count, caches):
    """Returns how many of each kind ran, and the process's megabytes after each fifth of them."""
    with Server(model, no_drafting=True) as solo:
        weights = solo.runner.status()["Memory"]
        expected = {prompt: solo.complete(prompt, num_predict=24)[0] for prompt in PROMPTS}
    kinds, sizes = Counter(), []
    with Server(model, memory=weights + 1_500_000, cache_dir=caches) as server, ThreadPoolExecutor(12) as pool:
        for part in range(5):
            kinds.update(pool.map(lambda seed: one_request(server, expected, seed), range(part, count, 5)))
            sizes.append(round(psutil.Process(server.runner.pid).memory_info().rss / 1e6))
        eventually(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)
        server.runner.reset_cache()
        assert server.metric("cache_bytes") == 0
    return kinds, sizes


if __name__ == "__main__":
    for name in ("llama", "gemma3_text", "qwen3_5"):
        with tempfile.TemporaryDirectory() as folder:
            print(name, *soak(write_model(Path(folder), name), int([*sys.argv[1:], 5000][0]), folder), flush=True)
