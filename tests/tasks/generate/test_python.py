"""`generate`, `chat` and `logits` as a program calls them."""

import asyncio
import gc
import json
import subprocess
import sys

import numpy as np
import pytest

import adjudge
from adjudge import ClosedError, DeviceError, RequestError, SettingError, TokenBudgetError
from adjudge.backends.cpu.executor import CpuExecutor
from tests.support.reciting import say

pytestmark = pytest.mark.parametrize("folder", ["llama"], indirect=True)

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_reply_ends_at_an_end_token_which_has_no_text(llm, recites):
    reply = llm.chat(say("Grüße 返金 🙂"))
    assert (str(reply), reply.finish_reason, reply.token_ids[-1]) == ("Grüße 返金 🙂", "stop", 2)
    assert reply.message == {"role": "assistant", "content": "Grüße 返金 🙂"}
    longer = llm.chat(say("Hi"), ignore_eos=True, max_tokens=9)
    assert (longer.text, longer.finish_reason, longer.completion_tokens) == ("Hi", "length", 9)


def test_special_tokens_show_only_to_a_stop_string(llm, recites):
    assert llm.generate("«a<|box_start|>b»").text == "ab"
    assert llm.generate("«a<|box_start|>b»", stop="<|box_start|>").text == "a"


def test_a_reply_ends_where_the_context_does(llm):
    reply = llm.generate(np.full(1020, 20), max_tokens=100, ignore_eos=True)
    assert (llm.context, reply.completion_tokens, reply.finish_reason) == (1024, 4, "length")
    assert llm.generate("Hello", max_tokens=0).token_ids == []
    assert [part.finish_reason for part in llm.generate("Hello", max_tokens=0, stream=True)] == ["length"]


def test_seeds_repeat_and_no_seed_does_not(llm):
    def draw(seed):
        return tuple(llm.generate("Hello", max_tokens=20, seed=seed, ignore_eos=True).token_ids)

    assert draw(1) == draw(1)
    assert len({draw(seed) for seed in (1, -1, 2, None, None)}) == 5


def test_async_forms_give_the_same(llm):
    options = {"max_tokens": 12, "seed": 3}

    async def run():
        streams = await llm.achat(HELLO, stream=True, **options), await llm.agenerate("Hi", stream=True, **options)
        texts = ["".join([part.text async for part in parts]) for parts in streams]
        return texts, *await asyncio.gather(
            llm.achat(HELLO, **options), llm.agenerate("Hi", **options), llm.alogits([5])
        )

    texts, chat, text, logits = asyncio.run(run())
    assert texts == [chat.text, text.text] == [llm.chat(HELLO, **options).text, llm.generate("Hi", **options).text]
    assert logits.dtype == np.float32 and np.array_equal(logits, llm.logits([5]))


def test_a_stream_keeps_its_model_open_and_a_closed_model_says_so(folder):
    parts = adjudge.load(folder, device="cpu").generate("Hello", max_tokens=5, ignore_eos=True, stream=True)
    gc.collect()
    assert list(parts)[-1].completion_tokens == 5
    with adjudge.load(folder, device="cpu") as model:
        assert isinstance(model, adjudge.DecisionModel)
    with pytest.raises(ClosedError):
        model.generate("Hello")


def test_an_encoder_says_that_it_cannot_generate(model, folder):
    for action in lambda: model.generate("Hello"), lambda: model.chat(HELLO), lambda: model.logits([1]):
        with pytest.raises(RequestError, match="small cannot generate text: it can only decide"):
            action()


@pytest.mark.parametrize("seed", range(5))
def test_even_random_weights_keep_to_a_schema(llm, seed):
    level = {"type": "integer", "minimum": 3, "maximum": 5}
    schema = {
        "type": "object",
        "additionalProperties": False,
        "required": ["mood", "levels"],
        "$defs": {"level": level},
    }
    levels = {"type": "array", "items": {"$ref": "#/$defs/level"}, "minItems": 1, "maxItems": 2}
    schema["properties"] = {"mood": {"enum": ["calm", "怒り"]}, "levels": levels}
    reply = llm.chat(HELLO, json_schema=schema, seed=seed, temperature=seed, top_k=40 * (seed % 2), ignore_eos=True)
    value = json.loads(reply.text)
    assert (reply.finish_reason, list(value)) == ("stop", ["mood", "levels"])
    assert value["mood"] in ("calm", "怒り") and len(value["levels"]) in (1, 2) and set(value["levels"]) <= {3, 4, 5}


def test_a_prompt_past_the_context_is_refused_without_reading_it_all(llm):
    with pytest.raises(
        TokenBudgetError, match=r"has 1,024 tokens, and the context is 1,024.*--context \(up to 4,096\)"
    ):
        llm.generate([20] * 1024)
    with pytest.raises(TokenBudgetError, match="the first 8,704 characters of the prompt"):
        llm.chat([{"role": "user", "content": "many words " * 100_000}], stream=True)
    assert len(llm.logits([20] * 1024)) == 1024


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        ([[1, 2], [3]], {}, "text or a flat list"),
        ([1.5], {}, "text or a flat list"),
        (None, {}, "text or a flat list"),
        ([5, 1056], {}, "token id 1056"),
        ([-1], {}, "token id -1"),
        ("\ud800", {}, "lone surrogate"),
        ("a", {"max_new_tokens": 3}, "'max_new_tokens' is not an option; use max_tokens"),
        ("a", {"max_tokens": 2.0}, "max_tokens must be an integer"),
        ("a", {"temperature": float("nan")}, "temperature must be a number from 0"),
        ("a", {"top_p": 90}, "top_p must be a number from 0 to 1"),
        ("a", {"logprobs": True}, "logprobs must be an integer"),
        ("a", {"stop": [1]}, "stop must be"),
        ("a", {"stop": ["a"] * 65}, "at most 64"),
        ("a", {"stop": "\ud800"}, "lone surrogate"),
        ("a", {"logit_bias": {5000: 1}}, "logit_bias has the token id 5000"),
        ("a", {"logit_bias": dict.fromkeys(range(1056), -100)}, "bans every token"),
        ("a", {"json_schema": {"type": "thing"}}, "schema cannot be enforced.*thing"),
        ("a", {"json_schema": {"const": {1}}}, "schema cannot be enforced"),
    ],
)
def test_bad_input_gets_one_line(llm, prompt, options, cause):
    with pytest.raises(RequestError, match=cause) as raised:
        llm.generate(prompt, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context": 5000}, "at most 4,096"),
        ({"context": 0}, "context must be"),
        ({"context": 64, "cache_tokens": 32}, "one context"),
    ],
)
def test_a_bad_size_is_refused_at_load(folder, settings, cause):
    with pytest.raises(SettingError, match=cause):
        adjudge.load(folder, device="cpu", **settings)


def test_a_model_too_large_for_memory_gets_one_line(folder, monkeypatch):
    monkeypatch.setattr(CpuExecutor, "free_memory", lambda _: 1)
    with pytest.raises(
        DeviceError, match=r"too large for memory: a cache of 4,096 tokens needs 4 MiB.*lower --context"
    ):
        adjudge.load(folder, device="cpu")


def test_weights_that_exceed_the_memory_get_one_line(folder, monkeypatch):
    monkeypatch.setattr("adjudge.backends.cpu.executor.usable_memory", lambda: 1000)
    with pytest.raises(DeviceError, match=r"too large for memory: its weights need .* smaller model or quantization"):
        adjudge.load(folder, device="cpu")


def test_plain_generation_imports_neither_templates_nor_grammars(folder):
    program = f"import adjudge, sys; adjudge.load({str(folder)!r}, device='cpu').generate('a', max_tokens=1); "
    program += "sys.exit(bool({'jinja2', 'llguidance'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
