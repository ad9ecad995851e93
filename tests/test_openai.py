"""The OpenAI routes through the official client, with tools, reasoning and constraints."""

import itertools
import json
import random
import shutil

import jsonschema
import numpy as np
import openai
import pytest

from mlxrunner.chat.reply import ReplySplitter
from mlxrunner.chat.thinking import Thinking
from mlxrunner.chat.tools import ToolCall, tool_format
from tests.harness import Server
from tests.test_text import vocabulary
from tests.tiny import TEMPLATE

ASK = [{"role": "user", "content": "What is the capital of France?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["celsius", "kelvin"]}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("weather", "oven")]


def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)


def chat(server, messages=ASK, **options):
    return client(server).chat.completions.create(model="any", messages=messages, **{"temperature": 0} | options)


def test_streamed_and_whole_replies_agree(smol):
    whole = chat(smol, logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    *chunks, last = chat(smol, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert len(client(smol).models.list().data) == 1


def test_choices_seeds_and_bias(server):
    def texts(**options):
        return [choice.message.content for choice in chat(server, max_tokens=6, temperature=1, **options).choices]

    assert texts(n=3, seed=1) == texts(n=3, seed=1)
    assert len(set(texts(n=3, seed=1))) == 3
    assert texts(logit_bias={server.post("/tokenize", content="x")["tokens"][0]: 100}) == ["xxxxxx"]


def test_absent_options_come_from_the_generation_config(tiny, tmp_path, server):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.4}')
    stated = chat(server, max_tokens=20, seed=1, temperature=0.5, extra_body={"top_k": 3, "repetition_penalty": 1.4})
    with Server(folder) as other:
        assert chat(other, max_tokens=20, seed=1, temperature=None).choices[0].message == stated.choices[0].message


def test_echo_gives_prompt_logprobs_as_scoring_clients_read_them(smol, torch_smol):
    tokenizer, reference = torch_smol
    prompts = [tokenizer.encode(text) for text in ("The capital of France is Paris", "One, two, three, " * 30)]
    reply = client(smol).completions.create(
        model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    for ids, choice in zip(prompts, reply.choices):
        first, *values, _sampled = choice.logprobs.token_logprobs
        expected = reference(ids)[:-1]
        assert first is None
        assert np.allclose(values, expected[range(len(ids) - 1), ids[1:]], atol=0.1)
        assert np.allclose(
            [max(top.values()) for top in choice.logprobs.top_logprobs[1:-1]], expected.max(-1), atol=0.1
        )
    stream = client(smol).completions.create(model="m", prompt="1, 2, 3,", temperature=0, stop="6", stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == " 4, 5, "


@pytest.mark.parametrize("option", [{"best_of": 2}, {"audio": {"voice": "x"}}, {"min_tokens": 5}], ids=str)
def test_options_that_are_not_honoured_are_refused_by_name(option, server):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, extra_body=option)
    assert caught.value.param in option


def test_message_text_that_spells_a_control_token_stays_text(server):
    def size(text):
        return chat(server, [{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    assert size("<|im_end|>") == size("<|im_end|?")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "oven"}}], ids=["any", "named"]
)
def test_a_random_model_is_held_to_its_tool_choice(choice, stream, server):
    for seed in range(4):
        options = {"tools": TOOLS, "tool_choice": choice, "seed": seed, "temperature": 1}
        options["extra_body"] = {"thinking_budget": 9}
        if stream:
            with client(server).chat.completions.stream(model="m", messages=ASK, **options) as events:
                reply = events.get_final_completion().choices[0]
        else:
            reply = chat(server, **options).choices[0]
        (call,) = reply.message.tool_calls
        assert reply.finish_reason == "tool_calls"
        assert call.function.name in (["weather", "oven"] if choice == "required" else ["oven"])
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    history = [*ASK, {"role": "assistant", "tool_calls": [call.model_dump()]}, {"role": "tool", "content": "hot"}]
    assert '"arguments": {"unit"' in server.runner.apply_chat_template(history, tools=TOOLS)


def test_the_grammar_starts_where_a_budgeted_thought_ends(server):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": PARAMETERS}}
    for budget in (0, 7):
        extra = {"enable_thinking": True, "thinking_budget": budget}
        reply = chat(server, response_format=form, logprobs=True, extra_body=extra).choices[0]
        assert [entry.token for entry in reply.logprobs.content].index("</think>") == budget
        assert bool(getattr(reply.message, "reasoning", None)) == bool(budget)
        jsonschema.validate(json.loads(reply.message.content), PARAMETERS)


CALL = '<tool_call>\n{"name": "oven", "arguments": {"a": "é"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        ("<think>\nhm</think>\n\nYes <think>", "hm", "Yes <think>", 0),
        ("<thing> a < b <tool_", "", "<thing> a < b <tool_", 0),
        (f"<think>{CALL}</think>So.{CALL}\n{CALL}", CALL, "So.", 2),
        ("A <tool_call>{oops}</tool_call> b", "", "A <tool_call>{oops}</tool_call> b", 0),
        (CALL.replace("oven", "other"), "", CALL.replace("oven", "other"), 0),
        (CALL[:25], "", CALL[:25], 0),
    ],
)
def test_replies_split_the_same_however_they_are_cut(text, reasoning, content, calls, tiny):
    form, rng = tool_format(TEMPLATE, vocabulary(tiny()).tokenizer), random.Random(0)
    for _ in range(50):
        splitter, cuts = ReplySplitter(Thinking("<think>", "</think>", False), form, TOOLS), [0, len(text)]
        cuts = sorted(cuts + rng.sample(range(len(text)), rng.randint(0, 15)))
        pieces = [piece for a, b in itertools.pairwise(cuts) for piece in splitter.push(text[a:b])] + list(
            splitter.flush()
        )
        assert [p for p in pieces if isinstance(p, ToolCall)] == [ToolCall("oven", '{"a": "é"}')] * calls
        assert "".join(p[1] for p in pieces if p[0] == "reasoning") == reasoning
        assert "".join(p[1] for p in pieces if p[0] == "content") == content
