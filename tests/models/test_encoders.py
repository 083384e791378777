"""BERT and its descendants, beside transformers."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import adjudge
from adjudge import CheckpointError
from adjudge.backends import open_executors
from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.sources.layout import needed_files
from adjudge.checkpoint.text.tokenizer_files import open_encoder_tokenizer
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.models.architectures import encoder_architectures
from adjudge.models.blocks import Scope
from adjudge.plan.batch import pack, unpack
from adjudge.plan.trace import Trace
from tests.checkpoint.helpers import TICKET, WEIGHTS, answers, edit_json, edit_weights, refused
from tests.support.encoders import ENCODERS, random_encoder
from tests.support.recorded import TOLERANCE

NLI = ["contradiction", "neutral", "entailment"]
ODD_TEXTS = [
    "",
    " ",
    "Héllo  WORLD\t返金 😀\n",
    "a [PAD] b <pad> [MASK] <mask> c </s> [SEP]",
    "don't ﬁx x² \u200b İ ",
    "y" * 150,
]
RECIPES = [
    *({"model_type": model_type} for model_type in ENCODERS),
    {"model_type": "bert", "num_hidden_layers": 1, "hidden_act": "relu", "layer_norm_eps": 0.01},
    {"model_type": "deberta-v2", "share_att_key": False, "pos_att_type": "c2p", "position_buckets": -1},
    {"model_type": "deberta-v2", "position_biased_input": True, "type_vocab_size": 2, "embedding_size": 32},
    {"model_type": "deberta-v2", "conv_kernel_size": 3, "conv_act": "gelu", "max_relative_positions": 100},
    {"model_type": "deberta-v2", "relative_attention": False, "pos_att_type": None, "position_biased_input": True},
]
PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
]


def open_config(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    return read_config(folder / "config.json", encoder_architectures()[model_type])


def run(plan, sequences, precision="fp32"):
    [executor] = open_executors(plan, "cpu", precision, None, 1)
    try:
        batch = pack(plan, sequences)
        return [matrix for (matrix,) in unpack(plan, batch, executor.run(batch))]
    finally:
        executor.close()


def token_pairs(folder, config, longest):
    """A short pair, one with a pad token in it, and one of the longest length."""
    tokenizer = open_encoder_tokenizer(folder, config.vocab_size)
    second = tokenizer.encode("It is late.")
    room = longest - len(tokenizer.pair((), second)[0])
    texts = ["Refund me.", ODD_TEXTS[3], TICKET["state"] * 40]
    return [tokenizer.pair(tokenizer.encode(text)[:room], second) for text in texts]


def upstream(model, ids, types):
    import torch

    typed = {"token_type_ids": torch.tensor([types])} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), **typed)[0][0].numpy()


@pytest.mark.full
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_logits_and_hidden_states_equal_transformers(tmp_path, recipe):
    from transformers import AutoModel, AutoModelForSequenceClassification

    for labels, loader in (NLI, AutoModelForSequenceClassification), (None, AutoModel):
        folder = random_encoder(tmp_path / loader.__name__, labels=labels, **recipe)
        model, report = loader.from_pretrained(folder, output_loading_info=True)
        assert not report["unexpected_keys"]
        assert all(
            "pooler" in name or "rel_emb" in name or "encoder.LayerNorm" in name for name in report["missing_keys"]
        )
        config, scope = open_config(folder), Scope(Trace(), open_weights(folder))
        plan = config.classifier(scope.weights, 3) if labels else scope.trace.plan(config.hidden_states(scope))
        pairs = token_pairs(folder, config, config.max_tokens)
        for pair, ours in zip(pairs, run(plan, [config.sequence(*pair) for pair in pairs]), strict=True):
            expected = upstream(model, *pair)
            assert np.abs(ours - expected).max() <= TOLERANCE < np.ptp(expected) / 100


@pytest.mark.verify
@pytest.mark.parametrize("repo", PUBLISHED)
def test_published_tokens_and_pooled_states_equal_transformers(repo):
    from transformers import AutoModel, AutoTokenizer

    from adjudge.checkpoint.sources.source import locate
    from adjudge.loading.families import catalog

    folder = locate(repo, None, catalog()).folder
    config, theirs = open_config(folder), AutoTokenizer.from_pretrained(repo)
    tokenizer = open_encoder_tokenizer(folder, config.vocab_size)
    for text in ODD_TEXTS:
        assert list(tokenizer.encode(text, add_special=True)) == theirs(text)["input_ids"]
        expected = theirs(text, "It is late.", return_token_type_ids=True)
        ids, types = tokenizer.pair(tokenizer.encode(text), tokenizer.encode("It is late."))
        assert list(ids) == expected["input_ids"]
        assert getattr(config, "type_vocab_size", 0) < 2 or list(types) == expected["token_type_ids"]

    scope = Scope(Trace(), open_weights(folder))
    for name in [name for name in scope.weights.tensors if "classifier" in name]:
        scope.weights.take(name, *scope.weights.tensors[name].shape)
    plan, model = scope.trace.plan(config.hidden_states(scope)), AutoModel.from_pretrained(repo, dtype="float32")
    pairs = token_pairs(folder, config, min(config.max_tokens, 512))
    for pair, ours in zip(pairs, run(plan, [config.sequence(*pair) for pair in pairs]), strict=True):
        expected = upstream(model, *pair)
        difference = max(np.abs(ours.mean(0) - expected.mean(0)).max(), np.abs(ours[0] - expected[0]).max())
        print(f"{repo}: {len(ours)} tokens, largest difference {difference:.1e}")
        assert difference <= TOLERANCE


@pytest.mark.parametrize("model_type", ENCODERS)
def test_an_nli_model_of_each_architecture_decides_in_each_precision(tmp_path, model_type):
    folder = random_encoder(tmp_path, model_type, NLI)
    state, questions = "The parcel is late, and I want a refund.", TICKET["questions"]

    def shares(precision):
        with adjudge.load(folder, device="cpu", precision=precision, decimals=12) as model:
            result = model.decide(state, questions)
        return np.array([answer.answer_confidence for answer in result.answers.values()])

    expected = shares("fp32")
    for precision, tolerance in ("compensated", TOLERANCE), ("int8", 0.05):
        assert np.abs(shares(precision) - expected).max() <= tolerance


def test_old_tensor_names_and_spare_tensors_change_nothing(tmp_path):
    expected = answers(random_encoder(tmp_path, "bert", NLI, max_position_embeddings=512))
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    tensors = {"bert.embeddings.position_ids": np.arange(512)[None], "cls.predictions.bias": np.ones(3, np.float32)}
    for name, values in load_file(tmp_path / WEIGHTS).items():
        stem, _, _ = name.partition("LayerNorm")
        tensors[stem + old.get(name.removeprefix(stem), "")] = values
    save_file(tensors, tmp_path / WEIGHTS)
    assert answers(tmp_path) == expected
    edit_weights(tmp_path, {"bert.encoder.layer.0.adapter.weight": np.ones(3, np.float32)})
    with refused(CheckpointError, "no place for", "adapter.weight"):
        adjudge.load(tmp_path)


def as_vocabulary(folder, ending="\n"):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes(
        "".join(token + ending for token in sorted(vocabulary, key=vocabulary.get)).encode()
    )
    return len(vocabulary)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_vocab_txt_stands_in_for_tokenizer_json(tmp_path, ending):
    expected = answers(random_encoder(tmp_path, "bert", NLI, max_position_embeddings=512))
    as_vocabulary(tmp_path, ending)
    assert answers(tmp_path) == expected
    assert "vocab.txt" in needed_files([path.name for path in tmp_path.iterdir()], "", ())
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with refused(CheckpointError, "BertJapaneseTokenizer", "tokenizer.json"):
        adjudge.load(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}], ids=str)
def test_a_vocab_txt_gives_the_tokens_of_transformers(tmp_path, settings):
    from transformers import AutoTokenizer

    size = as_vocabulary(random_encoder(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"world": size}))
    ours, theirs = open_encoder_tokenizer(tmp_path, size + 1), AutoTokenizer.from_pretrained(tmp_path)
    for text in ODD_TEXTS:
        assert list(ours.encode(text, add_special=True)) == theirs(text)["input_ids"]


@pytest.mark.verify
@pytest.mark.parametrize(
    ("repo", "names"),
    [
        ("google-bert/bert-base-cased", ["vocab.txt"]),
        ("sentence-transformers/all-mpnet-base-v2", ["vocab.txt"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
    ],
)
def test_published_vocabularies_give_the_tokens_of_transformers(tmp_path, repo, names):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    for name in "config.json", "tokenizer_config.json", *names:
        shutil.copy(hf_hub_download(repo, name), tmp_path / name)
    ours, theirs = open_encoder_tokenizer(tmp_path, 2**20), AutoTokenizer.from_pretrained(repo)
    for text in ODD_TEXTS:
        assert list(ours.pair(ours.encode(text), ours.encode("Late."))[0]) == theirs(text, "Late.")["input_ids"]


@pytest.mark.parametrize(
    ("model_type", "settings", "fragment"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"num_attention_heads": 3}, "attention heads"),
        ("roberta", {"pad_token_id": 300}, "pad_token_id"),
        ("distilbert", {"activation": "mish"}, "activation"),
        ("deberta-v2", {"conv_groups": 2}, "conv_groups"),
        ("deberta-v2", {"position_buckets": 1}, "position_buckets"),
    ],
    ids=str,
)
def test_a_setting_that_does_not_run_is_refused_by_name(tmp_path, model_type, settings, fragment):
    edit_json(random_encoder(tmp_path, model_type, NLI) / "config.json", **settings)
    with refused(CheckpointError, fragment):
        adjudge.load(tmp_path)
