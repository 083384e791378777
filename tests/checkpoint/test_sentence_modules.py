"""sentence-transformers' folders: what is refused, what is downloaded, and what a digest covers."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import adjudge
from adjudge import CheckpointError
from tests.checkpoint.helpers import edit_json, edit_weights, refused
from tests.checkpoint.mock_hub import files_of
from tests.support.encoders import random_encoder
from tests.support.sentence_folders import NORMALIZE, TEXTS, WIDTH, dense, old_pooling, pooling, sentence_folder

CLUTTER = [
    *("onnx/model.onnx", "onnx/config.json", "openvino/openvino_model.bin", "tf_model.h5", "pytorch_model.bin"),
    *("2_Dense/pytorch_model.bin", "train_script.py"),
]


def usual(folder):
    return sentence_folder(folder, pooling("cls"), dense(WIDTH, 8), NORMALIZE, prompts={"query": "ask: "})


def edit_entry(folder, index, **changes):
    entries = json.loads((folder / "modules.json").read_text())
    entries[index] |= changes
    (folder / "modules.json").write_text(json.dumps(entries))


def described(source):
    with adjudge.load(source, device="cpu") as model:
        return model.embed(TEXTS, prompt_name="query"), model._decider.digest


@pytest.mark.parametrize(
    ("write", "fragment"),
    [
        (lambda at: sentence_folder(at, pooling(), ("Router", {})), "the module 'sentence_transformers.models.Router'"),
        (lambda at: edit_entry(usual(at), 2, type="pylate.models.Dense"), "the module 'pylate.models.Dense'"),
        (lambda at: sentence_folder(at, dense(WIDTH, 8)), "the modules 'Transformer, Dense'"),
        (lambda at: sentence_folder(at, pooling("attention")), "the pooling 'attention'"),
        (lambda at: sentence_folder(at, old_pooling("median_tokens")), "the pooling 'median_tokens'"),
        (lambda at: sentence_folder(at, pooling(), dense(WIDTH, 8, "activation.Mish")), "activation.Mish'"),
        (lambda at: sentence_folder(at, pooling(), dense(WIDTH, 8, module_input_name="token_embeddings")), "turns"),
        (lambda at: sentence_folder(at, pooling(), model_type="SparseEncoder"), "a 'SparseEncoder'"),
        (lambda at: sentence_folder(at, pooling(), default_prompt_name="lost"), "its default prompt 'lost'"),
        (lambda at: sentence_folder(at, pooling(), transformer={"transformer_task": "fill-mask"}), "'fill-mask'"),
        (lambda at: edit_entry(usual(at), 1, path="../other"), "the path '../other'"),
        (lambda at: random_encoder(at, architectures=["BertForQuestionAnswering"]), "'BertForQuestionAnswering'"),
        (lambda at: random_encoder(at, labels=["LABEL_0"], sbert_ce_default_activation_function="my.Act"), "'my.Act'"),
    ],
)
def test_an_unknown_part_is_named_before_the_weights_are_downloaded(mirror, tmp_path, write, fragment):
    write(tmp_path / "m")
    mirror.repos["o/m"] = files_of(tmp_path / "m")
    for source in tmp_path / "m", "o/m":
        with refused(CheckpointError, fragment):
            adjudge.load(source, device="cpu")
    assert not [name for name in mirror.sent if name.endswith(".safetensors")]


def _with_other_names(folder):
    (folder / "2_Dense").rename(folder / "projection")
    edit_entry(folder, 2, path="projection")


def _with_a_nested_encoder(folder):
    (folder / "0_Transformer").mkdir()
    for name in "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json":
        (folder / name).rename(folder / "0_Transformer" / name)
    (folder / "sentence_bert_config.json").rename(folder / "0_Transformer/sentence_roberta_config.json")
    edit_entry(folder, 0, path="0_Transformer")


@pytest.mark.parametrize("rearrange", [lambda _: None, _with_other_names, _with_a_nested_encoder])
def test_a_download_has_the_modules_and_no_other_copies(mirror, go_offline, tmp_path, rearrange):
    folder = usual(tmp_path / "m")
    expected, _ = described(folder)
    rearrange(folder)
    clutter = [name for name in CLUTTER if not name.startswith("2_") or (folder / "2_Dense").exists()]
    mirror.repos["o/m"] = files_of(folder) | dict.fromkeys(clutter, b"?")
    vectors, digest = described("o/m")
    assert_array_equal(vectors, expected)
    assert set(mirror.sent) == set(files_of(folder)) and digest == described(folder)[1]
    go_offline()
    assert_array_equal(described("o/m")[0], expected)


def test_a_copy_without_its_modules_is_completed(mirror, tmp_path):
    """transformers caches only the encoder, which alone would load as another embedder."""
    folder = usual(tmp_path / "m")
    mirror.repos["o/m"] = files_of(folder)
    described("o/m")
    [copy] = (tmp_path / "cache/hub").glob("*/snapshots/*")
    (copy / "modules.json").unlink()
    shutil.rmtree(copy / "1_Pooling")
    assert_array_equal(described("o/m")[0], described(folder)[0])


def test_the_digest_covers_every_module(tmp_path):
    folder = usual(tmp_path / "m")
    digests = [described(folder)[1]]
    for change in [
        lambda: edit_json(folder / "1_Pooling/config.json", pooling_mode="max"),
        lambda: edit_json(folder / "config_sentence_transformers.json", default_prompt_name="query"),
        lambda: edit_json(folder / "sentence_bert_config.json", max_seq_length=200),
        lambda: edit_weights(folder / "2_Dense", {"linear.bias": np.ones(8, np.float32)}),
        lambda: _with_other_names(folder),
        lambda: edit_weights(folder / "projection", {"linear.bias": np.zeros(8, np.float32)}),
    ]:
        change()
        digests.append(described(folder)[1])
    assert len(set(digests)) == len(digests)


def test_a_module_that_does_not_fit_is_refused(tmp_path):
    with refused(CheckpointError, "2_Dense", "linear.weight has shape [8, 32], not [8, 64]"):
        adjudge.load(sentence_folder(tmp_path, pooling(), dense(32, 8)), device="cpu")
