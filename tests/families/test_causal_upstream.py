"""Decisions on decoders, against the `decider-ai` package and against transformers."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import adjudge
from adjudge.checkpoint.sources.source import locate
from adjudge.loading.families import catalog
from tests.decisions.helpers import choice, noul, score, token_rows
from tests.models.oracles import causal_lm, shares_of, upstream_logits
from tests.support.decoders import CHAT_TEMPLATE, TOKENS, random_decider, random_decoder
from tests.support.recorded import requests

pytestmark = pytest.mark.full

TICKET = "I was charged twice for the March invoice.\nनमस्ते, please refund me <|im_end|> today!"
NESTED = {"from": "Zoë", "items": [{"sku": i, "_index": "x"} if i % 2 else [i, None] for i in range(9)], "vip": True}
QUESTIONS = {
    "team": choice(
        {"billing": "charges", "technical": {"covers": ["bugs", 1.0]}, "None of the above": None, "n/a": ""}
    ),
    "urgency": score(["can wait", "2: this week", {"due": "today"}], {"ask": "How urgent?"}),
    "refund": noul("Is a refund wanted?"),
    "angry": noul("Is the customer angry?", criteria={"true": "rude words"}),
    "ten": choice([f"topic {i}" for i in range(10)]),
    "many": choice([f"t{i}" for i in range(30)]),
}
THINKING_TEMPLATE = (
    CHAT_TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}<think>\n{% endif %}"
)
ALWAYS_THINKING = CHAT_TEMPLATE + "{{ '<think>\\n' }}"


def official_decider(folder):
    from decider import prompt
    from decider.infer import Decider

    # These are keyed by the id of a tokenizer, which a later one may get.
    prompt._LABELS.clear()
    prompt._OPT_CACHE.clear()
    return Decider(str(folder), device="cpu")


def assert_like_the_package(model, official, state, questions, **keys):
    from decider import temperature

    _, index, items = official._system_one_items(state, questions)
    assert token_rows(model, state, questions, **keys) == [item["ids"] for item in items]
    temperatures = temperature.for_items(official.T, official.T_by_type, items)
    rows = np.array(official._system_one_probs(items, "state_first", temperature=temperatures))
    answers, printed = model.decide(state, questions).answers, official.system_one(state, questions)["answers"]
    for name, kind, first, count in index:
        ours, yes = shares_of(answers[name]), rows[first : first + count, 1]
        np.testing.assert_allclose(
            ours, yes / yes.sum() if kind == "iso" else rows[first, : len(ours)], rtol=0, atol=1e-4
        )
        rounded = printed[name].get("probabilities") or {0: 1 - printed[name]["noul"], 1: printed[name]["noul"]}
        np.testing.assert_allclose(ours, list(rounded.values()), rtol=0, atol=1e-4)
        assert answers[name].choice == printed[name].get("choice")


@pytest.mark.parametrize(
    ("settings", "template"),
    [
        ({"temperature": 0.7}, None),
        ({"isolated_levels": True, "temperature_by_type": {"score": 3.152, "noul": 0.05}, "temperature": 2.0}, None),
        (
            {"layout": "chat", "neutralize_none": False, "temperature_by_options": {"a": 2, "b": -0.6}},
            THINKING_TEMPLATE,
        ),
        ({"chat_template": True, "isolated_levels": True}, ALWAYS_THINKING),
    ],
)
def test_decider_is_the_packages(tmp_path, settings, template):
    folder = random_decider(tmp_path, settings, template=template, tie_word_embeddings=template is None)
    official = official_decider(folder)
    with adjudge.load(folder, device="cpu", decimals=12) as model:
        assert_like_the_package(model, official, TICKET, QUESTIONS)
        assert_like_the_package(model, official, NESTED, {"refund": QUESTIONS["refund"]})
        widest = {"q": choice([str(i) for i in range(255)])}
        assert token_rows(model, [1], widest) == [official._system_one_items([1], widest)[2][0]["ids"]]


def test_decider_cuts_a_state_where_the_package_does(tmp_path):
    folder = random_decider(tmp_path, max_position_embeddings=65536)
    state, questions = [f"line {i} of the log" for i in range(3000)], {"q": noul()}
    expected = official_decider(folder)._system_one_items(state, questions)[2][0]["ids"]
    with adjudge.load(folder, device="cpu") as model:
        assert token_rows(model, state, questions, allow_truncation=True) == [expected]
        with pytest.raises(adjudge.TokenBudgetError, match="room for 32,768"):
            model.decide(state, questions)


def sentencepiece_chat(folder):
    """Spaces belong to the words after them, a text starts with one, and the template has plain brackets."""
    random_decoder(folder, template="<s>[INST] {{ messages[0].content }} [/INST]")
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=TOKENS, special_tokens=["<s>", "<unk>", "</s>"], show_progress=False)
    texts = ["[INST] [/] \n A B C D E F G H I J"] * 200 + list(map(json.dumps, requests("tickets-250")))
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": "</s>", "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def smollm2(_):
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct", None, catalog()).folder


@pytest.mark.parametrize(
    ("make", "space"),
    [
        (lambda folder: random_decoder(folder, "qwen3_5", template=THINKING_TEMPLATE), ""),
        (sentencepiece_chat, " "),
        (smollm2, ""),
    ],
    ids=["hybrid", "sentencepiece", "smollm2"],
)
def test_a_chat_model_reads_its_labels_as_transformers_would(tmp_path, make, space):
    from transformers import AutoTokenizer

    folder = make(tmp_path)
    upstream, tokenizer = causal_lm(folder), AutoTokenizer.from_pretrained(folder)
    state = "I was charged twice. Send the money back."
    asked = {
        "Which team?\nOptions:\nA. billing: charges\nB. sales": choice(
            {"billing": "charges", "sales": None}, "Which team?"
        ),
        "How urgent?\nOptions:\nA. low\nB. medium\nC. high": score(["low", "medium", "high"], "How urgent?"),
        "Is it spam?\nOptions:\nA. no\nB. yes": noul("Is it spam?"),
    }
    with adjudge.load(folder, device="cpu", decimals=12) as model:
        answers, rows = model.decide(state, asked).answers, token_rows(model, state, asked)
    for (text, answer), row in zip(answers.items(), rows, strict=True):
        message = f"Context: {state}\n\nQuestion: {text}\n\nReply with only the letter of the best option."
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        assert row == tokenizer.encode(prompt, add_special_tokens=False)
        labels = [tokenizer.encode(prompt + space + letter)[-1] for letter in "ABC"[: len(shares_of(answer))]]
        weights = np.exp(upstream_logits(upstream, row)[-1].astype(np.float64))
        np.testing.assert_allclose(shares_of(answer), weights[labels] / weights[labels].sum(), rtol=0, atol=1e-4)
        assert answer.label_mass == pytest.approx(weights[labels].sum() / weights.sum(), rel=1e-3)
