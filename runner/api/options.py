"""The parts of a generation request that the APIs share."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mlxrunner.api.fields import Fields
from mlxrunner.request import Done, Guide, Logprob, RequestError, Sampling
from mlxrunner.service import LanguageService
from mlxrunner.tokenizer.text import Tokenizer

if TYPE_CHECKING:
    from mlxrunner.grammar import Grammar

MOST_TOP_LOGPROBS = 20
_LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity


def read_sampling(fields: Fields, defaults: Sampling, service: LanguageService, **overrides: Any) -> Sampling:
    """A filter or the repeat penalty at 0 is off, and a negative seed is random."""
    seed = fields.integer("seed", defaults.seed)
    biases, bias = fields.child("logit_bias"), {}
    for key in biases.raw:
        if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < service.vocab_size):
            raise fields.error("logit_bias", f"has the key {key[:40]!r}; keys are token ids below {service.vocab_size}")
        bias[int(key)] = biases.number(key, 0, -100, 100)
    repeat_key = "repetition_penalty" if "repetition_penalty" in fields else "repeat_penalty"
    return Sampling(
        temperature=fields.number("temperature", defaults.temperature, 0, 1000),
        top_k=max(0, fields.integer("top_k", defaults.top_k, -1)),
        top_p=fields.number("top_p", defaults.top_p, 0, 1) or 1,
        min_p=fields.number("min_p", defaults.min_p, 0, 1),
        typical_p=fields.number("typical_p", defaults.typical_p, 0, 1) or 1,
        repeat_penalty=max(1e-3, fields.number(repeat_key, defaults.repeat_penalty, 0, 1000) or 1),
        presence_penalty=fields.number("presence_penalty", 0, -1000, 1000),
        frequency_penalty=fields.number("frequency_penalty", 0, -1000, 1000),
        logit_bias=bias,
        seed=secrets.randbits(63) if seed < 0 else seed,
        **overrides,
    )


def read_stops(fields: Fields) -> list[str]:
    return fields.strings("stop", most=64, longest=1024)


def token_limit(asked: int, prompt: list[int], service: LanguageService) -> int:
    """Zero or less asks for as many as the context holds."""
    room = service.context - len(prompt)
    return min(asked, room) if asked > 0 else room


def constrain(service: LanguageService, field: str, build: "Callable[[Grammar], str]") -> Guide:
    grammar = service.grammars.new(field)
    try:
        return service.grammars.guide(grammar, build(grammar))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RequestError(400, f"{field} is malformed: {error!r}", field) from error


def read_grammar(fields: Fields, *others: str) -> "tuple[str, Callable[[Grammar], str]] | None":
    """`grammar` is GBNF, and `regex` a pattern. `others` name the API's own constraints, which exclude these."""
    given = [key for key in ("grammar", "regex") if fields.string(key, "")]
    if given and len(given) + len(others) > 1:
        raise fields.error(given[0], f"cannot be combined with {[*given, *others][1]}")
    if given == ["grammar"]:
        return "grammar", lambda grammar: grammar.gbnf(fields.string("grammar"))
    return ("regex", lambda grammar: grammar.regex(fields.string("regex"))) if given else None


def floored(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def logprob_entry(logprob: Logprob, tokenizer: Tokenizer) -> dict[str, Any]:
    def entry(token: int, value: float) -> dict[str, Any]:
        spelled = tokenizer.token_bytes(token)
        return {"token": spelled.decode(errors="replace"), "logprob": floored(value), "bytes": list(spelled)}

    return entry(logprob.token, logprob.value) | {"top_logprobs": [entry(*pair) for pair in logprob.top]}


def profile(done: Done) -> dict[str, Any]:
    """How a generation ended and what it took, under the names of /completion's last line."""
    return {
        "stop_reason": done.reason,
        "stop_string": done.stop_string,
        "prompt_eval_count": done.prompt_tokens,
        "prompt_eval_cached_count": done.cached_tokens,
        "prompt_eval_duration": done.prompt_duration,
        "eval_count": done.tokens,
        "eval_duration": done.duration,
        "draft_count": done.drafted,
        "draft_accepted_count": done.accepted,
    }
