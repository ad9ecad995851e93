"""POST /v1/score: the log-probability of each candidate continuation of each prompt."""

import asyncio
import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from mlxrunner.api.exchange import Exchange, json_response
from mlxrunner.api.options import floored
from mlxrunner.cache.tree import common_length
from mlxrunner.readout import Readout

MOST_ROWS, MOST_CANDIDATES, _LONGEST_CANDIDATE = 1024, 256, 1 << 16
MOST_SEQUENCES, MOST_CANDIDATE_TOKENS = 4096, 16_000_000


class _Candidate(NamedTuple):
    fed: tuple[int, ...]  # the tokens that the model must see
    scored: list[tuple[int, int]]  # (position, the token after it)


def _parse(exchange: Exchange) -> tuple[list[list[_Candidate]], int]:
    service, fields = exchange.language, exchange.fields(any_case=True)
    if "segments" in fields or "images" in fields:
        raise fields.error("segments" if "segments" in fields else "images", "is not supported; send rows of text")
    limit, rows, total, sequences, work = fields.integer("max_tokens", 0, 0), [], 0, 0, 0
    for row in fields.children("rows", MOST_ROWS):
        text = row.string("prompt")
        prompt = service.encode(text, row.name("prompt"))
        if limit and len(prompt) > limit:
            raise row.error("prompt", f"has {len(prompt)} tokens and max_tokens is {limit}")
        texts = row.strings("candidates", MOST_CANDIDATES, _LONGEST_CANDIDATE)
        if not texts or not all(texts):
            raise row.error("candidates", "must have at least one entry, and none may be empty")
        if (work := work + len(prompt) * len(texts)) > MOST_CANDIDATE_TOKENS:
            raise fields.error("rows", f"is too large: prompt tokens times candidates passes {MOST_CANDIDATE_TOKENS:,}")
        shared, candidates = tuple(prompt), []
        for whole in (service.tokenizer.encode_continued(text, prompt, ending) for ending in texts):
            # A candidate may merge with the prompt's last token; it is scored from where the two first differ.
            first = common_length(prompt, service.checked(whole, row.name("candidates"), spare=-1))
            if not 0 < first < len(whole):
                raise row.error("candidates", "must each add a token after at least one token of the prompt")
            fed = shared if len(whole) - 1 == first == len(prompt) else tuple(whole[:-1])
            candidates.append(_Candidate(fed, [(at - 1, whole[at]) for at in range(first, len(whole))]))
        sequences += 1 + sum(candidate.fed is not shared for candidate in candidates)
        if sequences > MOST_SEQUENCES:
            raise fields.error("rows", f"has more than {MOST_SEQUENCES} prompts and candidates of several tokens")
        rows.append(candidates)
        total += len(prompt)
    return rows, total


async def score(exchange: Exchange) -> Response:
    rows, input_tokens = await asyncio.to_thread(_parse, exchange)
    targets: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for candidate in (candidate for row in rows for candidate in row):
        for position, token in candidate.scored:
            targets[candidate.fed][position].append(token)
    results = dict(
        zip(targets, await exchange.scores(partial(Readout, list(fed), own) for fed, own in targets.items()))
    )

    def total(candidate: _Candidate) -> float:
        positions = results[candidate.fed].positions
        return floored(
            math.fsum(next(p.value for p in positions[at] if p.token == token) for at, token in candidate.scored)
        )

    cached = sum(min(results[row[0].fed].cached_tokens, len(row[0].fed)) for row in rows)
    return json_response(
        {"logits": [list(map(total, row)) for row in rows], "input_tokens": input_tokens, "cached_tokens": cached}
    )
