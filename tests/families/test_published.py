"""Published checkpoints: the answers that Verdict's README prints, and plain questions to the decoders."""

import pytest

import adjudge
from tests.decisions.helpers import choice, noul, score

pytestmark = pytest.mark.verify

REPLY = "Support reply: we refunded your order, sorry for the trouble."
PRINTED = {
    "dinner": (
        "Fridge is empty, it's late, and I'm tired.",
        [
            choice(["order delivery", "cook pasta", "skip dinner"], "What should I do for dinner tonight?"),
            noul("Is it too late to start cooking?"),
        ],
        [{"choice": "skip dinner", "probabilities": [0.0124, 0.0786, 0.909], "confidence": 0.6895}, {"noul": 0.5068}],
        88,
    ),
    "choice": (
        "Fridge is empty, it's late.",
        [choice(["order delivery", "cook pasta"], "Dinner tonight?")],
        [{"choice": "cook pasta", "probabilities": [0.0963, 0.9037]}],
        25,
    ),
    "score": (
        REPLY,
        [score(["terse", "neutral", "warm"], "How polite is this reply?")],
        [{"score": 0.7665, "probabilities": [0.2348, 0.7639, 0.0013]}],
        44,
    ),
    "noul": (REPLY, [noul("The customer got their money back")], [{"noul": 0.9587}], 45),
}


@pytest.fixture(scope="module")
def multilingual():
    try:
        model = adjudge.load("verdict-models/laya-multilingual", device="cpu", decimals=12)
    except adjudge.DownloadError as error:
        pytest.skip(str(error))
    with model:
        yield model


@pytest.mark.parametrize(("state", "questions", "printed", "tokens"), PRINTED.values(), ids=PRINTED)
def test_the_printed_answers_are_reproduced(multilingual, state, questions, printed, tokens):
    result = multilingual.decide(state, dict(enumerate(questions)))
    assert (result.model, result.usage.input_tokens) == ("laya-multilingual", tokens)
    for ours, expected in zip(result.to_dict()["answers"].values(), printed, strict=True):
        ours["probabilities"] = list(ours.get("probabilities", {}).values())
        for field, value in expected.items():
            assert ours[field] == pytest.approx(value, abs=1e-4 + 5e-5), field  # the printed numbers are rounded


@pytest.mark.parametrize(
    "source", ["Mapika/decider-0.8b", "jaredpalmer/kev-0.8b", "Qwen/Qwen3.5-0.8B", "baselabs/joey-1", "vllm-sr/d3-edge"]
)
def test_a_published_decoder_answers_plain_questions(source):
    try:
        model = adjudge.load(source, device="cpu")
    except adjudge.DownloadError as error:
        pytest.skip(str(error))
    questions = {
        "team": choice(["shipping", "billing", "recruiting"], "Which team should reply?"),
        "refund": noul("Does the customer ask for money back?"),
    }
    with model:
        answers = model.decide(
            "I was charged twice for my March invoice. Please refund the second charge.", questions
        ).answers
    assert answers["team"].choice == "billing"
    assert answers["refund"].noul > 0.5
