"""Asks a chat model a question by labelling the options with letters and reading the letters' probabilities."""

import asyncio
import math
import random
import string
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxrunner.cache.tree import common_length
from mlxrunner.chat.thinking import find_thinking
from mlxrunner.media import Attachment
from mlxrunner.models.laya import softmax
from mlxrunner.models.media.prompt import Prompt, media_of
from mlxrunner.request import RequestError
from mlxrunner.scoring.questions import Question, answer, as_text, typesafe_confidence
from mlxrunner.service import LanguageService

MOST_TOKENS = 4_000_000
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_REQUEST = "Answer with the letter of the best option only."
# Given prompts, each with the tokens to score after it: their log-probabilities.
Read = Callable[[list[tuple[list[int], list[int]]]], Awaitable[list[list[float]]]]


@dataclass(frozen=True)
class LetterOptions:
    letter_prefix: str | None = None  # None picks "" or " ", whichever makes each letter one token
    assistant_prefix: str = ""
    permutations: int = 1
    temperature: float = 1.0


@dataclass
class _Ballot:
    """One prompt: some of a question's options in one order."""

    question: Question
    keys: list[str]
    probabilities: Any = None
    mass: float = 0.0


class LetterReadout:
    def __init__(self, service: LanguageService, state: Any, media: list[Attachment], options: LetterOptions) -> None:
        self._service, self._media, self._options = service, media, options
        self._opening = f"State:\n{as_text(state)}\n\nQuestion:"
        self.input_tokens = 0

    def _render(self, content: str) -> str:
        service = self._service
        parts: list[dict[str, str]] = [
            *({"type": str(medium.kind)} for medium in self._media),
            {"type": "text", "text": content},
        ]
        prompt = service.chat_prompt([{"role": "user", "content": service.content(parts)}], {"enable_thinking": False})
        if self._options.assistant_prefix:
            return prompt + self._options.assistant_prefix
        thinking = find_thinking(service.tokenizer, service.template.source, prompt)
        return f"{prompt}\n{thinking.closer}\n\n" if thinking and thinking.open else prompt

    def _encode(self, content: str) -> list[int]:
        return self._service.encode(self._render(content), "state", shielded=True, media=self._media)

    def state_tokens(self) -> list[int]:
        """The tokens that every question about this state starts with."""
        first, second = (self._encode(self._opening + ending) for ending in (" What", " 1"))
        return Prompt(first[: common_length(first, second)], media_of(first))

    def _labels(self, count: int) -> list[int]:
        """Each letter must add exactly one token where the reply starts, and each its own."""
        encode, chosen = self._service.tokenizer.encode_shielded, self._options.letter_prefix
        ending = self._render("?")[-64:]
        before = encode(ending)
        for prefix in ("", " ") if chosen is None else (chosen,):
            after = [encode(ending + prefix + letter) for letter in _LETTERS[:count]]
            if all(ids[:-1] == before for ids in after) and len({ids[-1] for ids in after}) == count:
                return [ids[-1] for ids in after]
        raise RequestError(
            400, "the letters are not single tokens where the reply starts; change assistant_prefix or letter_prefix"
        )

    def _prompts(self, ballots: list[_Ballot]) -> list[tuple[list[int], list[int]]]:
        labels = self._labels(max(len(ballot.keys) for ballot in ballots))
        prompts = []
        for ballot in ballots:
            question = ballot.question
            names = {"true": "yes", "false": "no"} if question.kind == "noul" else {}
            lines = [
                f"[{letter}] {names.get(key, key)}: {as_text(question.options[key])}\n"
                for letter, key in zip(_LETTERS, ballot.keys)
            ]
            order = " Rate along the ordered levels below (lowest first)." if question.kind == "score" else ""
            content = f"{self._opening} {question.instructions}{order}\nOptions:\n{''.join(lines)}\n{_REQUEST}"
            prompts.append((self._encode(content), labels[: len(ballot.keys)]))
            self.input_tokens += len(prompts[-1][0])
            if max(self.input_tokens, len(prompts[0][0]) * len(ballots)) > MOST_TOKENS:
                raise RequestError(413, f"the questions, each with the state, pass {MOST_TOKENS:,} tokens", "questions")
        return prompts

    async def _vote(self, ballots: list[_Ballot], read: Read) -> None:
        if ballots:
            for ballot, values in zip(ballots, await read(await asyncio.to_thread(self._prompts, ballots))):
                if not all(map(math.isfinite, values)):
                    raise RequestError(
                        500, f"the model gave question {ballot.question.name!r} a score that is not finite"
                    )
                ballot.probabilities = softmax([value / self._options.temperature for value in values])
                ballot.mass = min(1.0, math.fsum(map(math.exp, values)))

    def _heats(self, question: Question, turn: int) -> list[_Ballot]:
        """The options in this turn's order, in near-equal groups that each fit the alphabet."""
        keys = list(question.options)[:: -1 if question.kind == "noul" else 1]
        if turn and question.kind != "score":
            keys = (
                keys[turn % 2 :] + keys[: turn % 2] if len(keys) == 2 else random.Random(turn).sample(keys, len(keys))
            )
        count = -(-len(keys) // len(_LETTERS))
        return [_Ballot(question, keys[len(keys) * i // count : len(keys) * (i + 1) // count]) for i in range(count)]

    async def answers(self, questions: list[Question], read: Read) -> dict[str, Any]:
        # The order of a score's levels is part of the question, so it is asked once.
        turns = [
            (q, self._heats(q, turn))
            for q in questions
            for turn in range(1 if q.kind == "score" else self._options.permutations)
        ]
        await self._vote([heat for _, heats in turns for heat in heats], read)
        finals = [_Ballot(q, [heat.keys[heat.probabilities.argmax()] for heat in heats], [1.0]) for q, heats in turns]
        await self._vote([final for final in finals if len(final.keys) > 1], read)

        results: dict[str, list[tuple[Any, float]]] = {question.name: [] for question in questions}
        for (question, heats), final in zip(turns, finals):
            # An option stands to its heat's winner as in the heat, and the winners to each other as in the final.
            weights = {
                key: share * p / heat.probabilities.max()
                for heat, share in zip(heats, final.probabilities)
                for key, p in zip(heat.keys, heat.probabilities)
            }
            ordered = np.array([weights[key] for key in question.options])
            results[question.name].append((ordered / ordered.sum(), min(heat.mass for heat in heats)))
        answers = {}
        for question in questions:
            probabilities, mass = (np.mean(column, axis=0).tolist() for column in zip(*results[question.name]))
            confidence = typesafe_confidence(question.kind, probabilities)
            answers[question.name] = answer(question, probabilities, confidence) | {"label_mass": mass}
        return answers
