"""A model that adjudge does not run is refused by name, and before its weights are downloaded."""

import json

import pytest

import adjudge
from adjudge import CheckpointError
from adjudge.checkpoint.sources.source import locate
from adjudge.conversion import convert
from tests.checkpoint.adapters import random_adapter
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.helpers import NO_DOWNLOAD, WEIGHTS, edit_json, refused
from tests.checkpoint.mock_hub import files_of
from tests.families.kevs import random_kev
from tests.support.decoders import random_decider, random_decoder

FILES = {
    "readout.json": "Base Labs",
    "decision_config.json": "d3",
    "joint_config.json": "pplx-decider",
    "joint_head_config.json": "Clef",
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
    refused_everywhere(mirror, folder, f"config.json has {key}", "does not run")
    with refused(CheckpointError, key):
        convert(folder, tmp_path / "m.gguf", "F16")


@pytest.mark.parametrize("family", ["nimble", "pplx-decider", "vllm-d3", "clef", "laya", "yet-to-come"])
@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 2}], ids=["whole", "split"])
def test_the_family_of_a_gguf_is_named(mirror, tmp_path, family, options):
    (tmp_path / "m").mkdir()
    metadata = {"llama.decision.type": family, "tokenizer.ggml.tokens": ["a long vocabulary" * 20] * 1000}
    write_gguf(tmp_path / "m/m.gguf", metadata, **options)
    refused_everywhere(mirror, tmp_path / "m", f"'{family}'", "Kev")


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
