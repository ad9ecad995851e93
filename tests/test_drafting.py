"""Drafting changes nothing but the speed."""

import itertools
import json
import random
import shutil
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest
from dflash import model_mlx as dflash
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from mlxrunner.drafting.costs import StepCosts, Trial
from mlxrunner.drafting.drafter import NO_DRAFT, Draft, Drafter
from mlxrunner.drafting.speculator import Speculator
from mlxrunner.models.checkpoint import LoadError
from mlxrunner.models.step import Row, Tokens
from tests.configs import VOCAB, WIDTH
from tests.harness import Local, Server, chatml
from tests.sweep import as_numpy
from tests.test_loading import store  # noqa: F401
from tests.tiny import CACHE_KINDS, random_tokens, randomize, reference_logits


@pytest.fixture
def cheap_rows(monkeypatch):
    """Takes the clock out of the choice of depth, so that drafts are always tried."""
    monkeypatch.setattr(StepCosts, "ratios", lambda self, most: [1 + 0.001 * n for n in range(most + 1)])
    monkeypatch.setattr(StepCosts, "record", lambda self, rows, seconds: setattr(self, "plain", 1000.0))


class Oracle(Drafter):
    """Knows each reply, and gets a fifth of its tokens wrong."""

    free = True

    def __init__(self, jobs):
        self.replies, self.rng = {job.sequence.tokens[0]: job.sequence.tokens for job in jobs}, random.Random(0)

    def propose(self, generations, worthwhile):
        drafts = [self.replies[g.tokens[0]][len(g.tokens) :][: self.rng.randint(1, 7)] for g in generations]
        return [Draft([t if self.rng.random() < 0.8 else 9 for t in own], [0.99] * len(own)) for own in drafts]


@pytest.mark.parametrize("name", [*CACHE_KINDS, "mamba", "llama4"])
def test_rejections_roll_back_exactly_within_a_batch(name, kernels, tiny, cheap_rows):
    local = Local(tiny(name))
    penalties = {"repeat_penalty": 1.5, "repeat_window": 8, "frequency_penalty": 0.5}
    options = [{}, {"temperature": 1, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, **penalties}]
    requests = [(([10 + i, *random_tokens(i, 20)], 41), own | {"top": 2}) for i, own in enumerate(options)]
    plain = [local.cold(*args, **own) for args, own in requests]
    local.decoder.speculator = Speculator([Oracle(plain)], rewinds=local.decoder.model.layout.rewinds)
    drafted = [local.add(*args, **own) for args, own in requests]
    local.finish()
    for expected, job in zip(plain, drafted):
        assert job.tokens == expected.tokens
        assert job.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        assert 10 < job.done.accepted < job.done.drafted
    # What was cached beside drafts is sound, and a stop string ends a reply inside a block.
    longer = [*plain[0].sequence.tokens, 5]
    assert local.run(longer, 3, top=0).logprobs == pytest.approx(local.cold(longer, 3, top=0).logprobs, abs=2e-3)
    stop = plain[1].text[25:28]
    assert local.run(*requests[1][0], stops=[stop], **options[1]).text == plain[1].text.partition(stop)[0]


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 5}], ids=str)
def test_a_small_model_drafts(name, sampling, kernels, tiny, cheap_rows):
    prompts = [random_tokens(i, 30) for i in range(2)]
    plain = Local(tiny(name))
    local = Local(tiny(name), draft=str(tiny(name, dtype=mx.bfloat16)))
    jobs = [local.add(prompt, 50, **sampling) for prompt in prompts]
    local.finish()
    assert [job.tokens for job in jobs] == [plain.run(prompt, 50, **sampling).tokens for prompt in prompts]
    assert all(job.done.accepted > 25 for job in jobs)


def test_sampling_keeps_its_distribution_under_a_poor_draft(tiny, cheap_rows):
    local, prompt = Local(tiny(), draft=str(tiny(seed=1))), [5, 6, 7]
    bias = dict.fromkeys([20, 21, 22], 100.0)
    jobs = [local.add(prompt, 4, temperature=8, seed=seed, logit_bias=bias) for seed in range(1500)]
    local.finish()
    assert 0 < sum(job.done.accepted for job in jobs) < sum(job.done.drafted for job in jobs)
    chi_square = 0
    for a in bias:
        for b in bias:
            weights = np.exp(reference_logits(tiny(), [*prompt, a, b])[-3:, 20:23] / 8)
            chances = weights / weights.sum(-1, keepdims=True)
            expected = chances[0, a - 20] * chances[1, b - 20] * chances[2] * len(jobs)
            counts = [sum(job.tokens[:3] == [a, b, c] for job in jobs) for c in bias]
            chi_square += ((counts - expected) ** 2 / expected).sum()
    assert chi_square < 54  # 26 degrees of freedom, p = 0.001


def test_a_draft_with_another_tokenizer_is_refused(tiny, smol_folder):
    with pytest.raises(LoadError, match="another tokenizer"):
        Local(smol_folder, draft=str(tiny()))


def test_quoting_is_drafted_by_default(smol, smol_folder):
    text = "The harbour lights went out one by one as the last ferry crossed the narrow strait towards the island."
    prompt = chatml(f"Repeat this exactly: {text}") + text[:30]
    reply, last = smol.complete(prompt, num_predict=16)
    with Server(smol_folder, no_drafting=True) as plain:
        assert plain.complete(prompt, num_predict=16)[0] == reply
        assert plain.metric("draft_tokens_total") == 0
    assert last["draft_count"] >= last["draft_accepted_count"] > 0
    assert smol.metric("draft_tokens_accepted_total") > 0


def test_depth_falls_to_zero_where_rows_are_dear():
    class Fake:
        pending, remaining = 1, 100

    speculator, draft = Speculator([Oracle([])]), Draft([1] * 8, [0.6] * 8)
    for cost_per_row, wanted in ((0.02, range(3, 9)), (0.9, [0])):
        for rows in [0, 1, 2, 4, 8] * 100:
            speculator.timed([Fake()], 1 + rows, 1 + rows * cost_per_row)
        assert speculator._depths([Fake()], [draft])[0] in wanted


@pytest.mark.parametrize(
    ("tokens", "catching_up", "reply", "least_speed"),
    [(1, 0.3, 400, 0.97), (3, 0.1, 10, 0.97), (3, 0.1, 2000, 1.3)],
    ids=["never right", "right, but slow to read long prompts", "right, on long replies"],
)
def test_a_drafter_that_costs_time_loses_under_three_percent(tokens, catching_up, reply, least_speed):
    """In a simulation where a plain step takes 0.04 s, a drafted one 0.06 s and the prompt 20 s."""
    trial, spent = Trial(), 0
    for _ in range(300):
        trial.worked(20)
        spent, made, behind = spent + 20, 0, 20
        while made < reply:
            count, seconds = (1, 0.04) if trial.resting else (tokens, 0.06)
            if trial.resting:
                behind += seconds
            else:
                trial.caught_up(behind * catching_up)
                trial.record(count, seconds, 0.04)
                spent, behind = spent + behind * catching_up, 0
            trial.worked(seconds)
            spent, made = spent + seconds, made + count
        trial.review()
    assert 300 * (20 + reply * 0.04) / spent > least_speed


def test_a_drafter_that_offers_nothing_is_rested(kernels, tiny, monkeypatch):
    ticks, rounds = itertools.count(), []

    class Slow(Drafter):
        def propose(self, generations, worthwhile):
            rounds.extend(itertools.islice(ticks, 0, 10, 10))
            return [NO_DRAFT] * len(generations)

    for module in ("decoder", "drafting.speculator"):  # a clock that only looking at it, and drafting, move
        monkeypatch.setattr(f"mlxrunner.{module}.time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    local = Local(tiny())
    local.decoder.speculator = Speculator([Slow()])
    assert len(local.run(random_tokens(0, 20), 100, logit_bias={50: 100}).tokens) == 100
    assert 0 < len(rounds) < 5


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
TAPS = [0, 2]


def reference_draft(target, own=(), **changes):
    """A random draft from the dflash package, its config.json, and the target's hidden states for some tokens."""
    config = {
        **{"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"head_dim": 16, "intermediate_size": 128, "vocab_size": VOCAB, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
        **{"max_position_embeddings": 1024, "block_size": 6, "num_target_layers": 4, **changes},
    }
    own = {"target_layer_ids": TAPS, "mask_token_id": 319, **dict(own)}
    kind = dflash.DFlash2DraftModel if "selector_rank" in own else dflash.DFlashDraftModel
    draft, model = kind(dflash.DFlashConfig(**config, **own)), load_model(target)[0]
    randomize(draft, 1)
    dflash._patch_model(model, TAPS)

    def hidden(tokens):
        model(mx.array([tokens]))
        return mx.concatenate(model._hidden_states, axis=-1)

    return draft.bind(model), config | {"dflash_config": own}, hidden


def write_draft(folder, draft, config):
    weights = dict(tree_flatten(draft.parameters()))
    own = {key.replace("codebook.weight", "codebook"): w for key, w in weights.items() if "embed_tokens" not in key}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), {k: w for k, w in own.items() if "lm_head" not in k})
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(("changes", "own"), [({}, {}), (SLIDING, {}), (SLIDING, SECOND)], ids=["1", "sliding", "2"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_dflash_equals_the_dflash_package(name, changes, own, kernels, tiny, tmp_path, cheap_rows):
    draft, config, hidden = reference_draft(tiny(name), own, **changes)
    local, tokens = Local(tiny(name), draft=write_draft(tmp_path, draft, config)), random_tokens(0, 25)
    block, cache = [tokens[-1], *[319] * 5], local.decoder.prefix.open([])
    local.decoder.model.step([Row(cache, tokens[:-1], 0)])
    cache.prepare(6)
    logits = local.decoder.model.side([Tokens(cache, 24, [block], range(1, 6))])[0]
    arguments = (mx.array([block]), hidden(tokens[:-1]))
    assert np.allclose(as_numpy(logits), draft(*arguments, draft.make_cache(), 1)[0], atol=2e-3)
    if own:
        job = local.add(tokens)
        job.sequence.cache = cache
        (proposed,) = local.decoder.speculator._drafters[-1].propose([job.sequence], lambda *_: True)
        assert proposed.tokens == draft.propose(*arguments, draft.make_cache(), 0, 1)[0][0].tolist()
        job.sequence.cache, job.sequence.cancelled = None, True
    job = local.run(tokens, 20)
    assert job.done.drafted
    assert job.tokens == Local(tiny(name)).run(tokens, 20).tokens


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    """A draft fitted to one reply of a tiny target, with that prompt and reply."""
    prompt, options = random_tokens(0, 6), {"repeat_penalty": 3.0, "repeat_window": 64}  # nothing for suffixes to find
    tokens = prompt + Local(tiny("qwen3")).run(prompt, 24, **options).tokens
    draft, config, hidden = reference_draft(tiny("qwen3"), num_hidden_layers=1, block_size=4)
    states, anchors = hidden(tokens), range(6, len(tokens) - 3)
    draft.embed_tokens.freeze()

    def loss():
        blocks = [draft(mx.array([[tokens[a], 319, 319, 319]]), states[:, :a], draft.make_cache(), 1) for a in anchors]
        wanted = mx.array([tokens[a + 1 : a + 4] for a in anchors])
        return nn.losses.cross_entropy(mx.concatenate(blocks), wanted, reduction="mean")

    optimizer = mlx.optimizers.Adam(3e-3, bias_correction=True)
    for _ in range(120):
        optimizer.update(draft, nn.value_and_grad(draft, loss)()[1])
        mx.eval(draft.parameters())
    return write_draft(tmp_path_factory.mktemp("fitted"), draft, config), prompt, options, tokens[6:]


def test_a_fitted_dflash_draft_in_the_manifest_is_accepted(fitted, kernels, tiny, store, tmp_path, cheap_rows):  # noqa: F811
    folder, prompt, options, reply = fitted
    layers = store.layers(tiny("qwen3")) + store.layers(shutil.copytree(folder, tmp_path / "d"), prefix="draft.")
    store.manifest(layers, draft={"tensor_prefix": "draft.", "config": "draft/config.json"})
    local = Local("tiny", no_drafting=False)
    del local.decoder.speculator._drafters[0]  # the suffix drafter would recall the first reply
    for cached in (0, 5):
        job = local.run(prompt, 24, **options)
        assert (job.tokens, job.done.cached_tokens) == (reply, cached)
        assert job.done.accepted >= 13
