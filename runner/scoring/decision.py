"""Serves a Laya or xDecision model: lays questions out as its own runtime does, and reads its answers the same way."""

import logging
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from mlxrunner.assembly import load_options
from mlxrunner.engine import Engine
from mlxrunner.metrics import Metrics
from mlxrunner.models.checkpoint import Checkpoint, LoadError
from mlxrunner.models.laya import AGENT_CONFIG, DecisionModel, Item, Verdict, softmax
from mlxrunner.models.vocabulary import load_tokenizer
from mlxrunner.request import RequestError
from mlxrunner.scoring.questions import KINDS, Question, answer, as_text, entropy_confidence
from mlxrunner.settings import Settings

log = logging.getLogger(__name__)

_NOUL_WORDING = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}
_OPTION_TOKENS, _SPARE_FOR_INSTRUCTIONS = 48, 16
_LAYA_TEMPERATURES = (0.5, 5.0)


class Judge:
    """The engine's worker: questions from all requests share passes."""

    def __init__(self, model: DecisionModel) -> None:
        self._model, self.nbytes = model, model.nbytes
        self.queue: deque[tuple[Item, Future[Verdict]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.queue)

    def step(self) -> None:
        batch, room = [], self._model.pass_tokens
        while self.queue and len(self.queue[0][0].ids) <= room:
            item, result = self.queue.popleft()
            if result.set_running_or_notify_cancel():
                batch.append((item, result))
                room -= len(item.ids)
        try:
            verdicts = self._model.judge([item for item, _ in batch]) if batch else []
        except Exception as error:
            for _, result in batch:
                result.set_exception(error)
            return
        for (_, result), verdict in zip(batch, verdicts):
            result.set_result(verdict)


class Laid(NamedTuple):
    items: list[Item]
    usage: dict[str, Any]


class DecisionService:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, on_death: Callable[[BaseException], None]) -> None:
        self.checkpoint, self.settings, self.metrics = checkpoint, settings, Metrics()
        config = checkpoint.json(AGENT_CONFIG)
        for key in ("lang_temperatures", "binning_map"):
            if config.get(key):
                raise LoadError(
                    f"{checkpoint.name} sets {key}, which is not implemented; remove it or use the laya package"
                )
        if config.get("option_layout", "sequential") != "sequential":
            raise LoadError(
                f"{checkpoint.name} sets option_layout {config['option_layout']!r}; only sequential is implemented"
            )
        self.context: int = config.get("max_len", 512)
        self._head_budget: int = config.get("head_max_len", 192)
        self._temperatures = _temperatures(checkpoint, config)
        self.tokenizer = load_tokenizer(checkpoint, "tokenizer/")
        special = [self.tokenizer.id_of(f"{name}_token") for name in ("cls", "sep", "mask")]
        if None in special:
            raise LoadError(f"the tokenizer of {checkpoint.name} lacks a cls, sep or mask token; {checkpoint.remedy}")
        self._cls, self._sep, self._mask = (token or 0 for token in special)

        def load() -> Judge:
            model = DecisionModel(checkpoint, load_options(settings), settings.precision)
            log.info("loaded %s: %s, %.0f MiB", checkpoint.name, model.description, model.nbytes / 2**20)
            return Judge(model)

        self.engine = Engine(load, on_death)
        self.engine.call(lambda judge: None).result()

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text.replace(self.tokenizer.named["mask_token"], " "))

    def lay_out(self, state: Any, questions: list[Question]) -> Laid:
        state_ids = self._encode(as_text(state))
        items, collapsed, dropped = [], {}, {}
        for question in questions:
            options = [[self._mask, *self._encode(" " + text)[:_OPTION_TOKENS]] for text in _option_texts(question)]
            each = None
            if self._head_budget - sum(map(len, options)) < _SPARE_FOR_INSTRUCTIONS:
                each = max(4, (self._head_budget - _SPARE_FOR_INSTRUCTIONS) // len(options))
                options = [option[:each] for option in options]
            if (distinct := len(set(map(tuple, options)))) < len(options):
                collapsed[question.name] = {"total": len(options), "distinct": distinct, "tokens_per_option": each}
            asked = self._encode(f"{question.kind} question: {question.instructions}")
            ids, markers = [self._cls, *asked[: max(8, self._head_budget - sum(map(len, options)))], self._sep], []
            for option in options:
                markers.append(len(ids))
                ids += option
            if markers[-1] >= self.context:
                field = f"questions.{question.name}.criteria"
                raise RequestError(
                    422, f"{field} has more options than fit in the model's {self.context} tokens", field
                )
            room = min(len(state_ids), max(0, self.context - len(ids) - 2))
            is_log = isinstance(state, list)  # whose end matters most
            kept = state_ids[len(state_ids) - room :] if is_log else state_ids[:room]
            dropped[question.name] = len(state_ids) - room
            items.append(Item([*ids, self._sep, *kept, self._sep][: self.context], markers, KINDS.index(question.kind)))
        usage = {
            "input_tokens": sum(len(item.ids) for item in items),
            "output_tokens": 0,
            "state_tokens": len(state_ids),
            "state_tokens_dropped": max(dropped.values()),
            "truncated": any(dropped.values()),
            "truncated_questions": [name for name, count in dropped.items() if count],
        }
        return Laid(items, usage | ({"options": collapsed} if collapsed else {}))

    def answer(self, question: Question, verdict: Verdict) -> dict[str, Any]:
        if not all(map(math.isfinite, [*verdict.logits, verdict.act_probability])):
            raise RequestError(
                500, f"question {question.name!r} got a result that is not finite; try --precision float32"
            )
        count = len(verdict.logits)
        size = "2" if count <= 2 else "3-5" if count <= 5 else "6-10" if count <= 10 else "11+"
        temperature = self._temperatures.get(f"{question.kind}:{size}", self._temperatures[question.kind])
        probabilities = softmax([logit / temperature for logit in verdict.logits]).tolist()
        extras = {"answer_confidence": max(probabilities), "action": {"act_probability": verdict.act_probability}}
        return answer(question, probabilities, entropy_confidence(question.kind, probabilities)) | extras


def _option_texts(question: Question) -> list[str]:
    texts = {key: as_text(value) for key, value in question.options.items()}
    if question.kind == "score":
        return [f"level {key}: {text}" for key, text in texts.items()]
    if question.kind == "noul":
        return [f"{key}: {text or _NOUL_WORDING[key]}" for key, text in texts.items()]
    return [f"{key}: {text}" if text else key for key, text in texts.items()]


def _temperatures(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, float]:
    """By question type, and by type and option count. Laya's runtime clamps them; xDecision's does not."""
    try:
        by_kind = dict(zip(KINDS, config.get("temperature", [1, 1, 1]), strict=True))
        stated = by_kind | config.get("temperature_by_options", {})
        values = {key: float(value) for key, value in stated.items()}
    except (TypeError, ValueError) as error:
        raise LoadError(
            f"{checkpoint.name} needs three numbers as its temperatures ({error}); {checkpoint.remedy}"
        ) from error
    if not _is_xdecision(checkpoint, config):
        low, high = _LAYA_TEMPERATURES
        return {key: min(high, max(low, value)) if math.isfinite(value) else 1.0 for key, value in values.items()}
    if not all(math.isfinite(value) and value > 0 for value in values.values()):
        raise LoadError(f"the temperatures of {checkpoint.name} must be finite and positive; {checkpoint.remedy}")
    return values


def _is_xdecision(checkpoint: Checkpoint, config: dict[str, Any]) -> bool:
    """Its folders have Laya's format, so only the name tells them apart."""
    names = f"{config.get('model_name', '')} {'/'.join(checkpoint.name.rstrip('/').split('/')[-2:])}"
    return checkpoint.tensor_files[0].suffix.lower() == ".gguf" or "xdecision" in names.lower()
