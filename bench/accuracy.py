"""`python -m bench.accuracy`: KL divergence from PyTorch float32 at 4 and 8 bits, beside llama.cpp's."""

import contextlib
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from bench.inputs import checkpoint, gguf, mlx_model, prose_tokens
from bench.peers import LlamaServer
from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.models.load import LoadOptions, load_model
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.models.step import Row
from mlxrunner.sampler import log_softmax

LENGTH, SKIPPED, TOP = 256, 128, 200


def divergence(reference, rows):
    """`rows` has log-probabilities by token id. Tokens that it leaves out count as one."""
    total = 0
    for expected, row in zip(reference, rows, strict=True):
        p, q = np.exp(expected[list(row)].astype(np.float64)), np.exp(list(row.values()))
        p, q = (np.append(a, 1 - a.sum()).clip(1e-12) for a in (p, q))
        total += (p * np.log(p / q)).sum()
    return total / len(rows)


def ours(folder, quantize, texts):
    model = load_model(find_checkpoint(str(folder), download=False), LoadOptions(quantize))
    for tokens in texts:
        cache = PrefixCache(model.layout, 1 << 30, LENGTH).open([])
        for row in np.array(log_softmax(model.step([Row(cache, tokens, LENGTH - SKIPPED)])[0])):
            yield {token: float(row[token]) for token in np.argsort(-row)[:TOP]}


def llama(file, texts):
    with contextlib.closing(LlamaServer(file, torch.get_num_threads())) as server:
        for prompt in (tokens[: length + 1] for tokens in texts for length in range(SKIPPED, LENGTH)):
            body = {"prompt": prompt, "n_predict": 1, "n_probs": TOP, "temperature": 0}
            (entry,) = server.http.post("/completion", json=body).json()["completion_probabilities"]
            yield {each["id"]: each["logprob"] for each in entry["top_logprobs"]}


def main(size="1.7B"):
    texts = [prose_tokens()[1][start : start + LENGTH] for start in range(0, 12_000, 3000)]
    model = AutoModelForCausalLM.from_pretrained(checkpoint(size).files["config.json"].parent, dtype=torch.float32)
    with torch.no_grad():
        reference = model(torch.tensor(texts)).logits[:, SKIPPED:].log_softmax(-1).flatten(0, 1).numpy()
    del model
    for bits in (4, 8):
        sources = {
            "--quantize": ours(mlx_model(size, 16), bits, texts),
            "mlx-lm's converter": ours(mlx_model(size, bits), None, texts),
        }
        if LlamaServer.binary and gguf(size, bits):
            sources["llama.cpp"] = llama(gguf(size, bits), texts)
        for name, rows in sources.items():
            print(f"{size} {bits}-bit, {name}: {divergence(reference, list(rows)):.5f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
