"""The Python API."""

import asyncio
import contextlib
import gc
import itertools
import json
import pickle
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from importlib.resources import files
from operator import length_hint
from textwrap import dedent

import numpy as np
import pytest

import adjudge
from adjudge import ClosedError, RequestError, SettingError, TokenBudgetError
from adjudge.tasks.decide.decider import Decider
from tests.checkpoint.helpers import TICKET, refused
from tests.decisions.helpers import noul
from tests.support.checkpoints import random_laya
from tests.support.decoders import random_decider, random_decoder
from tests.support.recorded import assert_same_answer, lines, requests

TICKETS = requests("tickets-250")[:12]
MALFORMED, TOO_LONG = {"state": "late"}, {"state": "late " * 600, "questions": {"q": noul()}}


@pytest.fixture(scope="module")
def one_by_one(model):
    return [model.decide(**body) for body in TICKETS]


@pytest.fixture(params=["decide_many", "adecide_many", "adecide_many of an async source"])
def stream(request, model):
    """Each form of `decide_many`, as a plain iterator."""

    async def asynchronous(bodies):
        for body in bodies:
            yield body

    def iterate(bodies, **options):
        results = model.adecide_many(asynchronous(bodies) if "source" in request.param else bodies, **options)
        with asyncio.Runner() as runner:

            async def step():
                return await anext(results, None)

            while result := runner.run(step()):
                yield result

    return model.decide_many if request.param == "decide_many" else iterate


def run_python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", dedent(script), *arguments], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_result_has_attributes_and_the_official_wire_form(tiny_model):
    result, official = tiny_model.decide(TICKET["state"], TICKET["questions"]), lines("official/tickets-250.tiny")[0]
    wire = result.to_dict()
    assert list(wire) == ["model", "answers", "usage"] and json.loads(json.dumps(wire)) == wire
    assert (wire["model"], wire["usage"]) == ("tiny", official["usage"])
    assert_same_answer(wire["answers"], official["answers"])
    team = result.answers["team"]
    assert (team.choice, team.noul) == (official["answers"]["team"]["choice"], None)
    assert team.confidence == round(team.confidence, 4)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_model_describes_itself(model):
    assert (model.name, model.backend) == ("small", "cpu")
    assert model.precision == "fp32" or (model.precision == "compensated" and "(amx, " in model.device)
    assert "small" in repr(model) and model.device in repr(model)


def test_a_request_overrides_the_models_budgets_and_those_the_checkpoints(small):
    with adjudge.load(small, device="cpu", allow_truncation=True, max_len=100) as model:
        lengths = [result.usage.input_tokens for result in model.decide_many([TOO_LONG, TOO_LONG | {"max_len": 60}])]
        assert lengths == [100, 60]
        with refused(TokenBudgetError, "max_len 100"):
            model.decide(**TOO_LONG, allow_truncation=False)


@pytest.mark.parametrize(
    ("settings", "fragment"),
    [
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": None}, "unknown device None"),
        ({"precision": "fp4"}, "unknown precision 'fp4'"),
        ({"threads": 0}, "threads must be an integer"),
        ({"threads": "2"}, "threads must be an integer"),
        ({"decimals": -1}, "decimals must be an integer"),
        ({"decimals": None}, "decimals must be an integer"),
        ({"head_max_len": 1.5}, "head_max_len must be an integer"),
        ({"max_len": 8193}, "reads at most 8,192 tokens"),
        ({"long": True}, "long must be refuse or windows"),
        ({"variant": 2}, "variant must be a name"),
        *(
            ({name: value}, f"{name} must be True or False")
            for name in ("allow_truncation", "literal_text", "prefix_cache")
            for value in ("false", "", 2, [])
        ),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(small, settings, fragment):
    with refused(SettingError, fragment):
        adjudge.load(small, **settings)


def test_settings_may_be_enum_members_numpy_scalars_or_0_and_1(small):
    names = Enum("Names", {"device": "cpu", "precision": "fp32", "long": "refuse", "variant": "english"})
    settings = {name.name: name for name in names} | {"max_len": np.int64(100), "literal_text": 0}
    for on in np.True_, 1:
        with adjudge.load(small, allow_truncation=on, **settings) as model:
            assert model.decide(**TOO_LONG).usage.input_tokens == 100


def test_a_methods_switch_takes_no_text(stream):
    with refused(RequestError, "return_errors must be True or False, not 'false'"):
        list(stream([MALFORMED], return_errors="false"))


def test_a_switch_of_generation_takes_no_text(tmp_path):
    messages = [{"role": "user", "content": "Hello."}]
    switches = [{name: "false"} for name in ("stream", "ignore_eos", "parallel_tool_calls", "continue_final_message")]
    with adjudge.load(random_decoder(tmp_path), device="cpu") as model:
        for options in *switches, {"switches": {"enable_thinking": "false"}}:
            for call in model.chat, lambda *given, **named: asyncio.run(model.achat(*given, **named)):
                with refused(RequestError, "must be True or False, not 'false'"):
                    call(messages, max_tokens=1, **options)


def test_every_public_error_derives_from_one_base_and_the_package_is_typed():
    errors = [getattr(adjudge, name) for name in adjudge.__all__ if name.endswith("Error")]
    assert len(errors) > 1 and all(issubclass(error, adjudge.AdjudgeError) for error in errors)
    assert files("adjudge").joinpath("py.typed").is_file()


def test_a_stream_gives_the_same_results_in_order(stream, one_by_one):
    assert list(stream(iter(TICKETS + TICKETS[::-1]))) == one_by_one + one_by_one[::-1]
    assert list(stream([])) == []


@pytest.mark.parametrize("body", [TICKET, {"state": "late", "questions": {}}, MALFORMED], ids=["long", "empty", "bad"])
def test_a_stream_reads_only_a_little_ahead_of_its_consumer(stream, body):
    source = iter([body] * 100_000)
    results = stream(source, return_errors=True)
    assert length_hint(source) == 100_000
    assert len(list(itertools.islice(results, 3))) == 3
    assert length_hint(source) > 99_000


def test_a_failed_request_raises_in_its_turn(stream, one_by_one):
    results = stream([*TICKETS[:2], MALFORMED, TICKETS[2]])
    assert [next(results), next(results)] == one_by_one[:2]
    with refused(RequestError, '"questions"'):
        next(results)


def test_with_return_errors_a_failure_takes_its_requests_place(stream, one_by_one):
    results = list(stream([MALFORMED, TICKETS[0], TOO_LONG, None, TICKETS[1]], return_errors=True))
    assert [type(results[i]) for i in (0, 2, 3)] == [RequestError, TokenBudgetError, RequestError]
    assert [results[1], results[4]] == one_by_one[:2]


def test_requests_read_before_the_source_fails_are_still_answered(stream, one_by_one):
    results = stream(map(json.loads, [*map(json.dumps, TICKETS[:3]), "{broken"]))
    assert list(itertools.islice(results, 3)) == one_by_one[:3]
    with pytest.raises(json.JSONDecodeError):
        next(results)


def test_an_async_source_may_wait_for_each_answer(model, one_by_one):
    async def main():
        answers = asyncio.Queue()

        async def source():
            for body in *TICKETS[:2], MALFORMED, TICKETS[2]:
                yield body
                await answers.get()

        async for result in model.adecide_many(source(), return_errors=True):
            answers.put_nowait(result)
            results.append(result)

    results = []
    asyncio.run(asyncio.wait_for(main(), 120))
    assert isinstance(results.pop(2), RequestError) and results == one_by_one[:3]


def test_closing_an_async_stream_ends_its_wait_for_the_source(model, one_by_one):
    async def source():
        yield TICKETS[0]
        await asyncio.Event().wait()

    async def main():
        before, results = asyncio.all_tasks(), model.adecide_many(source())
        assert await anext(results) == one_by_one[0]
        await results.aclose()
        assert asyncio.all_tasks() == before

    asyncio.run(asyncio.wait_for(main(), 120))


def test_a_slow_source_holds_back_only_its_latest_answer(model):
    results = []

    def source():
        for count, body in enumerate(TICKETS):
            assert len(results) >= count - 1
            model.decide(**body)  # it queues behind the stream's requests, which have then run
            yield body

    for result in model.decide_many(source()):
        results.append(result)
    assert len(results) == len(TICKETS)


def test_a_source_is_read_in_its_callers_thread(stream, one_by_one):
    database = sqlite3.connect(":memory:")
    rows = database.execute("select 0 union all select 1 union all select 2")
    assert list(stream(TICKETS[index] for (index,) in rows)) == one_by_one[:3]
    database.close()


@pytest.mark.parametrize(
    "large",
    [
        {"state": "late " * 5000},
        {"state": [{"text": "late"}] * 5000},
        {"questions": {"q": noul("late " * 5000)}},
    ],
    ids=["text", "array", "question"],
)
def test_the_loop_runs_while_a_large_request_is_tokenized(model, monkeypatch, large):
    body, prepare = {"state": "late", "questions": {"q": noul()}, "allow_truncation": True} | large, Decider.prepare

    async def main():
        loop = asyncio.get_running_loop()

        def prepare_once_the_loop_has_run(*arguments):
            ran = threading.Event()
            loop.call_soon_threadsafe(ran.set)
            assert ran.wait(300)
            return prepare(*arguments)

        monkeypatch.setattr(Decider, "prepare", prepare_once_the_loop_has_run)
        return [await model.adecide(**body), *[result async for result in model.adecide_many([body])]]

    expected = model.decide(**body)
    assert asyncio.run(main()) == [expected] * 2


def test_one_request_is_not_a_stream(stream):
    with refused(RequestError):
        list(stream(TICKET))


def test_threads_share_a_model(model, one_by_one):
    with ThreadPoolExecutor(8) as pool:
        streamed = pool.submit(lambda: list(model.decide_many(TICKETS)))
        assert list(pool.map(lambda body: model.decide(**body), TICKETS * 2)) == one_by_one * 2
    assert streamed.result() == one_by_one


def test_tasks_share_a_model_and_cancelling_one_leaves_the_rest(model, one_by_one):
    async def main():
        # Each ticket is asked twice, so the cancelled tasks share rows with those that go on.
        tasks = [asyncio.create_task(model.adecide(**body)) for body in TICKETS * 2]
        await asyncio.sleep(0)
        for task in tasks[: len(TICKETS)]:
            task.cancel()
        with refused(TokenBudgetError):
            await model.adecide(**TOO_LONG)
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(main())
    assert all(isinstance(result, asyncio.CancelledError) for result in results[: len(TICKETS)])
    assert results[len(TICKETS) :] == one_by_one


def close_by_with(model):
    with model as entered:
        assert entered is model


async def close_by_async_with(model):
    async with model as entered:
        assert entered is model


@pytest.mark.parametrize(
    "close",
    [adjudge.DecisionModel.close, close_by_with, lambda model: asyncio.run(close_by_async_with(model))],
    ids=["close", "with", "async with"],
)
def test_closing_ends_the_threads_and_refuses_later_requests(small, close):
    before = set(threading.enumerate())
    model = adjudge.load(small, device="cpu")
    close(model)
    model.close()
    assert set(threading.enumerate()) <= before
    for call in (
        model.decide,
        lambda **body: list(model.decide_many([body])),
        lambda **b: asyncio.run(model.adecide(**b)),
    ):
        with refused(ClosedError, "closed"):
            call(**TICKET)


def test_closing_under_load_answers_or_fails_every_request(small, one_by_one):
    async def main():
        model = adjudge.load(small, device="cpu", decimals=17)
        tasks = [asyncio.create_task(model.adecide(**body)) for body in TICKETS]
        await asyncio.sleep(0)
        model.close()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 120)

    for result, expected in zip(asyncio.run(main()), one_by_one, strict=True):
        assert isinstance(result, ClosedError) or result == expected


@pytest.mark.parametrize(
    ("make", "precision"),
    [(random_laya, "auto"), (random_laya, "adaptive"), (random_decoder, "auto"), (random_decider, "auto")],
)
def test_closing_frees_a_model_without_the_cycle_collector(tmp_path, monkeypatch, make, precision):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    body = {"state": "late", "questions": {"q": noul()}}

    def use(model):
        async def asynchronously():
            await model.adecide(**body)
            return [result async for result in model.adecide_many([body, MALFORMED], return_errors=True)]

        with contextlib.suppress(RequestError):
            list(model.decide_many([body, MALFORMED, body]))
        if make is random_decoder:
            list(model.chat([{"role": "user", "content": "Hello."}], max_tokens=2, stream=True))
        return model.decide(**body), next(model.decide_many([body] * 9)), asyncio.run(asynchronously())

    def parts(decider):
        tokenizer = decider.family.tokenizer
        return [decider, decider.family, tokenizer, *decider.engines, decider.executor, decider.executor.plan]

    gc.disable()
    try:
        model = adjudge.load(make(tmp_path / "model"), device="cpu", precision=precision, threads=1)
        described, references, kept = repr(model), list(map(weakref.ref, parts(model._decider))), use(model)
        model.close()
        assert [each() for each in references] == [None] * len(references)
    finally:
        gc.enable()
    assert repr(model) == described and kept


def test_a_model_lives_as_long_as_its_stream_and_no_longer(small, one_by_one):
    before = set(threading.enumerate())
    results = adjudge.load(small, device="cpu", decimals=17).decide_many(TICKETS)
    gc.collect()
    assert next(results) == one_by_one[0]
    del results
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_script_needs_no_heavy_library_and_may_end_with_work_in_flight(small):
    script = """
        import json, sys, adjudge
        model = adjudge.load(sys.argv[1], device="cpu")
        body = json.loads(sys.argv[2])
        results = model.decide_many(body | {"state": f"{i} {body['state']}"} for i in range(1000))
        next(results)
        print(*sys.modules)
    """
    imported = set(run_python(script, small, json.dumps(TICKET)).split())
    assert "adjudge" in imported
    assert not imported & {"torch", "transformers", "onnxruntime", "laya", "huggingface_hub", "modelscope"}
    assert not imported & {"pydantic", "mcp", "narwhals", "sklearn", "scipy"}


def test_importing_adjudge_leaves_the_engine_for_its_first_use():
    imported = set(run_python("import sys, adjudge; print(*sys.modules)").split())
    assert "adjudge" in imported and not imported & {"adjudge.engine", "adjudge.families", "tokenizers"}


def test_a_forked_child_is_told_to_load_its_own_model(small):
    script = """
        import os, sys, warnings, adjudge
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        model, body = adjudge.load(sys.argv[1], device="cpu"), {"state": "late", "questions": {"q": {"type": "noul"}}}
        expected = model.decide(**body)
        if os.fork() == 0:
            try:
                model.decide(**body)
            except adjudge.ClosedError as error:
                print(error)
            model = adjudge.load(sys.argv[1], device="cpu")
        else:
            assert os.wait()[1] == 0
        print(model.decide(**body) == expected)
    """
    refusal, *agreements = run_python(script, small).splitlines()
    assert "load it in each worker process" in refusal and agreements == ["True", "True"]


@pytest.mark.full
def test_memory_levels_off_over_a_long_stream(tmp_path):
    """No text recurs, so every cache fills during the first half."""
    script = """
        import mmap, pathlib, random, sys, adjudge

        def bodies(first, rng=random.Random(0)):
            for i in range(first, first + 10_000):
                question = {"type": "bool" if i % 10 == 0 else "choice", "instructions": f"{i}?", "criteria": [i, "a"]}
                yield {"state": f"{i} " + "late " * rng.randrange(30), "questions": {f"q{i}": question}}

        with adjudge.load(sys.argv[1], device="cpu", threads=1) as model:
            for first in 0, 10_000:
                results = model.decide_many(bodies(first), return_errors=True)
                assert sum(isinstance(result, adjudge.Result) for result in results) == 9_000
                print(int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    """
    random_laya(tmp_path, encoder={"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1})
    half_way, end = map(int, run_python(script, tmp_path).split())
    assert end - half_way < 3_000_000  # a request that was kept would add over 1,000 bytes, so 10 MB in all
