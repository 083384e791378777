"""Merging a LoRA adapter into its base, and keeping the result."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from adjudge import CheckpointError
from adjudge.checkpoint.sources.source import locate
from adjudge.checkpoint.weights import merged
from adjudge.checkpoint.weights.safetensors import open_weights
from tests.checkpoint.adapters import ALPHA, RANK, random_adapter, write_archive
from tests.checkpoint.helpers import NO_DOWNLOAD, WEIGHTS, edit_json, refused
from tests.support.decoders import random_decoder

CONFIG, FACTORS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/adjudge/merged"


@pytest.fixture
def base(tmp_path):
    return random_decoder(tmp_path / "base")


@pytest.fixture
def adapter(tmp_path, base):
    random_adapter(tmp_path / "tuned", base)
    return tmp_path / "tuned"


def folder_of(adapter):
    return locate(adapter, None, NO_DOWNLOAD).folder


def values(folder):
    return {name: tensor.to_float32() for name, tensor in open_weights(folder).tensors.items()}


@pytest.mark.parametrize(
    ("dtype", "prefix", "config", "scales"),
    [
        ("F32", "base_model.model.model.", {}, (ALPHA / RANK,) * 2),
        ("BF16", "base_model.model.", {"use_rslora": True}, (ALPHA / RANK**0.5,) * 2),
        ("F8_E4M3", "base_model.model.model.language_model.", {"alpha_pattern": {"q_proj": 1}}, (2, 1 / RANK)),
    ],
)
def test_the_update_is_added_in_float32_and_rounded_once(tmp_path, dtype, prefix, config, scales):
    base = random_decoder(tmp_path / "base", "qwen3_5", dtype=dtype, shards=2)
    products = random_adapter(tmp_path / "tuned", base, prefix, **config)
    before, after = values(base), values(folder_of(tmp_path / "tuned"))
    assert before.keys() == after.keys() and len(products) == 15
    for name in before.keys() - products.keys():
        np.testing.assert_array_equal(after[name], before[name])
    for name, product in products.items():
        exact = before[name] + scales["q_proj" in name] * product
        np.testing.assert_allclose(after[name], exact, rtol=0 if dtype == "F32" else 2**-11, atol=2e-7)


@pytest.mark.full
def test_an_adapter_saved_by_peft_merges_as_peft_merges_it(tmp_path, base):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    patterns = {
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"layers.1.mlp.up_proj": 3},
        "modules_to_save": ["lm_head"],
    }
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **patterns)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.01
    model.save_pretrained(tmp_path / "tuned")
    found, expected = values(folder_of(tmp_path / "tuned")), model.merge_and_unload().state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor.numpy(), atol=1e-6, rtol=0, err_msg=name)


def test_the_adapters_tokenizer_and_head_go_with_the_bases_config(base, adapter):
    assert (folder_of(adapter) / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    (adapter / "tokenizer.json").write_text("own")
    edit_json(adapter / CONFIG, base_model_name_or_path="/gone", task_type="FEATURE_EXTRACTION")
    write_archive(adapter / "head.pt", {"base": str(base)})
    location = locate(adapter, None, NO_DOWNLOAD)
    assert location.name == "tuned" and (location.folder / "tokenizer.json").read_text() == "own"
    assert {path.name for path in location.folder.iterdir()} >= {"config.json", "head.pt", WEIGHTS}


def test_the_merge_is_kept_and_rebuilt_when_anything_changes(adapter, cache, monkeypatch):
    writes, write = [], merged._write_weights
    monkeypatch.setattr(merged, "_write_weights", lambda *arguments: writes.append(write(*arguments)))
    with ThreadPoolExecutor(3) as pool:
        [folder] = set(pool.map(folder_of, [adapter] * 3))
    good = (folder / WEIGHTS).read_bytes()
    assert (folder_of(adapter), len(writes)) == (folder, 1)
    for damage in (
        lambda: (folder / WEIGHTS).write_bytes(good[:-4]),
        (folder / "tokenizer.json").unlink,
        lambda: (folder / "merged.json").write_bytes(b"\xff"),
        lambda: edit_json(folder / "merged.json", version=0),
    ):
        damage()
        assert (folder_of(adapter) / WEIGHTS).read_bytes() == good
    assert len(writes) == 5
    edit_json(adapter / CONFIG, lora_alpha=100)
    assert (folder_of(adapter) / WEIGHTS).read_bytes() != good
    assert [path for path in cache.iterdir() if path.is_dir()] == [folder]


def test_a_merge_that_fails_leaves_nothing(adapter, cache, monkeypatch):
    factors = load_file(adapter / FACTORS)
    factors[f"base_model.model.{QUERY}.lora_A.weight"][0, 0] = np.nan
    save_file(factors, adapter / FACTORS)
    with refused(CheckpointError, "q_proj", "nan"):
        folder_of(adapter)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    with refused(CheckpointError, "GB free", "XDG_CACHE_HOME"):
        folder_of(adapter)
    assert not any(path.is_dir() for path in cache.iterdir())


@pytest.mark.parametrize(
    ("other", "fragment"),
    [
        ({"hidden_size": 96}, "in the adapter and"),
        ({"num_hidden_layers": 1}, "the base has no 'layers.1."),
        ({"num_hidden_layers": 3}, "no weights for 'layers.2."),
    ],
)
def test_the_wrong_base_gets_one_line(base, adapter, other, fragment):
    random_decoder(base, **other)
    with refused(CheckpointError, "does not fit the base", fragment, "was trained on"):
        folder_of(adapter)


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"task_type": "FEATURE_EXTRACTION"}, "head.pt is missing"),
        ({"use_dora": True}, "sets use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"base_model_name_or_path": "/gone/model"}, "--base"),
        ({"revision": "../x"}, "--base"),
    ],
)
def test_an_adapter_that_cannot_be_merged_says_why(adapter, changes, fragment):
    edit_json(adapter / CONFIG, **changes)
    with refused(CheckpointError, fragment):
        folder_of(adapter)


def test_an_adapter_cannot_be_its_own_base(adapter):
    (adapter / CONFIG).write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": str(adapter)}))
    with refused(CheckpointError, "cannot be an adapter's base"):
        folder_of(adapter)
