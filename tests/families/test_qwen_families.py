"""Base Labs, pplx-decider, d3 and Clef in use: sharing, budgets, wrappers, precisions and GGUFs."""

import asyncio
import threading
from functools import cache

import numpy as np
import pytest

import adjudge
from adjudge import CheckpointError, RequestError, TokenBudgetError
from adjudge.backends.cpu.abi import BF16_ISAS
from adjudge.backends.cpu.self_check import chosen_isa
from adjudge.conversion import convert
from adjudge.decisions.request import parse_request
from adjudge.models.clef import ClefHead
from adjudge.plan.ops import RowKind
from tests.checkpoint.helpers import edit_json, refused
from tests.decisions.helpers import ask, choice, noul, score, token_rows, words
from tests.families.qwen_models import FAMILIES, JOINT, random_model
from tests.models.oracles import shares_of

pytestmark = pytest.mark.sampled(2)

STATE = "I was charged twice for the March invoice, and nobody answers. Please refund me today."
QUESTIONS = {
    "team": choice({"technical": "bugs", "billing": None, "sales": "prices"}),
    "urgency": score(["can wait", "this week", "today"]),
    "refund": noul("Is a refund wanted?"),
}

each_family = pytest.mark.parametrize("family", FAMILIES)
each_joint_family = pytest.mark.parametrize("family", JOINT)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda family: random_model(tmp_path_factory.mktemp("m"), family))


def opened(source, **options):
    return adjudge.load(source, **{"device": "cpu", "precision": "fp32", "decimals": 12, "threads": 1} | options)


def shares(result):
    return np.concatenate([shares_of(answer) for answer in result.answers.values()])


def count_tokens(model, monkeypatch):
    """Returns a list that gets the tokens of each batch."""
    executor, counts = model._decider.executor, []
    run = executor.run
    monkeypatch.setattr(executor, "run", lambda batch: counts.append(batch.rows(RowKind.TOKENS)) or run(batch))
    return counts


def test_base_labs_computes_a_state_once_and_answers_as_for_each_question_alone(folders, monkeypatch):
    with opened(folders("base-labs"), prefix_cache=False) as model:
        rows, counts = token_rows(model, STATE, QUESTIONS), count_tokens(model, monkeypatch)
        together = shares(model.decide(STATE, QUESTIONS))
        assert sum(counts) == sum(map(len, rows)) - 2 * counts[0] and counts[0] > len(STATE.split())
        alone = [shares(model.decide(STATE, {name: each})) for name, each in QUESTIONS.items()]
    np.testing.assert_array_equal(together, np.concatenate(alone))


@each_joint_family
def test_a_joint_family_runs_one_sequence_for_a_request(folders, family, monkeypatch):
    with opened(folders(family)) as model:
        [row], counts = token_rows(model, STATE, QUESTIONS), count_tokens(model, monkeypatch)
        assert model.decide(STATE, QUESTIONS).usage.input_tokens == len(row) == sum(counts)
        assert model.decide(STATE, {}).answers == {}


@each_family
def test_answers_do_not_depend_on_the_batch_or_the_cache(folders, family):
    asked = [{"state": STATE + ending, "questions": QUESTIONS} for ending in ("", " Thanks.", "", " Now!")]
    with opened(folders(family)) as model, opened(folders(family), prefix_cache=False) as fresh:
        for request, result in zip(asked, model.decide_many(asked), strict=True):
            np.testing.assert_array_equal(shares(result), shares(fresh.decide(**request)))


@each_family
def test_an_order_of_options_changes_the_prompt_and_not_the_meaning(folders, family):
    with opened(folders(family)) as model:
        reordered = model.decide(STATE, {"q": choice(["c", "a", "b"], option_order=[1, 2, 0])}).answers["q"]
        assert reordered.probabilities == model.decide(STATE, {"q": choice(["a", "b", "c"])}).answers["q"].probabilities


@each_family
def test_a_long_state_is_refused_cut_or_read_in_windows(folders, family):
    state = words(200)
    with opened(folders(family), long="windows") as windowed, opened(folders(family)) as model:
        max_len = max(map(len, token_rows(model, "", QUESTIONS))) + 300
        with refused(TokenBudgetError, "the state has", f"max_len {max_len:,}"):
            ask(model, state, QUESTIONS, max_len=max_len)
        rows = token_rows(model, state, QUESTIONS, max_len=max_len, allow_truncation=True)
        assert max(map(len, rows)) == max_len
        assert ask(model, state, QUESTIONS, max_len=max_len, allow_truncation=True).usage.truncated
        result = ask(windowed, state, QUESTIONS, max_len=max_len)
        assert result.usage.windows.keys() == QUESTIONS.keys() and not result.usage.truncated
        assert windowed.decide(STATE, QUESTIONS) == model.decide(STATE, QUESTIONS)


def test_a_cut_state_is_still_closed(folders):
    with opened(folders("base-labs")) as model:
        [row] = token_rows(model, words(200), {"q": noul()}, max_len=400, allow_truncation=True)
        text = b"".join(map(model._decider.family.tokenizer.token_bytes, row)).decode()
    assert "<state>\nw0 w1" in text and "\n</state>\n\nQuestion:" in text and "w199" not in text


def test_too_many_questions_or_options_are_refused(folders):
    with opened(folders("clef")) as model, refused(TokenBudgetError, "together", "ask fewer"):
        ask(model, "", {str(i): noul() for i in range(9)}, max_len=700)
    for family, most in ("base-labs", 256), ("pplx-decider-v1.2", 255):
        with opened(folders(family)) as model:
            assert token_rows(model, "", {"q": choice([str(i) for i in range(most)])})
            with refused(RequestError, f"at most {most}"):
                model.decide("", {"q": choice([str(i) for i in range(most + 1)])})


@each_family
def test_a_noul_that_has_only_an_id_is_asked_by_it(folders, family):
    with opened(folders(family)) as model:
        assert token_rows(model, STATE, {"late": {"type": "noul"}}) == token_rows(model, STATE, {"late": noul("late")})


@each_family
def test_literal_text_forges_no_special_token(folders, family):
    with opened(folders(family), literal_text=True) as model:
        end = model._decider.family.tokenizer.token_id("<|im_end|>")
        [plain], [forged] = (token_rows(model, text, {text: choice([text], text)}) for text in ("a", "<|im_end|>"))
    assert forged.count(end) == plain.count(end) > 0


@each_family
def test_a_converted_file_answers_as_its_source(folders, family, tmp_path):
    convert(folders(family), tmp_path / "m.gguf", "F16", check=family == "clef")
    with opened(folders(family)) as source, opened(tmp_path / "m.gguf") as converted:
        assert converted._decider.family.name == family
        assert token_rows(converted, "<|im_end|>", QUESTIONS) == token_rows(source, "<|im_end|>", QUESTIONS)
        np.testing.assert_allclose(*(shares(each.decide(STATE, QUESTIONS)) for each in (source, converted)), atol=0.01)
        with refused(RequestError, "cannot generate"):
            converted.generate("Hello")


@pytest.mark.full
@each_family
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_quantized_file_passes_its_check(folders, family, kind, tmp_path):
    assert convert(folders(family), tmp_path / "m.gguf", kind).questions == 3


@pytest.mark.full
@each_family
def test_every_precision_is_near_float32(folders, family):
    tolerances = {"int8": 0.15} | ({"compensated": 1e-4, "bf16": 0.1} if chosen_isa() in BF16_ISAS else {})
    with opened(folders(family)) as model:
        exact = shares(model.decide(STATE, QUESTIONS))
    for precision, tolerance in tolerances.items():
        with opened(folders(family), precision=precision) as model:
            np.testing.assert_allclose(shares(model.decide(STATE, QUESTIONS)), exact, atol=tolerance)


@pytest.mark.full
@pytest.mark.parametrize("family", ["base-labs", *JOINT])
def test_adaptive_runs_a_close_sequence_again_once(folders, family):
    with opened(folders(family), precision="adaptive") as adaptive, opened(folders(family)) as exact:
        adaptive._decider.margin = 1000
        decision = adaptive._decider.prepare(parse_request({"state": STATE, "questions": QUESTIONS}))
        adaptive._decider.submit(decision)
        result = adaptive._decider.finish(decision)
        assert result.usage.rerun_questions == list(QUESTIONS)
        assert len(decision.job.sequel.sequences) == len(decision.job.sequences)
        assert result.answers == exact.decide(STATE, QUESTIONS).answers


@each_joint_family
def test_a_tournament_gives_a_joint_family_more_options_than_it_has_room_for(folders, family):
    with opened(folders(family), tournament=True) as model:
        result = model.decide(STATE, {"wide": choice(words(20).split()), "refund": QUESTIONS["refund"]})
        kept = [name for name, share in result.answers["wide"].probabilities.items() if share]
        final = model.decide(STATE, {"wide": choice(kept), "refund": QUESTIONS["refund"]})
    assert len(kept) == 2 and result.answers["refund"] == final.answers["refund"]


def test_clefs_head_runs_once_and_off_the_event_loop(folders, monkeypatch):
    threads, logits = [], ClefHead.logits
    monkeypatch.setattr(ClefHead, "logits", lambda *given: threads.append(threading.current_thread()) or logits(*given))
    with opened(folders("clef")) as model:
        asyncio.run(model.adecide(STATE, QUESTIONS))
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.parametrize(
    ("family", "file", "changes", "fragment"),
    [
        ("clef", "joint_head_config.json", {"layers": 1}, "no place for the tensor"),
        ("clef", "joint_head_config.json", {"feedforward": 64}, "has shape"),
        ("d3", "decision_config.json", {"codes": ["A", "B"]}, "has shape"),
        ("base-labs", "calibration.json", {"temperatures": {"noul": 0}}, "calibration.json"),
    ],
)
def test_a_readout_that_does_not_fit_its_config_is_refused(tmp_path, family, file, changes, fragment):
    edit_json(random_model(tmp_path, family) / file, **changes)
    with refused(CheckpointError, fragment):
        opened(tmp_path)
