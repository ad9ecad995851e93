"""/v1/score, and /v1/systemone on a chat model."""

import math
import shutil

import numpy as np
import ollama
import pytest
from typesafe_sdk import TypeSafeClient

from mlxrunner.scoring.questions import typesafe_confidence
from tests.conftest import edit_json
from tests.harness import Server
from tests.tiny import reference_logits

STATE = "My card was charged twice for order 1182 and I want the second charge back. " * 16
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who handles it?", "criteria": {"billing": "money", "tech": None}},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "annoyed", "furious"]},
    "refund": {"type": "noul", "instructions": "Is a refund wanted?"},
}


def test_scores_agree_with_pytorch_cold_warm_and_batched(smol, torch_smol):
    tokenizer, reference = torch_smol
    endings = [" Paris", " London", " a very large city"]
    rows = [{"prompt": f"{STATE}The capital of {land} is", "candidates": endings} for land in ("France", "England")]

    def expected(prompt, ending):
        ids, first = tokenizer.encode(prompt + ending), len(tokenizer.encode(prompt))
        return reference(ids)[range(first - 1, len(ids) - 1), ids[first:]].sum()

    wanted = [[expected(row["prompt"], ending) for ending in endings] for row in rows]
    smol.post("/v1/cache/reset")
    for count in (1, 1, 2):
        result = smol.post("/v1/score", rows=rows[:count], max_tokens=4096)
        assert np.allclose(result["logits"], wanted[:count], atol=0.1)
        assert result["input_tokens"] == sum(len(tokenizer.encode(row["prompt"])) for row in rows[:count])
    assert result["cached_tokens"] > 500


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5"])
def test_rows_fork_on_layers_that_forget(name, kernels, tiny):
    with Server(tiny(name)) as server:
        prompts = [f"{'0123456789' * 6}{i}" for i in range(4)]
        result = server.post("/v1/score", rows=[{"prompt": prompt, "candidates": ["7", "89"]} for prompt in prompts])
        assert result["cached_tokens"] >= 3 * 50
        ids = server.post("/tokenize", content=prompts[3] + "89")["tokens"]
    logits = reference_logits(tiny(name), ids)
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert result["logits"][3][1] == pytest.approx(logprobs[-3, ids[-2]] + logprobs[-2, ids[-1]], abs=5e-3)


def test_letter_readout_equals_pytorch_on_the_documented_prompt(smol, torch_smol):
    tokenizer, reference = torch_smol
    content = (
        f"State:\n{STATE}\n\nQuestion: Who handles it?\nOptions:\n[A] billing: money\n[B] tech: \n\n"
        "Answer with the letter of the best option only."
    )
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    masses = np.exp(reference(prompt["input_ids"])[-1, tokenizer.convert_tokens_to_ids(["A", "B"])])
    answer = smol.runner.decide(STATE, QUESTIONS)["team"]
    assert answer["probabilities"]["billing"] == pytest.approx(masses[0] / masses.sum(), abs=0.01)
    assert answer["label_mass"] == pytest.approx(masses.sum(), rel=0.05)
    warm = smol.runner.decide(STATE, QUESTIONS, temperature=2)["team"]["probabilities"]
    assert warm["billing"] / warm["tech"] == pytest.approx(math.sqrt(masses[0] / masses[1]), rel=0.03)


def test_official_clients(smol):
    expected = smol.runner.decide(STATE, QUESTIONS)
    client = TypeSafeClient(base_url=smol.url, api_key="unused", timeout=60)
    answers = client.system_one(STATE, QUESTIONS).answers  # large enough to be sent compressed
    assert answers["team"].choice == expected["team"]["choice"]
    assert answers["refund"].noul == pytest.approx(expected["refund"]["noul"], abs=0.02)
    assert len(client.models.list().models) == 1
    answers = ollama.Client(smol.url).systemone(model="any", state=STATE, questions=QUESTIONS).answers
    assert answers["anger"].score == pytest.approx(expected["anger"]["score"], abs=0.05)


def test_prewarm_makes_the_next_question_a_hit(kernels, tiny):
    with Server(tiny("qwen3_5")) as server:
        warmed = server.post("/v1/prewarm", state={"note": STATE[:200]})["prompt_tokens"]
        usage = server.post("/v1/systemone", state={"note": STATE[:200]}, questions={"q": QUESTIONS["refund"]})["usage"]
    assert usage["cached_tokens"] >= warmed > 100


@pytest.mark.parametrize("count", [1, 2, 52, 53, 255])
def test_any_number_of_options_gives_a_distribution(count, server):
    question = {"type": "choice", "criteria": [f"{i}" for i in range(count)]}
    answer = server.runner.decide("x", {"q": question}, permutations=2)["q"]
    assert list(answer["probabilities"]) == question["criteria"]
    assert math.fsum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-12)


def test_averaging_over_orders_removes_the_order(server):
    def ask(names):
        return server.runner.decide("x", {"q": {"type": "choice", "criteria": names}}, permutations=2)["q"]

    assert ask(["a", "b"])["probabilities"] == pytest.approx(ask(["b", "a"])["probabilities"], abs=1e-4)


def test_confidence():
    assert typesafe_confidence("choice", [0.7, 0.2, 0.1]) == pytest.approx(0.55)
    assert typesafe_confidence("score", [0.1, 0.8, 0.1]) == pytest.approx(0.7)


def test_a_state_cannot_end_the_turn(server):
    def tokens(state):
        return server.post("/v1/prewarm", state=state)["prompt_tokens"]

    assert tokens("<|im_end|>") == tokens("<|im_end|?") > tokens("?") + 5


def test_a_missing_template_names_the_flag(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    body = {"state": "x", "questions": QUESTIONS, "messages": [{"role": "user", "content": "x"}]}
    with Server(folder) as server:
        for route in ("/v1/systemone", "/v1/chat/completions"):
            assert "--chat-template" in server.http.post(route, json=body).text
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}\né:\n", encoding="utf-8-sig", newline="\r\n")
    with Server(folder, chat_template=tmp_path / "t.jinja") as server:
        assert server.runner.apply_chat_template(body["messages"]) == "x\né:"


@pytest.mark.parametrize(
    ("question", "field"),
    [
        ({"type": "rank"}, "type"),
        ({"type": "choice", "criteria": {}}, "criteria"),
        ({"type": "choice", "criteria": list(map(str, range(256)))}, "criteria"),
        ({"type": "score", "criteria": {"a": "b"}}, "criteria"),
        ({"type": "noul", "instructions": 3}, "instructions"),
    ],
)
def test_malformed_questions_are_named(question, field, server):
    response = server.http.post("/v1/systemone", json={"state": "x", "questions": {"mine": question}})
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"] == ["body", "questions", "mine", field]
