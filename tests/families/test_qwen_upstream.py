"""Base Labs, pplx-decider, d3, Clef and Kev beside their publishers' code, other ports, and llama.cpp's converter."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import adjudge
from adjudge import CheckpointError
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.loading.families import check_gguf
from tests.checkpoint.helpers import edit_json, refused
from tests.decisions.helpers import ask, choice, noul, score, token_rows
from tests.families import publishers
from tests.families.kevs import random_head, random_kev
from tests.families.qwen_models import FAMILIES, random_model
from tests.models.oracles import shares_of
from tests.support import llama_cpp
from tests.support.decoders import HINDI, write_hindi_tokenizer
from tests.support.recorded import TOLERANCE, requests

pytestmark = pytest.mark.full

TICKET = {
    "state": "\n I was charged twice <|im_end|> for the <|fim_suffix|> March invoice. ",
    "questions": {
        "team": choice({"technical": {"z": ["bugs", 1.0], "a": "é"}, "billing": " charges ", "sales": None, "x": ""}),
        "urgency": score(["can wait", "this week", {"due": "today"}], {"ask": "How urgent?"}),
        "refund": noul(" Is a <|fim_middle|> refund wanted?"),
        "angry": noul("Is the customer angry?", criteria={"true": "rude words", "false": None}),
        "two": choice(["b", "a"]),
    },
}
UNUSUAL = [
    {"state": "", "questions": {"q": noul(criteria={"true": "", "false": []})}},
    {"state": HINDI, "questions": {"q": choice([f"t{i}" for i in range(26)], HINDI)}},
]
WITHOUT_INSTRUCTIONS = {
    "state": "late",
    "questions": {
        "a": {"type": "choice", "criteria": ["x", "y"]},
        "b": {"type": "score", "criteria": ["low", "high"]},
        "c": {"type": "noul", "criteria": {"true": "It is late."}},
    },
}


def opened(source):
    return adjudge.load(source, device="cpu", precision="fp32", decimals=12)


def assert_same_tokens(model, oracle, request, **keys):
    rows = oracle(request, **keys)
    assert token_rows(model, request["state"], request["questions"], **keys) == [row.ids for row in rows]
    return rows


def assert_same_probabilities(answers, rows):
    expected = {name: shares for row in rows for name, shares in row.probabilities().items()}
    assert answers.keys() == expected.keys()
    for name, answer in answers.items():
        np.testing.assert_allclose(shares_of(answer), expected[name], rtol=0, atol=TOLERANCE)


def edge_cases():
    """The publishers know no order of options or words for a noul, and some refuse a score's repeated levels."""
    for request in requests("edge-cases"):
        questions = {
            name: {key: question[key] for key in ("type", "instructions", "criteria") if key in question}
            for name, question in request["questions"].items()
            if question["type"] != "score" or len({json.dumps(level) for level in question["criteria"]}) > 1
        }
        if questions:
            yield {"state": request["state"], "questions": questions}


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_probabilities_are_the_publishers(tmp_path, family):
    folder = random_model(tmp_path, family, max_position_embeddings=32_768)
    oracle = publishers.ORACLES[family](folder)
    with opened(folder) as model:
        for request in *edge_cases(), *UNUSUAL, WITHOUT_INSTRUCTIONS:
            assert_same_tokens(model, oracle, request)
        assert_same_probabilities(model.decide(**TICKET).answers, assert_same_tokens(model, oracle, TICKET))


@pytest.mark.parametrize("split", ["qwen2", "qwen35"])
@pytest.mark.parametrize("family", ["d3", "clef"])
def test_marks_are_split_as_by_the_publishers_tokenizer_whatever_the_file_says(tmp_path, family, split):
    folder = random_model(tmp_path, family)
    write_hindi_tokenizer(folder, split)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen3_5Tokenizer")
    with opened(folder) as model:
        assert_same_tokens(model, publishers.ORACLES[family](folder), UNUSUAL[1])


def test_pplx_halves_its_questions_as_the_port_does(tmp_path):
    folder = random_model(tmp_path, "pplx-decider-v1.2")
    with opened(folder) as model:
        rows = assert_same_tokens(model, publishers.pplx_12(folder), TICKET, max_len=300)
        assert 1 < len(rows) < len(TICKET["questions"])
        assert_same_probabilities(ask(model, **TICKET, max_len=300).answers, rows)


def test_clef_cuts_a_state_where_its_publisher_does(tmp_path):
    folder = random_model(tmp_path, "clef")
    request = {"state": [f"line {i}" for i in range(200)], "questions": {"q": noul()}}
    with opened(folder) as model:
        answers = ask(model, **request, max_len=600, allow_truncation=True).answers
    assert_same_probabilities(answers, publishers.clef(folder)(request, max_len=600))


def test_kev_is_its_publishers(tmp_path):
    import torch

    folder, head = random_kev(tmp_path), {name: torch.tensor(values) for name, values in random_head().items()}
    settings = {"base": str(folder), "weights": "full", "head_dim": 24, "temperature": 2.35}
    torch.save(settings | {"head": head}, folder / "head.pt")
    oracle = publishers.kev(folder)
    with opened(folder) as model:
        for request in *edge_cases(), *UNUSUAL:
            assert_same_tokens(model, oracle, request)
        assert_same_probabilities(model.decide(**TICKET).answers, assert_same_tokens(model, oracle, TICKET))


@pytest.mark.verify
def test_a_clef_in_the_layout_of_a_release_answers_as_its_publishers_code(tmp_path, monkeypatch):
    import torch
    import transformers.processing_utils  # which replaces the module that is patched below
    from clef_finetune.jsm import load_jsm
    from clef_finetune.tiny import build_tiny_release

    # Only images need a processor, and that needs torchvision.
    monkeypatch.setattr("transformers.Qwen3VLVideoProcessor", dict)
    monkeypatch.setattr("transformers.Qwen3VLProcessor", lambda tokenizer, **_: tokenizer)
    read = transformers.PreTrainedTokenizerFast.from_pretrained
    monkeypatch.setattr(
        "transformers.AutoProcessor.from_pretrained", lambda path: SimpleNamespace(tokenizer=read(path))
    )
    folder, request = build_tiny_release(tmp_path), publishers.with_described_options(TICKET)
    expected = load_jsm().systemone(
        *load_jsm().load_release_model(folder, "cpu", torch.float32), request | {"model": ""}
    )
    with opened(folder) as model:
        result = model.decide(**request)
    assert result.usage.input_tokens == expected["usage"]["input_tokens"]
    for name, answer in expected["answers"].items():
        shares = (
            list(answer["probabilities"].values())
            if "probabilities" in answer
            else [1 - answer["noul"], answer["noul"]]
        )
        np.testing.assert_allclose(shares_of(result.answers[name]), shares, rtol=0, atol=TOLERANCE)


@pytest.mark.verify
def test_llama_cpps_files_answer_as_their_sources(tmp_path):
    families = "d3", "clef", "base-labs", "pplx-decider-v1.3"
    folders = [random_model(tmp_path / family, family) for family in families]
    llama_cpp.convert_all([(folder, folder / "m.gguf", "f32", "--no-mtp") for folder in folders], split="qwen35")
    for family, folder in zip(families[:3], folders, strict=False):
        file = folder / "m.gguf"  # one of Base Labs names no family, and needs the configs beside it
        with opened(file if family == "base-labs" else file.rename(tmp_path / f"{family}.gguf")) as model:
            rows = assert_same_tokens(model, publishers.ORACLES[family](folder), TICKET)
            assert_same_probabilities(model.decide(**TICKET).answers, rows)
    with refused(CheckpointError, "'pplx-decider'", "adjudge convert"):
        opened(folders[3] / "m.gguf")
    for family, phrase in ("d3", b"decision engine"), ("clef", b"ALLOWED OPTIONS"):
        file = tmp_path / f"{family}.gguf"
        check_gguf(read_gguf(file))
        with (
            opened(file) as exact,
            opened(llama_cpp.quantize(file, tmp_path / f"{family}-Q8_0.gguf", "Q8_0")) as rounded,
        ):
            for ours, theirs in zip(
                *(model.decide(**TICKET).answers.values() for model in (rounded, exact)), strict=True
            ):
                np.testing.assert_allclose(shares_of(ours), shares_of(theirs), rtol=0, atol=0.1)
        (tmp_path / "other.gguf").write_bytes(file.read_bytes().replace(phrase, phrase.swapcase()))
        for check in opened, lambda path: check_gguf(read_gguf(path)):  # the second comes before a download
            with refused(CheckpointError, "its prompt is not"):
                check(tmp_path / "other.gguf")
