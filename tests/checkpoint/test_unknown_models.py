"""A model that adjudge does not run is refused by name, and before its weights are downloaded."""

import json

import pytest

import adjudge
from adjudge import CheckpointError
from adjudge.checkpoint.sources.source import locate
from adjudge.conversion import convert
from adjudge.loading.families import catalog
from tests.checkpoint.adapters import random_adapter
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.helpers import NO_DOWNLOAD, WEIGHTS, edit_json, refused
from tests.checkpoint.mock_hub import files_of
from tests.conversion.stored import assert_recorded_answers
from tests.families.kevs import random_kev
from tests.families.qwen_models import FAMILIES, random_model
from tests.support.decoders import random_decider, random_decoder
from tests.support.recorded import DATA

FILES = {
    "schema_config.json": "Nimble",
    "lev_release.json": "Lev",
    "helper/shim.py": "OpenJev",
}
OVERRIDES = {"readout": "slot_lm", "attention": {"full_attention": "block_bidirectional"}}


def refused_everywhere(hub, folder, *fragments):
    """Check the folder, and a repository with its files."""
    hub.repos["o/m"] = files_of(folder)
    for source in folder, "o/m":
        with refused(CheckpointError, *fragments):
            adjudge.load(source, device="cpu")
    assert not [name for name in hub.sent if name.endswith((".safetensors", ".gguf"))]


@pytest.mark.parametrize("form", ["whole", "adapter", "gguf"])
@pytest.mark.parametrize(("name", "family"), FILES.items())
def test_the_file_of_an_unknown_family_is_named(mirror, tmp_path, form, name, family):
    folder = tmp_path / "m"
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("{}")
    if form == "whole":
        random_decoder(folder)
    elif form == "adapter":
        random_adapter(folder, random_decoder(tmp_path / "base"))
    else:
        write_gguf(folder / "m.gguf")
    refused_everywhere(mirror, folder, family, f"it has {name}", "does not run")


@pytest.mark.parametrize("make", [random_decoder, random_decider])
@pytest.mark.parametrize(("key", "value"), [("modeling_overrides", OVERRIDES), ("decision_format", "vllm-sr-decision")])
def test_the_config_of_an_unknown_family_is_named(mirror, tmp_path, make, key, value):
    folder = make(tmp_path / "m", **{key: value})
    refused_everywhere(mirror, folder, f"config.json has {key}")
    with refused(CheckpointError, key):
        convert(folder, tmp_path / "m.gguf", "F16")


@pytest.mark.parametrize("family", ["nimble", "vllm-decision2", "yet-to-come"])
@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 2}], ids=["whole", "split"])
def test_the_family_of_a_gguf_is_named(mirror, tmp_path, family, options):
    (tmp_path / "m").mkdir()
    metadata = {"llama.decision.type": family, "tokenizer.ggml.tokens": ["a long vocabulary" * 20] * 1000}
    write_gguf(tmp_path / "m/m.gguf", metadata, **options)
    refused_everywhere(mirror, tmp_path / "m", f"'{family}'", "Kev")


@pytest.mark.parametrize(
    ("name", "family"),
    [("readout.json", "Base Labs"), ("decision_config.json", "d3"), ("joint_head_config.json", "Clef")],
)
def test_a_gguf_that_has_lost_its_familys_readout_is_no_chat_model(mirror, tmp_path, name, family):
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / name).write_text("{}")
    write_gguf(tmp_path / "m/m.gguf")
    refused_everywhere(mirror, tmp_path / "m", family, f"it has {name}", "adjudge convert")


def test_llama_cpps_pplx_decider_is_refused_for_its_prompt(mirror, tmp_path):
    (tmp_path / "m").mkdir()
    write_gguf(tmp_path / "m/m.gguf", {"llama.decision.type": "pplx-decider"})
    refused_everywhere(mirror, tmp_path / "m", "'pplx-decider'", "before v1.2", "adjudge convert")


@pytest.mark.parametrize(
    ("family", "file", "changes", "named"),
    [
        ("base-labs", "config.json", {"modeling_overrides": OVERRIDES | {"readout": "head"}}, "'head'"),
        ("base-labs", "config.json", {"modeling_overrides": OVERRIDES | {"loops": 2}}, "loops"),
        ("d3", "decision_config.json", {"format_id": "d3-turbo-v1"}, "'d3-turbo-v1'"),
        ("d3", "decision_config.json", {"format_id": None}, "before v1.2"),
        ("d3", "decision_config.json", {"pooling": "mean"}, "'mean'"),
        ("pplx-decider-v1.2", "joint_config.json", {"version": 5}, "version 5"),
        ("pplx-decider-v1.3", "decision_config.json", {"attention_mode": "isolated"}, "'isolated'"),
        ("clef", "joint_head_config.json", {"audio_layers": 2}, "audio_layers"),
    ],
)
def test_an_unknown_layout_of_a_family_that_runs_is_named(mirror, tmp_path, family, file, changes, named):
    folder = random_model(tmp_path / "m", family)
    edit_json(folder / file, **changes)
    refused_everywhere(mirror, folder, named)


def test_a_family_on_another_architecture_is_named(mirror, tmp_path):
    (random_decoder(tmp_path / "m", "qwen3", modeling_overrides=OVERRIDES) / "readout.json").write_text("{}")
    refused_everywhere(mirror, tmp_path / "m", "'qwen3'", "only on Qwen3.5")


def test_an_adapter_that_lacks_the_head_of_its_base_is_no_chat_model(tmp_path):
    random_adapter(tmp_path / "m", random_model(tmp_path / "base", "clef"))
    with refused(CheckpointError, "Clef", "lacks joint_head_config.json"):
        adjudge.load(tmp_path / "m", device="cpu")


def test_a_base_labs_gguf_that_names_no_family_comes_with_its_configs(mirror, tmp_path):
    folder = random_model(tmp_path / "m", "base-labs")
    (folder / WEIGHTS).unlink()
    stored = (DATA / "stored/base-labs-1.gguf").read_bytes()
    (folder / "m.gguf").write_bytes(stored.replace(b"adjudge.decision.", b"another.decision."))
    mirror.repos["o/m"] = files_of(folder)
    with adjudge.load("o/m", device="cpu", precision="fp32", decimals=12) as model:
        assert_recorded_answers(model, DATA / "stored/base-labs-1.answers.json")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_download_has_all_of_a_familys_files(mirror, tmp_path, family):
    folder = random_model(tmp_path / "m", family)
    mirror.repos["o/m"] = files_of(folder)
    assert files_of(locate("o/m", None, catalog()).folder).keys() == files_of(folder).keys()


@pytest.mark.parametrize("make", [random_kev, random_decider])
def test_a_family_that_runs_answers_the_same_whatever_lies_beside_it(mirror, tmp_path, make):
    def answers(source):
        with adjudge.load(source, device="cpu", precision="fp32") as model:
            return model.decide("late", {"late": {"type": "noul"}}).answers

    folder = tmp_path / "m"
    make(folder)
    expected = answers(folder)
    (folder / "decision_config.json").write_text("{}")
    edit_json(folder / "config.json", modeling_overrides=None)
    mirror.repos["o/m"] = files_of(folder)
    assert answers(folder) == answers("o/m") == expected
    (tmp_path / "other").mkdir()
    (tmp_path / "other/readout.json").write_text("{}")
    convert(folder, tmp_path / "other/m.gguf", "F16", check=False)
    mirror.repos["o/gguf"] = files_of(tmp_path / "other")
    assert locate("o/gguf", None, NO_DOWNLOAD).name == locate(tmp_path / "other", None, NO_DOWNLOAD).name == "m"


@pytest.mark.parametrize("weights", [WEIGHTS, "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("gemma3_text", "Gemma3ForCausalLM"),
        ("gpt2", "GPT2LMHeadModel"),
        ("t5", "T5ForConditionalGeneration"),
        ("xlnet", "XLNetForSequenceClassification"),
    ],
)
def test_an_architecture_is_named_before_the_files_that_it_lacks(mirror, tmp_path, kind, head, weights):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(json.dumps({"model_type": kind, "architectures": [head]}))
    for name in weights, "tokenizer.model":
        (tmp_path / "m" / name).write_bytes(b"?")
    refused_everywhere(mirror, tmp_path / "m", f"'{kind.removesuffix('_text')}'", "does not run")
