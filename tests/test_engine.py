"""Batching, the prefix cache and the memory budget, on every kind of layer, with the kernels on and off."""

import mlx.core as mx
import pytest

from mlxrunner.request import Done, RequestError
from tests.harness import Local
from tests.tiny import CACHE_KINDS, random_tokens, reference_logits

pytestmark = pytest.mark.usefixtures("kernels")
every_cache = pytest.mark.parametrize("name", CACHE_KINDS)


def count_fed(local):
    """A list that gains each step's row lengths."""
    steps, step = [], local.decoder.model.step
    local.decoder.model.step = lambda rows: (steps.append([len(row) for row in rows]), step(rows))[1]
    return steps


@pytest.mark.parametrize("name", [*CACHE_KINDS, "mamba", "llama4"])
def test_greedy_tokens_are_mlx_lms(name, tiny):
    prompt = random_tokens(0, 21)
    job = Local(tiny(name), prefill_chunk=8).run(prompt, 15)
    assert job.tokens == reference_logits(tiny(name), prompt + job.tokens[:-1])[20:].argmax(-1).tolist()
    assert (job.done.reason, job.done.tokens, job.done.prompt_tokens) == ("length", 15, 21)


@every_cache
def test_requests_that_join_and_leave_equal_their_solo_runs(name, tiny):
    local = Local(tiny(name), prefill_chunk=32, parallel=4)
    options = [{}, {"temperature": 1, "seed": 3}, {"temperature": 0.8, "top_k": 20, "repeat_penalty": 1.3}] * 2
    requests = [((random_tokens(i, 1 + 19 * i), 20 - 2 * i), own | {"top": 0}) for i, own in enumerate(options)]
    alone = [local.cold(*args, **own) for args, own in requests]
    local.decoder.reset()
    steps, together = count_fed(local), []
    for args, own in requests:
        together.append(local.add(*args, **own))
        local.step(2)
    local.finish()
    assert max(map(len, steps)) == 4
    for solo, batched in zip(alone, together):
        assert batched.tokens == solo.tokens
        assert batched.logprobs == pytest.approx(solo.logprobs, abs=1e-3)


def test_a_long_prompt_does_not_freeze_a_stream(tiny):
    local = Local(tiny(), prefill_chunk=128)
    stream = local.add([5], 100)
    local.step(3)
    long, before = local.add(random_tokens(0, 400), 1), len(stream.tokens)
    while not long.tokens:
        local.step()
    assert len(stream.tokens) - before > 20


@every_cache
def test_repeats_turns_and_branches_are_reused_exactly(name, tiny):
    local, fresh = Local(tiny(name)), Local(tiny(name))
    prompt = random_tokens(0, 120)
    first = local.run(prompt, 10)
    cases = [
        (prompt, 112),
        (prompt + first.tokens + [7, 8, 9], 129),
        ([*prompt[:117], 9, 9, 9, 9], 112),
        (prompt[:30] + random_tokens(1, 30), 0),
        (prompt[:30] + random_tokens(2, 30), 30),  # by now there is a snapshot at the branch
    ]
    for tokens, at_least in cases:
        warm, cold = local.run(tokens, 8, top=0), fresh.cold(tokens, 8, top=0)
        assert at_least <= warm.done.cached_tokens < len(tokens)
        assert warm.tokens == cold.tokens
        assert warm.logprobs == pytest.approx(cold.logprobs, abs=1e-3)
    if name == "llama":
        assert local.run([*prompt[:77], 1], 1).done.cached_tokens == 77


@every_cache
def test_requests_that_arrive_together_prefill_their_prefix_once(name, tiny):
    local, shared = Local(tiny(name), prefill_chunk=64), random_tokens(0, 200)
    steps = count_fed(local)
    jobs = [local.add([*shared, 10 + i, 5, 6], 4) for i in range(6)]
    local.finish()
    assert sum(map(sum, steps)) < 200 + 6 * 20
    assert [job.tokens for job in jobs] == [local.cold([*shared, 10 + i, 5, 6], 4).tokens for i in range(6)]


@every_cache
def test_cancelling_frees_the_slot_and_keeps_the_prefill(name, tiny):
    local, prompt = Local(tiny(name), prefill_chunk=32, parallel=1), random_tokens(0, 150)
    prefilling, queued, decoding = local.add(prompt), local.add([4]), local.add([5], 500)
    local.step(2)
    prefilling.sequence.cancelled = queued.sequence.cancelled = True
    local.step(4)
    decoding.sequence.cancelled = True
    local.step(1)
    assert not local.decoder.busy
    assert not queued.events
    assert 0 < len(decoding.tokens) < 6
    resumed = local.run(prompt)
    assert resumed.done.cached_tokens == 64
    assert resumed.tokens == local.cold(prompt).tokens


@every_cache
def test_a_small_budget_evicts_then_waits_then_refuses_one(name, tiny):
    roomy = Local(tiny(name), prefill_chunk=64)
    budget = roomy.decoder.prefix.open([]).cost(512)
    local = Local(tiny(name), prefill_chunk=64, memory=roomy.decoder.model.nbytes + budget)
    prompts = [random_tokens(i, 240) for i in range(4)]
    jobs = [local.add(prompt, 30) for prompt in prompts]
    too_long = local.add(random_tokens(9, 900))
    while local.decoder.busy:
        local.step()
        assert local.decoder.prefix.ledger.used <= budget
    assert too_long.done.status == 507
    assert [job.tokens for job in jobs] == [roomy.run(prompt, 30).tokens for prompt in prompts]
    local.decoder.reset()
    assert local.decoder.prefix.ledger.used == 0


def test_a_step_that_fails_ends_only_the_request_to_blame(tiny):
    local = Local(tiny())
    expected, step = local.cold([5, 6, 7], 20).tokens, local.decoder.model.step

    def faulty(rows):
        logits = step(rows)
        if any(isinstance(row.tokens, list) and row.tokens[:2] == [13, 13] for row in rows):
            raise RuntimeError("out of luck")
        return logits

    local.decoder.model.step = faulty
    good = local.add([5, 6, 7], 20)
    local.step(5)
    bad = local.run([13, 13, 4])
    assert isinstance(bad.done, RequestError)
    assert "out of luck" in str(bad.done)
    assert good.tokens == expected
    assert isinstance(good.done, Done)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_p": 0.9}, {"temperature": 1, "top_k": 5}], ids=str)
def test_logits_that_are_not_finite_are_an_error(sampling, tiny):
    local = Local(tiny())
    step = local.decoder.model.step
    local.decoder.model.step = lambda rows: [logits * float("nan") for logits in step(rows)]
    job = local.run([5, 6], **sampling)
    assert not job.text
    assert "not finite" in str(job.done)
    local.decoder.model.step = step
    assert len(local.cold([5, 6]).tokens) == 12


def test_eight_bit_cache_batches(tiny):
    local = Local(tiny("llama", head_dim=64, dtype=mx.float16), kv_bits=8)
    prompts = [random_tokens(i, 10 + i) for i in range(3)]
    jobs = [local.add(prompt, 3, top=0) for prompt in prompts]
    local.finish()
    for job, prompt in zip(jobs, prompts):
        assert job.logprobs == pytest.approx(local.cold(prompt, 3, top=0).logprobs, abs=0.05)
