"""Bad input on every route, and who may call."""

import gzip
import json
import random

import pytest

from mlxrunner.client import Runner, RunnerDied
from tests.harness import Server
from tests.test_grammar import SCHEMA
from tests.test_loading import mutated
from tests.test_openai import TOOLS
from tests.test_scoring import QUESTIONS

SAMPLING = {"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "seed": 1, "stop": ["x"]}
PENALTIES = {"repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"5": 1}}
CALL = {"id": "1", "function": {"name": "oven", "arguments": "{}"}}
VALID = {
    "/completion": {
        **{"prompt": "x", "logprobs": True, "top_logprobs": 2, "format": SCHEMA},
        "options": {"num_predict": 3, "repeat_last_n": 4, **SAMPLING, **PENALTIES},
    },
    "/v1/completions": {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, **SAMPLING},
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "x"}]}, {"role": "a", "tool_calls": [CALL]}],
        **{"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 2, "thinking_budget": 1, **PENALTIES},
        **{"chat_template_kwargs": {"enable_thinking": True}, "stream_options": {"include_usage": True}},
    },
    "/v1/score": {"rows": [{"prompt": "x", "candidates": ["1", "23"]}], "max_tokens": 9},
    "/v1/systemone": {"state": ["x"], "questions": QUESTIONS, "permutations": 1, "temperature": 1, "letter_prefix": ""},
    "/v1/prewarm": {"state": {"a": "b"}},
    "/v1/cache/save": {"name": "a", "prompt": "x"},
    "/v1/detokenize": [5, 6],
    "/tokenize": {"content": "x"},
}
routes = pytest.mark.parametrize("route", VALID)


@routes
def test_fuzzed_requests_are_answered_or_refused(route, server):
    rng, statuses = random.Random(0), set()
    assert server.http.post(route, json=VALID[route]).status_code == 200
    for _ in range(200):
        body = mutated(VALID[route], rng)
        response = server.http.post(route, json=body)
        assert response.status_code < 500, (body, response.text)
        assert b'"StatusCode":5' not in response.content, (body, response.text)
        statuses.add(response.status_code // 100)
    assert statuses == {2, 4}


@routes
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"temperature": NaN}',
        b"[" * 500 + b"]" * 500,
        b"[" * 10**6,
    ],
    ids=["empty", "bytes", "surrogate", "nan", "deep", "deeper"],
)
def test_bodies_that_are_not_json(route, body, server):
    response = server.http.post(route, content=body)
    assert response.status_code == 400
    assert "the body" in response.text


@pytest.mark.parametrize(
    ("route", "change", "field"),
    [
        ("/completion", {"prompt": ""}, "prompt"),
        ("/completion", {"options": {"top_p": 2}}, "options.top_p"),
        ("/completion", {"options": {"temperature": "hot"}}, "options.temperature"),
        ("/completion", {"options": {"stop": ["x"] * 65}}, "options.stop"),
        ("/v1/completions", {"prompt": [320]}, "token id 320"),
        ("/v1/chat/completions", {"messages": [{"role": 1}]}, "messages[0].role"),
        ("/v1/score", {"rows": [{"prompt": "x", "candidates": [""]}]}, "rows[0].candidates"),
        ("/v1/score", {"max_tokens": 1, "rows": [{"prompt": "123", "candidates": ["1"]}]}, "rows[0].prompt"),
    ],
)
def test_refusals_name_the_field(route, change, field, server):
    response = server.http.post(route, json=VALID[route] | change)
    assert response.status_code == 400
    assert field in response.text


def test_bodies_are_limited_after_decompression(server):
    headers = {"Content-Encoding": "gzip"}
    assert server.http.post("/tokenize", content=gzip.compress(b" " * (40 << 20)), headers=headers).status_code == 413
    assert server.http.post("/tokenize", content=b"not gzip", headers=headers).status_code == 400
    good = gzip.compress(b"\xef\xbb\xbf" + json.dumps({"content": "x"}).encode())
    assert server.http.post("/tokenize", content=good, headers=headers).status_code == 200


@pytest.mark.parametrize(
    "headers", [{"Host": "rebound.example"}, {"Origin": "https://page.example"}, {"Origin": "null"}], ids=str
)
def test_a_web_page_cannot_drive_the_runner(headers, server):
    assert server.http.post("/v1/cache/reset", headers=headers).status_code == 403
    assert server.http.get("/v1/models", headers=headers).status_code == 403


def test_api_key(tiny, monkeypatch):
    with pytest.raises(RunnerDied, match="needs --api-key"):  # refused before any socket is opened
        Runner.spawn(tiny(), host="0.0.0.0")
    monkeypatch.setenv("MLXRUNNER_API_KEY", "secret")
    with Server(tiny()) as server:
        assert server.http.get("/v1/status").status_code == 401
        assert server.http.get("/v1/status", headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert server.runner.status()["Status"] == 0


def test_prompts_and_replies_stay_out_of_logs(smol_folder, capsys):
    with Server(smol_folder, verbose=True, show_log=True) as server:
        assert "Paris" in server.complete("Zanzibar aside, the capital of France is", num_predict=3)[0]
        server.http.post("/completion", json={"prompt": "Zanzibar", "regex": "(Zanzibar"})
    log = capsys.readouterr().err
    assert "loaded" in log
    assert "Zanzibar" not in log
    assert "Paris" not in log
