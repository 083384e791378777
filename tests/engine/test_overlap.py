"""Decode steps whose logits stay on a device, and that are launched ahead on its guesses. Here that is the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import adjudge
from adjudge.backends.cpu.executor import CpuExecutor
from adjudge.errors import DeviceError
from adjudge.plan.candidates import LEAST_CANDIDATES, Candidates, ResidentRows
from adjudge.plan.ops import IDS
from tests.support.decoders import random_decoder

PROMPT = list(range(100, 113))
SETTINGS = [
    {"temperature": 0},
    {},
    {"top_k": 128, "top_p": 1, "temperature": 2},
    {"min_p": 0.3, "stop": ["e"]},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.1},
    {"logit_bias": dict.fromkeys(range(950), -100)},  # too few candidates are left
    {"logit_bias": {7: 4.0}},
    {"repetition_penalty": 0.5},
    {"presence_penalty": -2},
    {"top_k": 0},
    {"logprobs": 3},
    {"json_schema": {"type": "array", "items": {"type": "integer"}}},
]


class Rows(ResidentRows):
    def __init__(self, device, logits, draws):
        self._device, self._logits = device, logits
        self.guesses = [self._guess(*each) for each in zip(logits, draws, strict=True)]

    def _guess(self, logits, draw):
        ids = np.argsort(-logits, kind="stable")[: draw.top_k]
        weights = np.exp((logits[ids] - logits.max()) / draw.temperature)
        kept = (weights.cumsum() - weights < draw.top_p * weights.sum()) & (weights >= draw.min_p)
        totals = weights[kept].cumsum()
        is_wrong = next(self._device.guessed) % self._device.wrong_every == 0
        return 9 if is_wrong else int(ids[totals.searchsorted(draw.uniform * totals[-1])])

    def wait(self):
        if next(self._device.waited) == self._device.failing_wait:
            raise DeviceError("it fell over")

    def candidates(self, row):
        floor = np.sort(self._logits[row])[-LEAST_CANDIDATES]
        ids = np.flatnonzero(self._logits[row] >= floor).astype(np.int32)
        return Candidates(ids, self._logits[row, ids], float(floor))

    def guess(self, row):
        return self.guesses[row]

    def fetch(self, start, stop):
        self._device.fetched += stop - start
        return self._logits[start:stop].copy()


class Device:
    def __init__(self, monkeypatch, wrong_every=10**9, failing_wait=0):
        self.wrong_every, self.failing_wait = wrong_every, failing_wait
        self.guessed, self.waited = count(1), count(1)
        self.fetched = self.chained = 0
        monkeypatch.setattr(CpuExecutor, "launches", True)
        monkeypatch.setattr(CpuExecutor, "launch", lambda *arguments, **options: self.launch(*arguments, **options))

    def launch(self, executor, batch, draws, chained=False):
        if chained:
            self.chained += 1
            batch = replace(batch, inputs=batch.inputs | {IDS: np.array(self._last.guesses, np.int32)})
        self._last = Rows(self, executor.run(batch)[0], draws)
        return self._last


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_decoder(tmp_path_factory.mktemp("overlap"), "qwen3")


def replies(folder, settings, prompt=PROMPT, **load_settings):
    def reply(seed, options):
        done = model.generate([seed + 20, *prompt], **{"max_tokens": 40, "seed": seed, **options})
        return done.token_ids, done.text, done.finish_reason, done.logprobs

    with adjudge.load(folder, device="cpu", threads=1, **load_settings) as model, ThreadPoolExecutor(12) as pool:
        return list(pool.map(reply, count(), settings))


def test_every_setting_gives_the_hosts_tokens_in_one_batch(folder, monkeypatch):
    expected = replies(folder, SETTINGS)
    Device(monkeypatch)
    assert replies(folder, SETTINGS) == expected


@pytest.mark.parametrize("options", [SETTINGS[0], SETTINGS[1], SETTINGS[4]], ids=str)
def test_usual_settings_fetch_no_logits_and_without_penalties_every_step_is_ahead(folder, monkeypatch, options):
    settings = [options | {"ignore_eos": True}]
    expected, device = replies(folder, settings), Device(monkeypatch)
    assert replies(folder, settings, speculate=0) == expected
    assert (device.fetched, device.chained) == (0, 0 if "repetition_penalty" in options else 38)


@pytest.mark.parametrize(
    "load_settings", [{"speculate": 0}, {}, {"speculate": 0, "context": 64, "cache_tokens": 96}], ids=str
)
@pytest.mark.parametrize("wrong_every", [1, 7])
def test_wrong_guesses_drafts_and_a_full_cache_change_no_token(folder, monkeypatch, wrong_every, load_settings):
    expected, device = replies(folder, SETTINGS[:4], PROMPT[:4] * 3), Device(monkeypatch, wrong_every)
    assert replies(folder, SETTINGS[:4], PROMPT[:4] * 3, **load_settings) == expected
    assert device.chained


def test_a_reply_that_stopped_leaves_a_prefix_without_the_step_that_ran_ahead(folder, monkeypatch):
    def twice():
        with adjudge.load(folder, device="cpu", threads=1, speculate=0) as model:
            first = model.generate(PROMPT, temperature=0, max_tokens=9)
            stopped = model.generate(PROMPT, temperature=0, stop=first.text[-2:])
            return model.generate([*PROMPT, *stopped.token_ids, 5], temperature=0, max_tokens=9, logprobs=0)

    expected = twice()
    Device(monkeypatch, wrong_every=1)
    ours = twice()
    assert (ours.logprobs, ours.cached_tokens) == (expected.logprobs, expected.cached_tokens)


def test_a_step_that_fails_with_another_ahead_runs_again_for_each_sequence(folder, monkeypatch):
    from adjudge.engine.paged import PagedBatcher

    def run(batcher, executor, step, batch):
        if len(step) == 3 and batcher._ahead and not device.failing_wait:
            device.failing_wait = next(device.waited) + 1
        plain_run(batcher, executor, step, batch)

    settings, plain_run = [{"ignore_eos": True, "max_tokens": 300}] * 3, PagedBatcher.run
    expected, device = replies(folder, settings), Device(monkeypatch)
    monkeypatch.setattr(PagedBatcher, "run", run)
    assert replies(folder, settings, speculate=0) == expected and device.failing_wait
