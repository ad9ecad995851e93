"""Decision models against the laya package. This shows parity, not accuracy."""

import itertools
import math
import random
import shutil

import laya
import pytest
from safetensors.numpy import load_file, save_file

from mlxrunner.api.fields import Fields
from mlxrunner.api.systemone import _question
from mlxrunner.client import RunnerDied
from mlxrunner.models.checkpoint import LoadError
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.scoring.decision import DecisionService
from mlxrunner.settings import Settings
from tests.conftest import edit_json
from tests.decision_models import write_gguf, write_laya
from tests.harness import Server
from tests.test_scoring import QUESTIONS, STATE

MANY = {"type": "choice", "instructions": "Which?", "criteria": {f"a long shared name {i}": "x" for i in range(14)}}
ASKED = QUESTIONS | {"many": MANY}
STATES = ["Short é [MASK] state.", STATE, {"text": STATE[:90], "n": [1, None]}, [f"event {i}" for i in range(80)]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_laya(tmp_path_factory.mktemp("laya"), trained_encoder=False)


def assert_same(ours, theirs, tolerance=1e-3):
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            assert_same(ours[key], value, tolerance)
    else:
        assert ours == (pytest.approx(theirs, abs=tolerance) if isinstance(theirs, float) else theirs)


def test_answers_and_usage_equal_the_laya_packages(folder, kernels):
    agent = laya.load(str(folder), device="cpu")
    with Server(folder, precision="float32") as server:
        for state in STATES:
            ours, theirs = server.post("/v1/systemone", state=state, questions=ASKED), agent.predict(state, ASKED)
            assert_same(ours["answers"], theirs["answers"])
            assert_same(ours["usage"], theirs["usage"])
            assert ours["usage"]["options"]["many"]["distinct"] == 1
        assert "cannot generate" in server.http.post("/completion", json={"prompt": "x"}).text


def test_token_ids_equal_the_laya_packages(folder):
    agent, seen = laya.load(str(folder), device="cpu"), []
    agent.model.encoder.embeddings.tok_embeddings.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].tolist()))
    service = DecisionService(find_checkpoint(str(folder), download=False), Settings(), print)
    for state, (name, asked) in itertools.product(STATES, ASKED.items()):
        agent.predict(state, {name: asked})
        (item,) = service.lay_out(state, [_question(name, Fields(asked))]).items
        assert [item.ids] == seen[-1]


def test_modernbert_base(tmp_path):
    write_laya(tmp_path, trained_encoder=True)
    theirs = laya.load(str(tmp_path), device="cpu").predict(STATE, QUESTIONS)
    with Server(tmp_path, precision="float32") as server:
        assert_same(server.runner.decide(STATE, QUESTIONS), theirs["answers"])


def test_gguf_equals_its_folder_and_does_not_clamp_temperatures(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "laya")
    asked = QUESTIONS | {"many": {"type": "choice", "criteria": list("abcdefghijkl")}}
    with Server(write_gguf(copy, tmp_path / "model.gguf")) as packed, Server(copy) as unpacked:
        ours, clamped = (server.runner.decide(STATE, asked) for server in (packed, unpacked))
    odds = [math.log(a["many"]["probabilities"]["a"] / a["many"]["probabilities"]["b"]) for a in (ours, clamped)]
    assert odds[0] == pytest.approx(odds[1] * 5)
    del clamped["many"]
    assert_same(ours, clamped, 1e-6)

    whole, rng = (tmp_path / "model.gguf").read_bytes(), random.Random(0)
    for size in [3, 30, 5000, *rng.sample(range(len(whole) - 64), 10)]:
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(LoadError, match="not a whole"):
            find_checkpoint(str(tmp_path / "cut.gguf"), download=False)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("rl_agent_config.json", {"lang_temperatures": {"de": {}}}, "lang_temperatures"),
        ("encoder/config.json", {"rope_parameters": {"rope_type": "yarn"}}, "scaled RoPE"),
    ],
)
def test_what_is_not_implemented_is_refused_at_load(file, change, cause, folder, tmp_path):
    edit_json(shutil.copytree(folder, tmp_path / "laya") / file, **change)
    with pytest.raises(RunnerDied, match=cause):
        Server(tmp_path / "laya")


def test_a_result_that_is_not_finite_is_an_error(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "laya") / "model.safetensors"
    weights = load_file(path)
    weights["type_emb.weight"][:, 0] = math.inf
    save_file(weights, path)
    with Server(path.parent) as server:
        response = server.http.post("/v1/systemone", json={"state": "x", "questions": QUESTIONS})
    assert (response.status_code, "not finite" in response.text) == (500, True)
