"""Typed questions, and the answers that a list of probabilities makes."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

KINDS = ("choice", "score", "noul")


@dataclass(frozen=True)
class Question:
    name: str
    kind: str
    instructions: str
    options: dict[str, Any]  # key to description or None; a score's keys count from "0", a noul's are "false", "true"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def answer(question: Question, probabilities: Sequence[float], confidence: float | None) -> dict[str, Any]:
    """`probabilities` are in the order of the question's options."""
    by_key = dict(zip(question.options, probabilities))
    result: dict[str, Any] = {"type": question.kind}
    if question.kind == "noul":
        result["noul"] = by_key["true"]
    elif question.kind == "choice":
        result |= {"choice": max(by_key, key=by_key.__getitem__), "probabilities": by_key}
    else:
        result["score"] = math.fsum(level * p for level, p in enumerate(probabilities))
        result |= {"legend": {key: as_text(text) for key, text in question.options.items()}, "probabilities": by_key}
    return result if confidence is None else result | {"confidence": confidence}


def typesafe_confidence(kind: str, probabilities: Sequence[float]) -> float | None:
    count = len(probabilities)
    if kind == "noul" or count == 1:
        return None if kind == "noul" else 1.0
    if kind == "choice":
        return max(0.0, (max(probabilities) - 1 / count) / (1 - 1 / count))
    mode = probabilities.index(max(probabilities))
    spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - math.fsum(p * abs(level - mode) for level, p in enumerate(probabilities)) / spread)


def entropy_confidence(kind: str, probabilities: Sequence[float]) -> float:
    if kind == "noul" or len(probabilities) == 1:
        return max(probabilities)
    entropy = -math.fsum(p * math.log(p) for p in probabilities if p > 0)
    return max(0.0, 1 - entropy / math.log(len(probabilities)))
