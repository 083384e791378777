"""Paged batches on the engine's thread, over a backend that the test controls."""

import os
import random
import threading
from contextlib import closing

import numpy as np
import pytest

from adjudge import ClosedError, DeviceError, TokenBudgetError
from adjudge.engine.batcher import Scheduling
from adjudge.engine.cores import CoreLock
from adjudge.engine.engine import Engine
from adjudge.engine.job import Job
from adjudge.engine.paged import PagedBatcher
from adjudge.generation.sampling import Sampling
from adjudge.plan.batch import TokenSequence
from adjudge.plan.cache import pages_for
from adjudge.tasks.generate.generation import Generation, stream
from tests.server.process import wait_until
from tests.support.fingerprints import Fingerprints, Letters, continuation, fingerprint

POISON = 49  # no text below has it

either_kind = pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "recurrent"])


def paged(backend, *arguments, cores=None, **options):
    return Engine(PagedBatcher(backend, *arguments, **options), cores)


def text(length, seed=0):
    return [seed % POISON, *random.Random(seed).choices(range(POISON), k=length - 1)]


def reply(prompt, count=5, priority=0):
    return Generation(prompt, Sampling(temperature=0, priority=priority), count, Letters())


def finish(engine, *replies):
    engine.submit(replies)
    completions = [each.completion() for each in replies]
    for each, completion in zip(replies, completions, strict=True):
        assert completion.token_ids == continuation(each.prompt, each.most_tokens)
    return completions


class Gate:
    """Holds each batch until the test lets it pass."""

    def __init__(self):
        self._arrived, self._leave, self._is_open = threading.Semaphore(0), threading.Semaphore(0), False

    def __call__(self, batch):
        if not self._is_open:
            self._arrived.release()
            assert self._leave.acquire(timeout=300)

    def wait(self):
        assert self._arrived.acquire(timeout=300)

    def step(self):
        self._leave.release()
        self.wait()

    def open(self):
        self._is_open = True
        self._leave.release()

    def open_once(self, condition):
        """Opens from another thread, for a test that is about to block."""
        threading.Thread(target=lambda: (wait_until(condition), self.open())).start()


@either_kind
def test_a_chats_prefix_outlives_side_requests(recurrent):
    with closing(paged(Fingerprints(1024, recurrent))) as engine:
        [first] = finish(engine, reply(chat := text(900), 20))
        finish(engine, *[reply(text(300, seed)) for seed in (1, 2, 3)])
        [second] = finish(engine, reply(chat + first.token_ids + text(30, 4)))
        assert (first.cached_tokens, second.cached_tokens) == (0, 919)


def test_a_shared_start_does_not_make_an_old_prefix_outlive_a_chat():
    with closing(paged(Fingerprints(512))) as engine:
        for seed in 1, 2, 3:  # an old request, the chat and a side request
            finish(engine, reply(text(20) + text(460, seed)))
        assert finish(engine, reply(text(20) + text(460, 2) + [1]))[0].cached_tokens >= 480


@either_kind
def test_a_turn_that_renders_the_last_reply_differently_reuses_what_came_before(recurrent):
    with closing(paged(Fingerprints(1024, recurrent))) as engine:
        finish(engine, reply(chat := text(500), 20))
        [second] = finish(engine, reply([*chat[:-4], POISON, *text(30, 4)]))
        assert second.cached_tokens == (484 if recurrent else 496)


def test_a_recurrent_model_learns_where_prompts_branch():
    with closing(paged(Fingerprints(1024, True))) as engine:
        system = text(300)
        cached = [finish(engine, reply(system + text(100, seed)))[0].cached_tokens for seed in (1, 2, 3)]
        assert cached == [0, 0, 300]


@either_kind
def test_equal_prompts_that_arrive_together_are_computed_once_unless_reuse_is_off(recurrent):
    for reuse, least, most in (True, 200, 270), (False, 800, 820):
        with closing(paged(Fingerprints(256, recurrent), reuse=reuse)) as engine:
            finish(engine, *[reply(text(200)) for _ in range(4)])
            assert least <= engine.activity.tokens <= most


def test_idle_pages_are_bounded_and_the_lowest_are_used_again():
    with closing(paged(backend := Fingerprints(128))) as engine:
        for seed in range(40):
            finish(engine, reply(text(120, seed), 2))
        assert max(backend.pages) < 3 * pages_for(128) < backend.size.pages


@either_kind
@pytest.mark.parametrize("reuse", [True, False])
def test_rows_fork_from_their_common_prefix_and_share_a_batch(recurrent, reuse):
    rows = [TokenSequence([1019], ids=text(1000) + text(20, seed)) for seed in range(1, 9)]
    with closing(paged(backend := Fingerprints(2048, recurrent), reuse=reuse)) as engine:
        engine.submit([job := Job([*rows, rows[0]])])
        for row, [outputs] in zip(job.sequences, job.result(), strict=True):
            assert np.array_equal(outputs, [fingerprint(row.inputs["ids"])])
        assert backend.batches == [[512], [488], [20] * 8]


def test_a_reduced_job_keeps_only_what_it_asks_for():
    def pick(index, positions, outputs):
        return outputs[:, [index]] + np.array(positions)[:, None]

    with closing(paged(Fingerprints(), chunk_tokens=8)) as engine:
        engine.submit([job := Job([TokenSequence([25, 3], ids=text(30))] * 2, reduce=pick)])
        for index, [outputs] in enumerate(job.result()):
            assert np.allclose(outputs[:, 0], [fingerprint(text(30)[: end + 1])[index] + end for end in (25, 3)])


def test_a_row_past_the_context_fails_alone():
    with closing(paged(Fingerprints(32))) as engine:
        engine.submit(
            [
                long := Job([TokenSequence([32], ids=text(33))]),
                fits := Job([TokenSequence([31], ids=text(32))]),
                Job([]),
            ]
        )
        with pytest.raises(TokenBudgetError, match="33 tokens, and --context is 32"):
            long.result()
        assert len(fits.result()) == 1


@either_kind
def test_more_replies_than_the_cache_holds_all_finish(recurrent):
    with closing(paged(Fingerprints(128, recurrent), cache_tokens=128)) as engine:
        finish(engine, *[reply(text(10, seed), 118) for seed in range(4)])


def test_prompts_come_in_short_chunks_while_others_generate():
    with closing(paged(backend := Fingerprints(1024, before_batch=(gate := Gate())))) as engine:
        engine.submit([first := reply(text(10), 20)])
        gate.wait()
        engine.submit([second := reply(text(300, 1), 1)])
        gate.open()
        first.result(), second.result()
        assert backend.batches[:5] == [[10], [1, 128], [1, 128], [1, 44], [1]]


@pytest.mark.parametrize("cache_tokens", [None, 256], ids=["places are short", "pages are short"])
def test_replies_cannot_shut_out_rows_to_score(cache_tokens):
    backend = Fingerprints(before_batch=(gate := Gate()))
    with closing(paged(backend, cache_tokens=cache_tokens)) as engine:
        engine.submit(replies := [reply(text(2, seed), 12) for seed in range(70)])
        gate.wait()
        engine.submit([job := Job([TokenSequence([199], ids=text(200))])])
        for _ in range(3):
            gate.step()
        assert job.ended
        gate.open()
        assert all(each.completion().token_ids == continuation(each.prompt, 12) for each in replies)


@pytest.mark.parametrize(("policy", "order"), [("priority", [2, 1, 0]), ("fcfs", [0, 1, 2])])
def test_the_policy_orders_what_waits(policy, order):
    with closing(paged(Fingerprints(64), Scheduling(policy), cache_tokens=64)) as engine:
        finish(engine, *(replies := [reply(text(50, seed), priority=-seed) for seed in range(3)]))
        assert sorted(range(3), key=lambda index: replies[index].started) == order


def test_a_closed_stream_leaves_within_a_step():
    with closing(paged(backend := Fingerprints(before_batch=(gate := Gate())))) as engine:
        engine.submit([other := reply(text(10, 1), 20)])
        gate.wait()

        def submit(jobs):
            engine.submit(jobs)
            gate.step(), gate.step()

        parts = stream(reply(text(10), 200), submit)
        assert next(parts).token_ids == continuation(text(10), 1)
        parts.close()
        gate.open()
        other.result()
        assert backend.batches[:4] == [[10], [1, 10], [1, 1], [1]]


@either_kind
@pytest.mark.parametrize(("raised", "seen"), [(MemoryError, DeviceError), (ZeroDivisionError, ZeroDivisionError)])
def test_a_sequence_that_fails_takes_no_other_with_it(recurrent, raised, seen):
    def fail(batch):
        if np.any((batch.inputs["ids"] == POISON) & (batch.inputs["positions"] == 200)):
            raise raised

    with closing(paged(Fingerprints(256, recurrent, before_batch=fail), chunk_tokens=64)) as engine:
        engine.submit([good := reply(text(10), 40), bad := reply([*text(200, 1), POISON, 1])])
        with pytest.raises(seen):
            bad.completion()
        assert good.completion().token_ids == continuation(text(10), 40)


def test_a_failed_copy_fails_what_runs_and_the_engine_goes_on():
    with closing(paged(backend := Fingerprints())) as engine:
        finish(engine, reply(text(30)))
        backend.copy_page = lambda source, target: 1 / 0
        engine.submit([again := reply(text(30))])
        with pytest.raises(ZeroDivisionError):
            again.completion()
        finish(engine, reply(text(30)))


def test_closing_fails_what_is_unfinished_and_releases_the_backend():
    engine = paged(backend := Fingerprints(before_batch=(gate := Gate())))
    engine.submit([running := reply(text(10), 200)])
    gate.wait()
    engine.submit([queued := reply(text(10))])
    assert (engine.batcher.running(), engine.batcher.waiting()) == (1, 1)
    gate.open_once(lambda: engine._closed)
    engine.close()
    for action in running.completion, queued.completion, lambda: engine.submit([reply([1])]):
        with pytest.raises(ClosedError):
            action()
    assert backend.closed


def test_a_forked_child_is_told_to_load_its_own(monkeypatch):
    with closing(paged(Fingerprints())) as engine, monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        engine.close()
        with pytest.raises(ClosedError, match="forked"):
            engine.submit([reply([1])])


@either_kind
def test_the_cache_shrinks_to_the_memory_that_is_free(recurrent):
    with closing(paged(backend := Fingerprints(256, recurrent, free=30 * 2**20))) as engine:
        assert backend.size.pages >= 16 and backend.size.pages + recurrent * backend.size.slots <= 24
        finish(engine, *[reply(text(200, seed)) for seed in range(3)])


@pytest.mark.parametrize(("cache_tokens", "flag"), [(None, "--context"), (512, "--cache-tokens")])
def test_a_cache_that_cannot_fit_names_the_flag(cache_tokens, flag):
    with pytest.raises(DeviceError, match=f"needs .. MiB, and a mock has 10 MiB beside the weights; lower {flag}"):
        paged(backend := Fingerprints(256, free=10 * 2**20), cache_tokens=cache_tokens)
    assert backend.closed


def test_a_long_reply_gives_way_to_another_model(monkeypatch):
    monkeypatch.setattr("adjudge.engine.cores._LONGEST_SLICE", 0)
    gate, cores = Gate(), CoreLock()
    with closing(paged(Fingerprints(before_batch=gate), cores=cores)) as engine:
        engine.submit([long := reply(text(10), 100)])
        gate.wait()
        gate.open_once(lambda: cores._waiting)
        cores.acquire("another model")
        assert not long.ended
        cores.release()
        assert long.completion().token_ids == continuation(text(10), 100)


class Guessing(Generation):
    """Drafts the true continuation, but for every `wrong`-th token."""

    wrong = 1

    def draft(self, most, step_tokens):
        done = len(self.generated)
        true = continuation(self.prompt, self.most_tokens)[done : done + min(most, 4)]
        return [(token + ((done + i) % self.wrong == 0)) % POISON for i, token in enumerate(true)]


@either_kind
@pytest.mark.parametrize("cache_tokens", [None, 128], ids=["roomy", "preempting"])
@pytest.mark.parametrize("wrong", [1, 3, 1000])
def test_drafts_save_steps_when_they_are_right_and_never_change_a_reply(recurrent, cache_tokens, wrong, monkeypatch):
    monkeypatch.setattr(Guessing, "wrong", wrong)
    replies = [Guessing(text(10, seed), Sampling(temperature=0), 60, Letters()) for seed in range(3)]
    with closing(paged(Fingerprints(128, recurrent), cache_tokens=cache_tokens)) as engine:
        first, *_ = finish(engine, *replies)
        if cache_tokens is None:
            assert (engine.activity.batches < 45) == (wrong > 1)
        finish(engine, reply(text(10) + first.token_ids + [1]))  # from a prefix that once held wrong drafts


@either_kind
def test_drafts_cross_pages_and_are_counted(recurrent, monkeypatch):
    monkeypatch.setattr(Guessing, "wrong", 1000)
    backend, guessing = Fingerprints(128, recurrent), Guessing(text(10), Sampling(temperature=0), 54, Letters())
    with closing(paged(backend)) as engine:
        finish(engine, guessing)
    assert backend.batches == [[10], *[[5]] * 10, [3]]
    assert guessing.drafted_tokens == guessing.accepted_tokens == 42


@either_kind
def test_a_failure_in_drafting_ends_only_its_own_reply(recurrent):
    broken = reply(text(10, 1))
    broken.draft = lambda most, step_tokens: 1 / 0
    with closing(paged(Fingerprints(128, recurrent))) as engine:
        healthy = reply(text(10), 20)
        engine.submit([broken, healthy])
        assert healthy.completion().token_ids == continuation(text(10), 20)
        with pytest.raises(ZeroDivisionError):
            broken.completion()


@either_kind
def test_a_failed_batch_with_drafts_is_retried(recurrent, monkeypatch):
    def fail_in_company(batch):
        if batch.sequences > 1:
            raise MemoryError

    monkeypatch.setattr(Guessing, "wrong", 3)
    with closing(paged(Fingerprints(128, recurrent, before_batch=fail_in_company))) as engine:
        finish(engine, *(Guessing(text(10, seed), Sampling(temperature=0), 30, Letters()) for seed in range(2)))
