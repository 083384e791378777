"""Drafts save steps, and on the CPU never change a bit of a reply."""

import random
from contextlib import closing
from types import SimpleNamespace

import pytest

import adjudge
from adjudge import SettingError
from adjudge.generation.conversation import parse_conversation
from adjudge.generation.sampling import Sampling
from adjudge.loading.loader import load_model
from adjudge.settings import Settings
from adjudge.tasks.generate import speculation
from adjudge.tasks.generate.speculation import Drafter, PromptLookup, Speculation
from tests.support.decoders import random_decider, random_decoder, write_tokenizer

# A random model that may choose among few tokens often repeats itself, and often stops doing so.
FEW = {"logit_bias": dict.fromkeys([70, 71, 72], 30), "logprobs": 2, "ignore_eos": True, "max_tokens": 40}
SCHEMA = {"type": "array", "items": {"enum": ["north by north", "north by south"]}, "minItems": 4, "maxItems": 4}
OPTIONS = [
    FEW | {"temperature": 0},
    FEW | {"seed": 1},
    FEW | {"seed": 2, "repetition_penalty": 1.02, "presence_penalty": 0.5, "frequency_penalty": 0.1},
    {"seed": 3, "json_schema": SCHEMA, "max_tokens": 90},
    {"seed": 4, "json_schema": SCHEMA, "stop": "th by s", "logprobs": 0, "max_tokens": 90},
]
TOOL = {"name": "steer", "parameters": {"type": "object", "properties": {"to": SCHEMA}, "required": ["to"]}}


def ids(count, seed=0):
    return random.Random(seed).sample(range(100, 1000), k=count)


def loaded(folder, **settings):
    return closing(load_model(folder, None, Settings(**{"device": "cpu", "threads": 1, "context": 1024} | settings)))


def run(model, generations):
    model.generator.engine.submit(generations)
    completions = [each.completion() for each in generations]
    return [(each.token_ids, each.text, each.logprobs, each.finish_reason) for each in completions]


def prepare(model):
    prompts = [ids(5 + 7 * seed, seed) for seed in range(len(OPTIONS))]
    samplings = [Sampling().updated(options) for options in OPTIONS]
    return [model.generator.complete(*pair)[0] for pair in zip(prompts, samplings, strict=True)]


@pytest.fixture
def eager(monkeypatch):
    """Check three guesses in every step, whatever they cost."""
    monkeypatch.setattr(speculation._Step, "gains", lambda step, *_: len(step._drafts) < 3)
    monkeypatch.setattr(speculation._Step, "drafts", lambda step: step._drafts)


@pytest.fixture(scope="module")
def plain(folder):
    with loaded(folder, speculate=0) as model:
        yield model


@pytest.fixture(scope="module")
def expected(plain):
    generations = prepare(plain)
    replies = run(plain, generations)
    assert not any(each.drafted_tokens for each in generations)
    return replies


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has a shorter context than some replies need, and a table that is padded further."""
    folder = tmp_path_factory.mktemp("drafts") / "small"
    return random_decoder(folder, num_hidden_layers=1, max_position_embeddings=64, vocab_size=2048, seed=1)


@pytest.mark.parametrize("cache_tokens", [None, 128], ids=["roomy", "preempting"])
@pytest.mark.parametrize("has_model", [False, True], ids=["lookup", "model"])
def test_replies_are_the_same_alone_together_and_from_the_cache(
    folder, small, expected, eager, has_model, cache_tokens
):
    with loaded(folder, context=128, cache_tokens=cache_tokens, draft=small if has_model else None) as model:
        alone, together = prepare(model), prepare(model)
        assert [run(model, [each])[0] for each in alone] == expected == run(model, together)
    for generations in alone, together:
        assert 0 < sum(each.accepted_tokens for each in generations) < sum(each.drafted_tokens for each in generations)


def test_a_tool_call_is_the_same(folder, plain, eager):
    tools, calls = [{"type": "function", "function": TOOL}], []
    conversation = parse_conversation([{"role": "user", "content": "Go"}], tools, "required", False)
    with loaded(folder) as drafting:
        for model in plain, drafting:
            [generation] = model.generator.chat(conversation, Sampling(seed=1))
            model.generator.engine.submit([generation])
            calls.append([(call.name, call.arguments) for call in generation.completion().tool_calls])
    assert calls[0] == calls[1] and len(calls[0]) == 1 and generation.accepted_tokens


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_model_that_drafts_for_itself_is_always_right(folder, plain, eager, monkeypatch, prefix_cache):
    """So its cache is right: after a prompt of several chunks, after guesses, and in a lane that another reply left."""
    monkeypatch.setattr(PromptLookup, "guesses", lambda *_: ())
    sampling, prompt = Sampling(40, temperature=0, ignore_eos=True), ids(300)
    with loaded(folder, draft=folder, prefix_cache=prefix_cache) as model:
        for _ in range(2):
            generations = model.generator.complete(prompt, sampling, 2)
            replies = run(model, generations)
            assert replies == run(plain, plain.generator.complete(prompt, sampling, 2))
            assert all(25 <= each.accepted_tokens == each.drafted_tokens <= 30 for each in generations)
            prompt = prompt + replies[0][0] + ids(5)
        executor = model.generator._speculation.model.executor
    assert not executor._release.alive


def test_a_draft_model_that_misses_is_seldom_run_and_is_tried_again():
    asked, reply = [], ids(400)

    def guesses(job, known, vocabulary_size):
        asked.append(len(known))
        yield 5, 0.9

    drafter = Drafter(Speculation(4, 1000, *speculation._Q8_COSTS, False, SimpleNamespace(guesses=guesses), 0.3), [9])
    for token in reply:
        drafter.add(token)
        drafter.draft(None, 4, 1)
    assert len(asked) < 40 and asked[-1] > 350


def drafts_along(prompt, reply, most=15, step_tokens=1, recurrent=False):
    """Return what would be drafted after each token of a reply."""
    drafter, drafts = Drafter(Speculation(most, 1000, *speculation._Q8_COSTS, recurrent), prompt), []
    for token in reply:
        drafter.add(token)
        drafts.append(drafter.draft(None, 31, step_tokens))
    return drafts


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_copy_is_drafted_and_resumes_after_an_edit(recurrent):
    text = ids(100)
    drafts = drafts_along(text, [*text[:50], 7, *text[51:]], 4, recurrent=recurrent)
    assert drafts[30] == text[31:35] and drafts[50] == [] and drafts[60] == text[61:65]


def test_a_loop_is_drafted_past_its_own_end():
    assert drafts_along([9], [1, 2, 3] * 20, 7)[-1] == [1, 2, 3, 1, 2, 3, 1]


def test_drafts_back_off_while_they_miss_and_then_come_back():
    text = ids(400)
    fragments = [token for start in range(0, 300, 5) for token in (*text[start : start + 4], 7)]
    drafts = drafts_along(text, fragments + text[300:])
    misses = [len(draft) for draft in drafts[3:300:5]]
    assert misses[0] and not any(misses[-30:])
    assert len(drafts[350]) > 4


def test_fuller_steps_get_fewer_drafts():
    text = ids(100)
    counts = [len(drafts_along(text, text[:10], step_tokens=tokens)[-1]) for tokens in (1, 8, 30)]
    assert counts[0] > counts[1] > counts[2]


@pytest.mark.parametrize("seed", range(10))
def test_lookup_guesses_a_token_that_once_followed_the_last(seed):
    text = random.Random(seed).choices([0, 1, 2, 300, 0xD800, 200_000], k=80)
    lookup = PromptLookup(text[:1])
    for end in range(2, len(text)):
        lookup.add(text[end - 1])
        guesses = [token for token, _ in lookup.guesses(1)]
        followers = {text[place + 1] for place in range(end - 1) if text[place] == text[end - 1]}
        assert bool(guesses) == bool(followers) and set(guesses) <= followers


def test_a_model_that_cannot_draft_is_refused_by_name(small, tmp_path):
    other, decider = random_decoder(tmp_path / "other"), random_decider(tmp_path / "decider")
    write_tokenizer(other, labels=True)
    for source, draft, message in [
        (small, other, "the draft model other has another vocabulary than small"),
        (small, decider, "the draft model decider is a decision model"),
        (decider, small, "decider is a decision model and generates no text"),
    ]:
        with pytest.raises(SettingError, match=message):
            adjudge.load(source, device="cpu", draft=draft)


@pytest.mark.parametrize("setting", [{"speculate": -1}, {"speculate": None}, {"speculate": "4"}, {"draft": 3}])
def test_bad_settings_are_refused(small, setting):
    with pytest.raises(SettingError, match=f"{next(iter(setting))} must be"):
        adjudge.load(small, **setting)
