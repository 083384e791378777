"""However a sequence is cached, chunked, batched or streamed, it gets the same bits on the CPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import adjudge
from adjudge.backends import open_executors
from adjudge.checkpoint.location import Location
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.engine.paged import PagedBatcher
from adjudge.models.decoder import open_decoder
from adjudge.plan.batch import TokenSequence

DRAWN = {"max_tokens": 24, "seed": 7, "logprobs": 2, "repetition_penalty": 1.2, "ignore_eos": True}


def ids(count, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=count)


@pytest.fixture(scope="module")
def forgetful(folder):
    with adjudge.load(folder, device="cpu", threads=1, context=1024, prefix_cache=False) as model:
        yield model


def test_generating_equals_the_logits_of_the_whole_text(llm):
    reply = llm.generate(prompt := ids(40), max_tokens=30, temperature=0, logprobs=0, ignore_eos=True)
    logits = llm.logits(prompt + reply.token_ids)[39:-1].astype(np.float64)
    assert reply.token_ids == logits.argmax(axis=1).tolist()
    expected = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
    assert [token.logprob for token in reply.logprobs] == pytest.approx(expected, abs=1e-5)


def test_cached_equals_recomputed(llm, forgetful):
    first = ids(205, 1)
    reply = llm.generate(first, **DRAWN).token_ids
    for prompt, least in [(first, 189), (first + reply + ids(9), 228), (first[:-3] + ids(30), 189)]:
        cached, recomputed = llm.generate(prompt, **DRAWN), forgetful.generate(prompt, **DRAWN)
        assert cached.logprobs == recomputed.logprobs
        assert cached.cached_tokens >= least and recomputed.cached_tokens == 0


@pytest.mark.parametrize("head", [True, False])
def test_chunked_and_forked_equal_whole_and_alone(folder, head):
    def score(jobs, chunk_tokens):
        [executor] = open_executors(open_decoder(Location("", folder)).plan(256, head), "cpu", "auto", 1, 1)
        with closing(Engine(PagedBatcher(executor, reuse=False, chunk_tokens=chunk_tokens))) as engine:
            engine.submit(jobs)
            return np.concatenate([outputs[0] for job in jobs for outputs in job.result()]), engine.activity.tokens

    rows = [TokenSequence([105, 119], ids=ids(100) + ids(20, seed)) for seed in range(1, 6)]
    whole, tokens = score([Job([row]) for row in rows], 1024)
    assert whole.shape == (10, 1056 if head else 64) and tokens == 600
    for chunk_tokens in 1, 37, 1024:
        forked, tokens = score([Job(rows)], chunk_tokens)
        assert np.array_equal(forked, whole) and tokens == 200


@pytest.mark.parametrize("cache_tokens", [None, 128], ids=["roomy", "preempting"])
def test_batched_equals_alone(folder, forgetful, cache_tokens):
    prompts = [ids(length, length) for length in (1, 15, 16, 17, 33, 60, 90, 100)]
    with adjudge.load(folder, device="cpu", context=128, cache_tokens=cache_tokens) as model:
        with ThreadPoolExecutor(len(prompts)) as pool:
            together = list(pool.map(lambda prompt: model.generate(prompt, **DRAWN).logprobs, prompts))
        assert together == [forgetful.generate(prompt, **DRAWN).logprobs for prompt in prompts]


@pytest.mark.parametrize("seed", range(4))
def test_streamed_equals_unstreamed(llm, seed):
    messages, options = [{"role": "user", "content": "Hi"}], DRAWN | {"seed": seed, "max_tokens": 80}
    free = llm.chat(messages, **options).text
    for stop in None, [free[60:65], free[30:33] + "never"]:
        whole, parts = (
            llm.chat(messages, stop=stop, **options),
            list(llm.chat(messages, stream=True, stop=stop, **options)),
        )
        assert "".join(part.text for part in parts) == whole.text == (free[: free.index(stop[0])] if stop else free)
        assert [token for part in parts for token in part.logprobs] == whole.logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop" if stop else "length"]
        assert parts[-1].completion_tokens == whole.completion_tokens == len(whole.token_ids)
