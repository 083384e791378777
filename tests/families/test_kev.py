"""Kev against its published formulas, and what is said about its files when they are wrong."""

import json
import os
import re

import gguf
import numpy as np
import pytest

import adjudge
from adjudge import CheckpointError, RequestError
from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.conversion import convert
from tests.checkpoint.adapters import ALPHA, RANK, write_archive
from tests.checkpoint.gguf_files import rewritten
from tests.checkpoint.helpers import edit_json
from tests.decisions.helpers import choice, noul, score, token_rows
from tests.families.kevs import TEMPERATURE, kev_adapter, random_head, random_kev, write_head
from tests.models.oracles import causal_lm, shares_of
from tests.support import llama_cpp
from tests.support.decoders import HINDI, random_decoder, write_hindi_tokenizer

STATE = {
    "from": "Zoë <|box_end|>",
    "vip": True,
    "fee": 1.0,
    "note": None,
    "order": {"items": ["a", {"b": 1, "c": [2]}]},
}
STATE_TEXT = (
    "from: Zoë <¦box_end¦>\nvip: True\nfee: 1.0\nnote: \norder:\n  items:\n    - a\n    - b: 1\n      c:\n        - 2"
)
# Each question, with its instructions and options as the model reads them.
ASKED = {
    "team": (
        choice({"billing": "charges", "tech": ["bugs", "outages"], "x": None}),
        "Which?",
        ["billing: charges", "tech: - bugs\n- outages", "x"],
    ),
    "urgency": (
        score(["can wait", {"due": "today"}], {"ask": "How urgent?"}),
        "ask: How urgent?",
        ["can wait", "due: today"],
    ),
    "refund": (noul("<|fim_suffix|>?", criteria={"true": "money back"}), "<¦fim_suffix¦>?", ["no", "yes: money back"]),
}
QUESTIONS = {name: question for name, (question, _, _) in ASKED.items()}


@pytest.fixture
def real_cache():
    return cache_root().parent


@pytest.fixture(autouse=True)
def own_cache(real_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def adapter(tmp_path):
    kev_adapter(tmp_path / "kev", random_decoder(tmp_path / "base", "qwen3_5"))
    return tmp_path / "kev"


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        adjudge.load(folder, device="cpu")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_the_published_formulas(tmp_path, dtype):
    import torch
    from transformers import AutoTokenizer

    base, folder = random_decoder(tmp_path / "base", "qwen3_5", dtype=dtype), tmp_path / "kev"
    upstream = causal_lm(base)
    for name, product in kev_adapter(folder, base).items():
        merged = upstream.get_parameter(name).add_(torch.tensor(ALPHA / RANK * product))
        merged.copy_(merged if dtype == "F32" else merged.half())  # merged in float32, and rounded once
    head = torch.nn.ModuleDict({side: torch.nn.Linear(64, 256) for side in "qk"}).requires_grad_(False)
    head.load_state_dict({name: torch.tensor(values) for name, values in random_head(size=256).items()})
    saved = {"base": str(base), "base_revision": None, "head_dim": 256, "temperature": 2.41, "weights": "lora"}
    torch.save(saved | {"head": head.state_dict()}, folder / "head.pt")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    with adjudge.load(folder, device="cpu", decimals=12) as model:
        answers, rows = model.decide(STATE, QUESTIONS).answers, token_rows(model, STATE, QUESTIONS)
    for (name, (_, instructions, options)), row in zip(ASKED.items(), rows, strict=True):
        boxes = "".join(f"<|box_start|>{option}<|box_end|>" for option in options)
        ids = tokenizer.encode(f"<|fim_prefix|>{STATE_TEXT}<|fim_middle|>{instructions}{boxes}<|fim_suffix|>")
        assert row == ids
        hidden = upstream.model(torch.tensor([ids])).last_hidden_state[0]
        ends = torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<|box_end|>")
        expected = (head["k"](hidden[ends]) @ head["q"](hidden[-1]) / 16 / 2.41).softmax(0).numpy()
        np.testing.assert_allclose(shares_of(answers[name]), expected, rtol=0, atol=1e-4)


def llama_cpp_layout(folder, path, family="kev"):
    """As llama.cpp's converter writes Kev: the head is one classifier, and each type has a temperature."""
    convert(folder, own := path.with_name("own.gguf"), "F16", check=False)
    head = random_head()
    metadata = {key: None for key in read_gguf(own).metadata if key.startswith("adjudge.decision.")}
    metadata |= {"qwen35.decision.type": family, "qwen35.embedding_length_out": 48}
    metadata |= {f"qwen35.decision.temperature.{kind}": TEMPERATURE for kind in ("choice", "score", "noul")}
    tensors = {f"cls.output.{p}": (np.concatenate([head[f"q.{p}"], head[f"k.{p}"]]), None) for p in ("weight", "bias")}
    return rewritten(own, path, metadata, tensors)


def test_both_kinds_of_gguf(tmp_path):
    folder = random_kev(tmp_path / "kev", dtype="F16")
    found = []
    for source in folder, llama_cpp_layout(folder, tmp_path / "theirs.gguf"), tmp_path / "own.gguf":
        with adjudge.load(source, device="cpu", decimals=12) as model:
            found.append(all_shares(model, STATE))
    np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=0, atol=1e-4)


@pytest.mark.full
def test_llama_cpps_converter_on_an_adapter(tmp_path, monkeypatch, real_cache):
    """It merges projections, and takes the base's tokenizer, which splits Hindi otherwise than the adapter's."""
    import torch

    snapshot = tmp_path / "hub/models--owner--base/snapshots" / ("0" * 40)
    base, folder = random_decoder(snapshot, "qwen3_5"), tmp_path / "kev"
    kev_adapter(folder, base)
    write_hindi_tokenizer(base, "qwen35")
    write_hindi_tokenizer(folder, "qwen2")
    head = {name: torch.tensor(values) for name, values in random_head().items()}
    torch.save({"head": head, "head_dim": 24, "temperature": TEMPERATURE}, folder / "head.pt")
    (folder / "training_config.json").write_text(json.dumps({"args": {"head_dim": 24}, "base_revision": "0" * 40}))
    state = STATE | {"text": HINDI}
    with adjudge.load(folder, device="cpu", precision="fp32", decimals=12) as model:
        rows, expected = token_rows(model, state, QUESTIONS), all_shares(model, state)

    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/base")
    with monkeypatch.context() as converter:
        converter.setenv("XDG_CACHE_HOME", str(real_cache))
        converter.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        converter.setenv("HF_HUB_OFFLINE", "1")
        llama_cpp.convert_all([(folder, tmp_path / f"{kind}.gguf", kind) for kind in ("f32", "q8_0")], split="qwen35")
    for kind, tolerance in ("f32", 1e-4), ("q8_0", 0.1):
        assert "blk.0.ssm_beta_alpha.weight" in read_gguf(tmp_path / f"{kind}.gguf").weights
        with adjudge.load(tmp_path / f"{kind}.gguf", device="cpu", precision="fp32", decimals=12) as model:
            assert token_rows(model, state, QUESTIONS) == rows
            np.testing.assert_allclose(all_shares(model, state), expected, rtol=0, atol=tolerance)
            with pytest.raises(RequestError, match="cannot generate"):
                model.generate("Hello")


def all_shares(model, state):
    return np.concatenate([*map(shares_of, model.decide(state, QUESTIONS).answers.values())])


def test_a_gguf_of_another_family_or_version(tmp_path):
    path = llama_cpp_layout(random_kev(tmp_path / "kev"), tmp_path / "m.gguf", "nimble")
    assert "its family is 'nimble'; use a Laya, Kev, decider or chat model" in refusal(path)
    gguf.GGUFReader(own := tmp_path / "own.gguf", "r+").fields["adjudge.decision.version"].parts[-1][0] = 2
    assert "its format has version 2; upgrade adjudge" in refusal(own)


def test_an_adapter_loads_as_a_decision_model(adapter):
    with adjudge.load(adapter, device="cpu") as model:
        assert model.decide(STATE, QUESTIONS).model == "kev"
        assert model._decider.family.name == "kev"


def test_nesting_cannot_multiply_a_text_without_bound(tmp_path):
    state = [0] * 100_000
    for _ in range(60):
        state = [1, state]
    with adjudge.load(random_kev(tmp_path), device="cpu") as model, pytest.raises(RequestError, match="flatten it"):
        model.decide(state, QUESTIONS)


@pytest.mark.parametrize("changes", [{"hidden_size": 32}, {"num_hidden_layers": 2}, {"num_hidden_layers": 8}])
def test_an_adapter_with_the_wrong_base(adapter, changes):
    random_decoder(adapter.parent / "base", "qwen3_5", **changes)
    assert re.search("the adapter .* does not fit the base .*; it was trained on", refusal(adapter))


def test_a_missing_head(adapter, tmp_path):
    for folder in adapter, random_kev(tmp_path / "whole"):
        (folder / "head.pt").unlink()
        assert "head.pt is missing" in refusal(folder)


def test_a_pickle_that_holds_code(adapter, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for folder in adapter, random_kev(tmp_path / "whole"):
        write_archive(folder / "head.pt", {"head": Runs()})
        assert re.search(r"head.pt holds code \('\w+.mkdir'\)", refusal(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("head", "settings", "message"),
    [
        (random_head(hidden=32), {}, "does not fit its base: the head reads 32 values"),
        ({"q.weight": random_head()["q.weight"]}, {}, "no float tensor k.weight"),
        (random_head() | {"k.weight": random_head(size=8)["k.weight"]}, {}, "of the same size"),
        (random_head() | {"norm.bias": np.ones(2, np.float32)}, {}, "not one query layer and one key layer"),
        (random_head() | dict.fromkeys(["q.bias", "k.bias"], np.ones(2, np.float32)), {}, "do not fit each other"),
        (random_head(), {"temperature": -1.0}, "temperature"),
        (random_head(), {"option_isolation": True}, "option_isolation is not supported"),
    ],
)
def test_a_head_that_cannot_be_used(tmp_path, head, settings, message):
    write_head(random_kev(tmp_path), head, **settings)
    assert message in refusal(tmp_path)


def test_a_tokenizer_without_the_markers(tmp_path):
    path = random_kev(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text(encoding="utf-8").replace("fim_middle", "other"), encoding="utf-8")
    assert "lacks the token <|fim_middle|>" in refusal(tmp_path)
