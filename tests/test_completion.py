"""/completion and the routes around it, as Ollama's parents call them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Server, chatml, eventually

COUNT = chatml("Count from 1 to 20, separated by commas.") + "1, 2, 3,"
P = "<|im_start|>system\nBe brief.<|im_end|>\n" + chatml("hi")
BASE = {"num_ctx": 4096, "num_batch": 512, "num_gpu": -1, "num_keep": 4, "typical_p": 1, "repeat_last_n": 64}
DEFAULTS = BASE | {"seed": -1, "num_predict": -1, "top_k": 40, "top_p": 0.9, "temperature": 0.8, "repeat_penalty": 1.1}
RECORDED = [
    {"Prompt": P, "Options": DEFAULTS | {"stop": ["<|im_end|>"]}, "Logprobs": False, "TopLogprobs": 0},
    {"Prompt": P, "Options": BASE | {"stop": ["STOP"]}, "Logprobs": False, "TopLogprobs": 0},
    {"Prompt": P, "Options": DEFAULTS | {"num_ctx": 8, "num_predict": -2}, "Logprobs": True, "TopLogprobs": 2},
    {"Prompt": P, "Options": BASE | {"seed": 7, "num_predict": 5, "top_k": 40}, "Media": None, "Format": None},
    {"prompt": P, "seed": 1770000000000000000, "options": {"num_predict": 9, "temperature": 0.7, "top_k": 40}},
]


def text_of(lines):
    return "".join(line["content"] for line in lines)


@pytest.fixture(scope="module")
def short(smol_folder):
    with Server(smol_folder, context=200) as server:
        yield server


@pytest.mark.parametrize("body", RECORDED)
def test_recorded_parent_requests(body, short):
    *pieces, last = short.lines(**body)
    assert text_of(pieces).strip()
    assert last["done"]
    assert not any(piece["done"] for piece in pieces)
    for name in ("done_reason", "prompt_eval_count", "prompt_eval_duration", "eval_count", "eval_duration"):
        assert type(last[name]) is int
        assert last[name] == last[name.title().replace("_", "")]
    assert last["prompt_eval_count"] == len(short.post("/tokenize", content=P)["tokens"])
    if body.get("Logprobs"):
        assert sum(len(piece.get("logprobs", [])) for piece in pieces) == last["eval_count"]
        assert len(pieces[0]["logprobs"][0]["top_logprobs"]) == 2


def test_an_absent_seed_is_zero_for_a_parent_and_random_by_hand(smol):
    options = {"temperature": 1.5, "num_predict": 12}
    seeded = text_of(smol.lines(prompt=P, options=options | {"seed": 0}))
    assert text_of(smol.lines(Prompt=P, Options=options)) == seeded
    assert len({text_of(smol.lines(prompt=P, options=options)) for _ in range(3)}) > 1


def test_a_penalty_sent_alone_acts_only_by_hand(smol):
    plain, options = smol.complete(COUNT, num_predict=12)[0], {"num_predict": 12, "repeat_penalty": 5}
    assert text_of(smol.lines(Prompt=COUNT, Options=options)) == plain
    assert text_of(smol.lines(prompt=COUNT, options=options)) != plain


@pytest.mark.parametrize(
    ("options", "text", "reason", "string"),
    [
        ({"num_predict": 6}, " 4, 5,", "length", None),
        ({"stop": ["5, 6"]}, " 4, ", "stop_string", "5, 6"),
        ({"stop": " "}, "", "stop_string", " "),
        ({"stop": ["5, x"], "num_predict": 6}, " 4, 5,", "length", None),
    ],
)
def test_endings(options, text, reason, string, smol):
    reply, last = smol.complete(COUNT, options=options)
    assert (reply, last["stop_reason"], last["stop_string"]) == (text, reason, string)
    assert last["done_reason"] == (reason == "length")


def test_a_turn_ends_without_its_end_token(smol):
    text, last = smol.complete(chatml("What is the capital of France?"))
    assert "Paris" in text
    assert "<|" not in text
    assert last["stop_reason"] == "end_of_turn"


def test_context_limits(tiny):
    with Server(tiny(), context=40) as server:
        refused = server.http.post("/completion", json={"prompt": "7" * 50})
        assert (refused.status_code, refused.text) == (
            400,
            "prompt is too long: it has 51 tokens and the context holds 40",
        )
        assert "at least" in server.http.post("/completion", json={"prompt": "7" * 10**7}).text
        _, last = server.complete("7" * 30, logit_bias={"2": -100}, options={"num_ctx": 4})
        assert (last["stop_reason"], last["eval_count"]) == ("length", 9)


def test_status_and_tokenizer_routes(server):
    assert server.http.get("/health").status_code == 200
    status = server.http.get("/v1/status").json()
    assert status | {"Memory": 0} == {"Status": 0, "Progress": 100, "ContextLength": 1024, "Memory": 0}
    bare = server.post("/tokenize", content="hé")["tokens"]
    assert server.http.post("/v1/tokenize", content="hé").json() == [0, *bare]
    assert server.http.post("/v1/detokenize", json=bare).json() == "hé"
    assert server.http.post("/v1/embeddings", json={"content": "x"}).status_code == 501


def open_request(server, **body):
    """A request whose reply is never read."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data) + data)
    return connection


def test_a_reader_that_stalls_harms_nobody_and_leaving_cancels(smol):
    cancelled = smol.metric("requests_cancelled_total")
    with open_request(smol, prompt=COUNT, logit_bias={"2": -100, "0": -100}):
        eventually(lambda: smol.metric("requests_running") == 1)
        assert smol.http.get("/v1/status", timeout=1).status_code == 200
        assert smol.complete(COUNT, num_predict=6)[0] == " 4, 5,"
    eventually(lambda: smol.metric("requests_cancelled_total") == cancelled + 1)
    assert smol.metric("requests_running") == 0


def test_concurrent_replies_equal_solo_ones(smol):
    def ask(i):
        return smol.complete(chatml(f"Name {i} fruits."), temperature=i % 2, seed=i, num_predict=16)[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == list(map(ask, range(8)))


def test_a_chat_prefills_only_each_new_turn(smol):
    prompt, known = "", 0
    for turn in range(10):
        prompt += chatml(f"What is {turn} plus {turn}?")
        text, last = smol.complete(prompt, num_predict=8)
        assert last["prompt_eval_cached_count"] >= known
        prompt, known = prompt + text + "<|im_end|>\n", last["prompt_eval_count"] + last["eval_count"] - 1
    assert smol.metric("cache_hits_total") >= 9
    assert smol.metric("first_token_seconds_count") >= 10


def test_a_full_queue_answers_503(smol_folder):
    with Server(smol_folder, parallel=1) as server:
        held = [open_request(server, prompt="a", logit_bias={"2": -100, "0": -100}) for _ in range(257)]
        eventually(lambda: server.metric("requests_waiting") == 256, 60)
        refused = server.http.post("/completion", json={"prompt": "a"})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        for connection in held:
            connection.close()
        eventually(lambda: server.metric("requests_cancelled_total") == 257)
        assert server.complete("a", num_predict=1)[1]["done"]
