"""`make bench`: this runner beside its peers, taking turns within one run. docs/performance.md has the method."""

import argparse
import contextlib
import sys
from collections import defaultdict
from operator import truediv
from pathlib import Path
from statistics import median

import mlx.core as mx
import psutil

from bench import report
from bench.inputs import checkpoint, gguf, mlx_model
from bench.peers import LlamaServer, MlxLm, Ollama, Ours
from bench.workloads import WORKLOADS, first_token
from mlxrunner.models.load import uses_kernels

BITS_READ = {4: 4.5, 8: 8.5, 16: 12}  # per weight, as the CPU kernels hold them


def entrants(work):
    """(kind, model, flags) for every peer that is there."""
    folder, file = mlx_model(work.size, work.bits), gguf(work.size, work.bits)
    own, theirs = (("--draft", mlx_model(work.draft, 8)), ("-md", gguf(work.draft, 8))) if work.draft else ((), ())
    yield Ours, folder, (*work.ours, *own)
    if LlamaServer.binary and file:
        yield from ((LlamaServer, file, (*flags, *theirs)) for flags in work.llama)
    if Ollama.binary and file and Ollama.name in work.others:
        yield Ollama, file, ()
    if MlxLm.name in work.others or mx.default_device() == mx.gpu:
        yield MlxLm, folder, ("--draft-model", own[1]) if own else ()


def race(work, rounds, threads, limits):
    """For each figure, each entrant's values by round."""
    results, listed = defaultdict(lambda: defaultdict(list)), list(entrants(work))
    with contextlib.ExitStack() as stack:

        def start(kind, model, flags):
            return stack.enter_context(contextlib.closing(kind(model, threads, flags)))

        peers = [start(*entrant) for entrant in listed]
        for peer in peers:
            peer.complete("Warm up:", 4)
        for turn in range(min(rounds, work.most_rounds)):
            for entrant, peer in zip(listed, peers):
                for name, value in work.measure(start(*entrant) if work.measure is first_token else peer, turn).items():
                    results[name][peer.name, peer.flags].append(value)
                if isinstance(peer, Ours) and uses_kernels():  # at once, since a shared machine's bandwidth drifts
                    from bench.limits import measure

                    for name, value in measure(threads).items():
                        limits[name].append(value)
    return results


def share_of_limit(work, figure, values, limits):
    """Decoding must read every weight once per token, and prefill must multiply by each outside the embedding."""
    config, weights = (
        checkpoint(work.size).config,
        sum(f.stat().st_size for f in checkpoint(work.size).tensor_files) / 2,
    )
    if limits and figure.startswith("decode,"):
        return median(map(truediv, values, limits["bandwidth"])) * weights * BITS_READ[work.bits] / 8
    if limits and figure.startswith("prefill of 1,"):
        rates = limits["float" if work.bits == 16 else f"{work.bits}-bit"]
        return median(map(truediv, values, rates)) * (weights - config["vocab_size"] * config["hidden_size"])
    return None


def main():
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    arguments, rows, all_limits = parser.parse_args(), [], defaultdict(list)
    if not (LlamaServer.binary and gguf("1.7B", 4)):
        print("Set LLAMA_SERVER and GGUF_DIR to race llama-server and Ollama.", file=sys.stderr)
    print(report.HEADER)
    for name in arguments.names or WORKLOADS:
        work, limits = WORKLOADS[name], defaultdict(list)
        for figure, results in race(work, arguments.rounds, arguments.threads, limits).items():
            rows.append(report.Row(f"{work.size} {work.bits}-bit: {figure}", results))
            print(rows[-1].markdown(share_of_limit(work, figure, rows[-1].ours, limits)), flush=True)
        for key, values in limits.items():
            all_limits[key] += values
    for key, values in all_limits.items():
        unit = "GB/s" if key == "bandwidth" else "G multiply-adds/s"
        print(f"{key}: {median(values) / 1e9:.0f} {unit} ({min(values) / 1e9:.0f} to {max(values) / 1e9:.0f})")
    if arguments.chart:
        arguments.chart.write_text(report.chart(rows))


main()
