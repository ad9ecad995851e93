"""Counters for /metrics, in Prometheus' text format. Only the generation thread writes them."""

from collections import Counter
from collections.abc import Mapping

from mlxrunner.generation import Generation
from mlxrunner.sequence import Sequence

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, float("inf"))
_HELP = {
    "requests_total": "Sequences that have ended.",
    "requests_cancelled_total": "Sequences whose client went away.",
    "prompt_tokens_total": "Prompt tokens, cached or not.",
    "prompt_tokens_cached_total": "Prompt tokens that came from the prefix cache.",
    "cache_hits_total": "Sequences that reused a prefix.",
    "generated_tokens_total": "Tokens generated.",
    "draft_tokens_total": "Draft tokens verified.",
    "draft_tokens_accepted_total": "Draft tokens accepted.",
    "preemptions_total": "Times that a sequence went back to wait for memory.",
    "requests_waiting": "Sequences in the queue.",
    "requests_running": "Sequences in the batch.",
    "memory_bytes": "Weights, working memory and caches.",
    "cache_bytes": "Live sequences and the prefix tree.",
    "cache_limit_bytes": "The part of the memory budget that caches may use.",
}


class Metrics:
    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._first_tokens = dict.fromkeys(_FIRST_TOKEN_BUCKETS, 0)
        self._first_token_seconds = 0.0

    def count(self, sequence: Sequence) -> None:
        self._totals.update(
            requests_total=1,
            requests_cancelled_total=not sequence.finished,
            prompt_tokens_total=sequence.prompt_length if sequence.started else 0,
            prompt_tokens_cached_total=sequence.cached_tokens or 0,
            cache_hits_total=bool(sequence.cached_tokens),
            generated_tokens_total=len(sequence.tokens) - sequence.prompt_length,
        )
        if isinstance(sequence, Generation) and sequence.first_token_at:
            self._totals.update(draft_tokens_total=sequence.drafted, draft_tokens_accepted_total=sequence.accepted)
            seconds = (sequence.first_token_at - sequence.arrived) / 1e9
            self._first_token_seconds += seconds
            for bound in self._first_tokens:
                self._first_tokens[bound] += seconds <= bound

    def render(self, current: Mapping[str, int]) -> str:
        lines = []
        for name, meaning in _HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP mlxrunner_{name} {meaning}", f"# TYPE mlxrunner_{name} {kind}"]
            lines.append(f"mlxrunner_{name} {int(current.get(name, self._totals[name]))}")
        name = "mlxrunner_first_token_seconds"
        lines += [f"# HELP {name} From a request's arrival to its first token.", f"# TYPE {name} histogram"]
        lines += [f'{name}_bucket{{le="{str(b).replace("inf", "+Inf")}"}} {n}' for b, n in self._first_tokens.items()]
        lines += [f"{name}_sum {self._first_token_seconds}", f"{name}_count {self._first_tokens[float('inf')]}"]
        return "\n".join(lines) + "\n"
