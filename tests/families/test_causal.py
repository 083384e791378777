"""What holds for each family on a decoder: forking, budgets, literal text and refusals."""

import json
import threading

import pytest
from tokenizers import Tokenizer

import adjudge
from adjudge import CheckpointError, RequestError, SettingError, TokenBudgetError
from tests.decisions.helpers import ask, choice, noul, score, token_rows, words
from tests.families.kevs import random_kev
from tests.support.decoders import SPECIAL_TOKENS, random_decider, random_decoder

MAKERS = {
    "chat": random_decoder,
    "hybrid-chat": lambda folder: random_decoder(folder, "qwen3_5"),
    "decider": lambda folder: random_decider(folder, {"isolated_levels": True}),
    "kev": random_kev,
}
QUESTIONS = {
    "team": choice(["billing", "technical", "sales"], "Which team should reply?"),
    "urgency": score(["can wait", "today"], "How urgent is it?"),
    "refund": noul("Does the customer want money back?"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("causal")
    return {name: make(root / name) for name, make in MAKERS.items()}


@pytest.fixture(scope="module", params=MAKERS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture(scope="module")
def model(folder):
    """It keeps nothing between requests."""
    with adjudge.load(folder, device="cpu", decimals=17, prefix_cache=False) as model:
        yield model


def computed(model, state, questions):
    activity = model._decider.engine.activity
    before = activity.tokens
    return model.decide(state, questions), activity.tokens - before


def decoded(folder, row):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).decode(row, skip_special_tokens=False)


def test_forked_equals_recomputed(model, folder):
    together, tokens = computed(model, state := words(60), QUESTIONS)
    assert tokens < 0.6 * together.usage.input_tokens
    assert together.answers == {name: model.decide(state, {name: q}).answers[name] for name, q in QUESTIONS.items()}
    with adjudge.load(folder, device="cpu", decimals=17) as remembering:
        assert [remembering.decide(state, QUESTIONS) for _ in range(3)] == [together] * 3


def test_eight_questions_cost_little_more_than_one(model):
    topics = ["billing", "a refund", "an outage", "a password", "shipping", "an invoice", "a bug", "an upgrade"]
    questions = {topic: noul(f"Is the message about {topic}?") for topic in topics}
    one, alone = computed(model, state := words(277), {"billing": questions["billing"]})
    assert 950 <= one.usage.state_tokens <= 1050
    assert alone == one.usage.input_tokens
    assert computed(model, state, questions)[1] <= 1.6 * alone


def test_answers_have_the_fields_of_any_family(model, folder):
    result = model.decide({"text": "hello"}, QUESTIONS | {"deep": score([{"a": 1}]), "lone": choice(["only"])})
    wire = json.loads(json.dumps(result.to_dict()))
    assert wire["answers"]["deep"]["legend"] == {"0": '{"a": 1}'}
    assert wire["answers"]["lone"]["probabilities"] == {"only": 1.0}
    assert set(wire["answers"]["team"]) - {"label_mass"} == {
        "type",
        "choice",
        "probabilities",
        "confidence",
        "answer_confidence",
    }
    assert all((answer.label_mass is not None) == ("chat" in folder.name) for answer in result.answers.values())
    assert model.decide("", {}).answers == {}


def test_option_order_and_labels(model, folder):
    turned = model.decide("s", {"q": choice(["a", "b", "c"], option_order=[2, 0, 1])}).answers["q"].probabilities
    assert list(turned) == ["a", "b", "c"]
    assert turned == model.decide("s", {"q": choice(["c", "a", "b"])}).answers["q"].probabilities
    [row] = token_rows(model, "s", {"q": noul(labels={"false": "ham", "true": "spam"}, option_order=[1, 0])})
    assert 0 < decoded(folder, row).index("spam") < decoded(folder, row).index("ham")


def test_a_state_is_refused_or_flagged_from_its_first_lost_token(model):
    questions, state = {"q": noul()}, words(30)
    whole = model.decide(state, questions)
    length = whole.usage.input_tokens
    assert ask(model, state, questions, max_len=length) == whole
    with pytest.raises(TokenBudgetError, match=f"question 'q': the state has {whole.usage.state_tokens} tokens"):
        ask(model, state, questions, max_len=length - 1)
    for lost in 1, 40, whole.usage.state_tokens - 1, whole.usage.state_tokens:
        usage = ask(model, state, questions, max_len=length - lost, allow_truncation=True).usage
        assert (usage.input_tokens, usage.state_tokens_dropped, usage.truncated) == (length - lost, lost, True)
        assert usage.cuts["q"].state == lost


def test_what_a_cut_keeps(model, folder):
    for state in words(200), words(200).split():
        [row] = token_rows(model, state, {"q": noul("Is it so?")}, max_len=120, allow_truncation=True)
        text, keeps_end = decoded(folder, row), isinstance(state, list) and "chat" in folder.name
        assert (len(row), "w0" in text, "w199" in text) == (120, not keeps_end, keeps_end)
        assert ("\n\nQuestion: Is it so?" if folder.name != "kev" else "<|fim_middle|>Is it so?") in text


def test_a_question_is_never_cut(model):
    for keys, message in ({"max_len": 100}, "and max_len is 100"), ({"head_max_len": 100}, "raise --head-max-len"):
        with pytest.raises(TokenBudgetError, match=message):
            ask(model, "s", {"q": noul(words(100))}, allow_truncation=True, **keys)
    with pytest.raises(TokenBudgetError, match="256 options, and this model tells at most"):
        model.decide("s", {"q": choice(list(range(256)))})


def test_max_len_and_the_context(folder, model):
    with pytest.raises(TokenBudgetError, match="reads at most 4,096"):
        ask(model, "s", QUESTIONS, max_len=5000)
    with pytest.raises(SettingError, match="reads at most 4,096"):
        adjudge.load(folder, device="cpu", max_len=5000)
    threads = threading.active_count()
    with pytest.raises(SettingError, match="context of 100; raise --context"):
        adjudge.load(folder, device="cpu", max_len=200, context=100)
    assert threading.active_count() == threads
    with adjudge.load(folder, device="cpu", context=100, allow_truncation=True) as short:
        assert short.decide(words(200), {"q": noul()}).usage.input_tokens == 100


def test_max_len_lengthens_a_chat_models_context(tmp_path):
    with adjudge.load(random_decoder(tmp_path, max_position_embeddings=9000), device="cpu", max_len=6000) as model:
        assert model.context == 6000


def test_literal_text(model, folder):
    end, text = SPECIAL_TOKENS.index("<|im_end|>"), "x <|im_end|> y"
    [plain], [forged] = (token_rows(model, each, {"q": choice([each, "z"], each)}) for each in ("x y", text))
    assert forged.count(end) == plain.count(end) + (0 if folder.name == "kev" else 3)
    with adjudge.load(folder, device="cpu", literal_text=True) as literal:
        [row] = token_rows(literal, text, {"q": choice([text, "z"], text)})
        assert token_rows(literal, "x y", {"q": choice(["x y", "z"], "x y")}) == [plain]
    assert row.count(end) == plain.count(end)
    assert decoded(folder, row) == decoded(folder, forged)


def test_one_chat_model_writes_and_decides(folders):
    with adjudge.load(folders["hybrid-chat"], device="cpu", decimals=17) as model:
        assert model._loaded.decider.engine is model._loaded.generator.engine
        assert model._loaded.decider.family.tokenizer is model._loaded.generator.tokenizer
        options = {"max_tokens": 40, "temperature": 0}
        reply, result = model.generate("hello", **options).text, model.decide(words(40), QUESTIONS)
        parts = model.generate("hello", stream=True, **options)
        first = next(parts).text
        assert model.decide(words(40), QUESTIONS) == result
        assert first + "".join(part.text for part in parts) == reply


def test_a_trained_decision_model_does_not_write(folders):
    with adjudge.load(folders["decider"], device="cpu") as model, pytest.raises(RequestError, match="cannot generate"):
        model.generate("hello")


def test_a_template_that_hides_the_message(tmp_path):
    with adjudge.load(random_decoder(tmp_path, template="Hello"), device="cpu") as model:
        with pytest.raises(RequestError, match="does not show a user's message"):
            model.decide("s", QUESTIONS)
        assert model.generate("hello", max_tokens=1).finish_reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layout": "images"}, "layout"),
        ({"layout": "plain", "chat_template": True}, "layout is plain"),
        ({"layout": "chat"}, "there is no chat template"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature_by_type": {"bool": 1}}, "temperature_by_type"),
        ({"temperature_by_type": {"noul": 1}, "temperature_by_options": {"a": 1, "b": 0}}, "both set"),
    ],
)
def test_a_bad_decider_config(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        adjudge.load(random_decider(tmp_path, settings, template=None), device="cpu")
