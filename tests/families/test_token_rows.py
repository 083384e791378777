"""The tokens that a model reads, for both kinds of tokenizer and both option layouts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import adjudge
from adjudge import TokenBudgetError
from adjudge.decisions.request import parse_request
from adjudge.families.family import State
from adjudge.loading.families import open_encoder
from tests.decisions.helpers import choice, metaspace_laya, noul
from tests.models.oracles import official_agent
from tests.support.checkpoints import random_laya
from tests.support.properties import examples


def prompt_of(family, body):
    """Of a request's only question."""
    request = parse_request(body)
    state = State(family.encode_state(request.state), request.keeps_end)
    return family.prompt(request.questions[0], state, request.budget.over(family.budget))


def tokens_of(folder, state, question, literal_text=False):
    (row,) = prompt_of(open_encoder(folder, literal_text), {"state": state, "questions": {"q": question}}).sequences
    return list(map(Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json")).id_to_token, row.inputs["ids"]))


@pytest.fixture(scope="module")
def metaspace(tmp_path_factory):
    return metaspace_laya(tmp_path_factory.mktemp("metaspace"))


def test_a_metaspace_row_starts_with_the_tokenizers_cls_and_falls_back_to_bytes(metaspace):
    tokens = tokens_of(metaspace, "返\nrefund", choice(["a", "b"], "Why?"))
    expected = "<bos>▁choice▁question:▁Why?<eos><mask>▁a<mask>▁b<eos>▁<0xE8><0xBF><0x94>\n▁refund<eos>"
    assert "".join(tokens) == expected


def test_special_token_text_is_special_but_a_mask_never_adds_a_marker(small):
    tokens = tokens_of(small, "a[SEP]b[MASK]c", choice(["[MASK]", "[CLS]"], "[MASK]"))
    specials = [token for token in tokens if token in ("[CLS]", "[SEP]", "[MASK]")]
    assert specials == ["[CLS]", "[SEP]", "[MASK]", "[MASK]", "[CLS]", "[SEP]", "[SEP]", "[SEP]"]
    assert "".join(tokens).endswith("a[SEP]bĠc[SEP]")


@pytest.mark.parametrize(
    ("checkpoint", "cls", "sep", "mask"),
    [("small", "[CLS]", "[SEP]", "[MASK]"), ("metaspace", "<bos>", "<eos>", "<mask>")],
)
@pytest.mark.parametrize("repeats", [1, 150], ids=["short", "long"])
def test_literal_text_leaves_only_the_rows_own_special_tokens(request, checkpoint, cls, sep, mask, repeats):
    folder, text = request.getfixturevalue(checkpoint), cls + sep + mask
    tokens = tokens_of(folder, text, choice([text, "b"], text), literal_text=True)
    assert [token for token in tokens if token in (cls, sep, mask)] == [cls, sep, mask, mask, sep, sep]
    with adjudge.load(folder, device="cpu", literal_text=True, allow_truncation=True) as model:
        assert model.decide(text * repeats, {"q": noul()}).usage.state_tokens >= 3 * 3 * repeats


PIECES = [
    *("refund", " the", " ticket", "Firefox", " ", "  ", "\n", "\t", "▁", "▁▁", ": ", '"', "\\", "\0", "3.50€", "2024"),
    *(
        "é",
        "e\u0301",
        "返金",
        "возврат",
        "استرداد",
        "👩‍👩‍👧",
        "[MASK]",
        "[SEP]",
        "[MA[MASK]SK]",
        "<mask>",
        "<eos>",
        "<bos>",
    ),
]
SHORT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join) | st.text(max_size=5)
TEXT = SHORT | st.builds(lambda a, b, times: a + f" {b}" * times, SHORT, SHORT, st.sampled_from([5, 20, 60, 600]))
CONTENT = TEXT | st.recursive(
    TEXT | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: (
        st.lists(inner | st.none(), min_size=1, max_size=3) | st.dictionaries(SHORT, inner, min_size=1, max_size=3)
    ),
    max_leaves=4,
)
LABELS = st.lists(SHORT | st.integers(2, 99) | st.booleans() | st.just(0.5), min_size=1, max_size=6, unique_by=str)
MANY_LABELS = st.builds(lambda text, count: [f"{text} {i}" for i in range(count)], SHORT, st.integers(7, 70))


@st.composite
def questions(draw):
    question = {"type": draw(st.sampled_from(["choice", "score", "noul"]))}
    question["instructions"] = draw(CONTENT.filter(lambda content: str(content).strip()))
    if question["type"] == "choice":
        described = LABELS.map(lambda labels: {label: draw(st.none() | CONTENT) for label in labels})
        question["criteria"] = draw(LABELS | MANY_LABELS) if draw(st.booleans()) else draw(described)
    elif question["type"] == "score":
        question["criteria"] = draw(st.lists(CONTENT, min_size=1, max_size=7))
    else:
        question["criteria"] = draw(st.dictionaries(st.sampled_from(["true", "FALSE"]), st.none() | CONTENT))
        if draw(st.booleans()):
            question["labels"] = {"true": f" y{draw(SHORT)}", "false": f"{draw(SHORT)}n "}
    if draw(st.booleans()):
        count = 2 if question["type"] == "noul" else len(question["criteria"])
        question["option_order"] = draw(st.permutations(range(count)))
    return question


BUDGETS = st.fixed_dictionaries({}, optional={"max_len": st.integers(1, 300), "head_max_len": st.integers(1, 300)})


@pytest.fixture(
    scope="module",
    params=["byte-level sequential", "byte-level parallel", "metaspace sequential", "metaspace parallel"],
)
def both(request, tmp_path_factory):
    """Our reader of a checkpoint and the official one."""
    (tokenizer, layout), folder = request.param.split(), tmp_path_factory.mktemp("rows")
    if tokenizer == "metaspace":
        metaspace_laya(folder, option_layout=layout)
    else:
        random_laya(folder, agent={"option_layout": layout})
    return open_encoder(folder), official_agent(folder)


def official_row(agent, state, question, **budgets):
    """None where the official runtime refuses the request, because a marker does not fit."""
    agent._check_question("q", question)
    try:
        return agent._encode_state(state, ["q"], {"q": agent._to_internal(question)}, **budgets)[0]
    except ValueError:
        return None


@pytest.mark.full
@examples(400)
@given(state=CONTENT | st.lists(TEXT), question=questions(), budgets=BUDGETS)
def test_rows_equal_the_official_runtimes(both, state, question, budgets):
    (family, agent), body = both, {"state": state, "questions": {"q": question}, **budgets}
    official = official_row(agent, state, question, **budgets)
    if official is None:
        with pytest.raises(TokenBudgetError):
            prompt_of(family, body | {"allow_truncation": True})
        return
    prompt = prompt_of(family, body | {"allow_truncation": True})
    (row,), length, options = prompt.sequences, len(official["ids"]), official["options"]
    layout = official.get("layout", {"position_ids": list(range(length))})
    expected = {"ids": official["ids"], "types": [official["qtype"]] * length, "positions": layout["position_ids"]}
    expected |= {"groups": layout["option_ids"]} if "option_ids" in layout else {}
    assert {name: values.tolist() for name, values in row.inputs.items()} == expected
    assert row.selected == (0, *official["markers"])
    assert prompt.cut.state == official["state_stats"]["state_tokens_dropped"]
    assert (prompt.collapsed.distinct if prompt.collapsed else options["options"]) == options["options_distinct"]

    # Whatever is answered without truncation is the row that no budget touches.
    try:
        (strict,) = prompt_of(family, body).sequences
    except TokenBudgetError:
        return
    assert (
        strict.inputs["ids"].tolist() == official_row(agent, state, question, max_len=10**6, head_max_len=10**6)["ids"]
    )
    assert (prompt.cut.state, prompt.cut.instructions, prompt.cut.options) == (0, 0, 0)
