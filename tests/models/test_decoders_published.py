"""GGUFs as other converters lay them out: with fused projections, and as Ollama's blobs."""

import numpy as np
import pytest

import adjudge
from adjudge import CheckpointError
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.conversion import convert
from adjudge.models.decoders.gguf_names import gguf_name
from tests.checkpoint.gguf_files import rewritten, stored_tensors
from tests.checkpoint.helpers import refused
from tests.models.running import logits, opened
from tests.support.decoders import random_decoder

MIXED = ["linear_attention", "full_attention", "linear_attention"]
HYBRID = {"num_hidden_layers": 3, "layer_types": MIXED}
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def plain(root, architecture="qwen3_5", kind="F16"):
    """A folder whose matrices are F16, and its GGUF."""
    folder = random_decoder(root / "model", architecture, dtype="F16", config=HYBRID if "3_5" in architecture else {})
    convert(folder, root / "plain.gguf", kind, check=False)
    return folder, root / "plain.gguf"


def fused(path, kinds=("weight", "bias")):
    """The changes to a file's tensors that join its projections' rows, in llama.cpp's order."""
    tensors, changes = stored_tensors(path), {}
    for layer in range(3):
        for whole, parts in FUSED.items():
            for kind in kinds:
                names = [f"blk.{layer}.{part}.{kind}" for part in parts]
                if names[0] in tensors:
                    joined = np.concatenate([tensors[name][0] for name in names])
                    changes |= dict.fromkeys(names) | {f"blk.{layer}.{whole}.{kind}": (joined, tensors[names[0]][1])}
    assert changes
    return changes


@pytest.mark.parametrize(
    ("architecture", "kind"), [("qwen3_5", "F16"), ("qwen3_5", "Q8_0"), ("qwen3_5", "Q4_0"), ("qwen2", "Q8_0")]
)
def test_fused_projections_are_read_in_place_and_change_no_bit(tmp_path, architecture, kind):
    _, path = plain(tmp_path, architecture, kind)
    joined = rewritten(path, tmp_path / "fused.gguf", tensors=fused(path))
    np.testing.assert_array_equal(logits(joined, backend="cpu"), logits(path, backend="cpu"))
    assert opened(joined).parameters == opened(path).parameters
    assert not any(each.data.flags.writeable for each in opened(joined).weights.tensors.values() if each.data.ndim > 1)


def test_fused_weights_may_have_separate_biases(tmp_path):
    _, path = plain(tmp_path, "qwen2")
    joined = rewritten(path, tmp_path / "fused.gguf", tensors=fused(path, ["weight"]))
    np.testing.assert_array_equal(logits(joined, backend="cpu"), logits(path, backend="cpu"))


def test_fused_projections_in_int8(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    _, path = plain(tmp_path)
    answers = []
    for source in path, rewritten(path, tmp_path / "fused.gguf", tensors=fused(path)):
        with adjudge.load(source, device="cpu", precision="int8", decimals=12) as model:
            answers.append(model.decide("Refund me", {"q": {"type": "noul", "instructions": "Angry?"}}).answers["q"])
    assert answers[0].noul == answers[1].noul


def test_a_fused_tensor_of_another_shape_or_beside_its_parts_is_refused(tmp_path):
    _, path = plain(tmp_path)
    changes, name = fused(path), "blk.0.ssm_beta_alpha.weight"
    with refused(CheckpointError, f"{name} has shape [7, 64], not [8, 64]"):
        opened(rewritten(path, tmp_path / "short.gguf", tensors=changes | {name: (changes[name][0][1:], None)}))
    with refused(CheckpointError, f"no place for the tensor '{name}'"):
        opened(rewritten(path, tmp_path / "both.gguf", tensors={name: changes[name]}))


def as_ollama(path, architecture, metadata=(), tensors=()):
    """With the keys and tensors that Ollama's converter adds, in a file that is named as its blobs are."""
    own = {"attention.head_count_kv": [0, 2, 0], "attention.recurrent_layers": None, "full_attention_interval": None}
    own |= {key: [11, 11, 10] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")}
    own |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
    own |= {"image_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
    own |= {"vision.block_count": 1, "vision.attention.head_count": 2, "vision.image_mean": [0.5] * 3}
    if architecture == "qwen35moe":
        own |= {"feed_forward_length": 0, "norm_top_k_prob": True}
    stored = stored_tensors(path) | dict(tensors)
    for name in [name for name in stored if name.endswith("ssm_dt.bias")]:
        stored |= {name: None, name.removesuffix(".bias"): stored[name]}
    unused = ["v.patch_embed.weight", "v.blk.0.attn_q.weight", "mtp.fc.weight", "mtp.layers.0.attn_q.weight"]
    stored |= dict.fromkeys(unused, (np.ones((2, 2, 4, 4), np.float16), None))
    keys = {f"{architecture}.{key}": value for key, value in (own | dict(metadata)).items()}
    return rewritten(path, path.with_name("sha256-0123"), keys, stored)


@pytest.mark.parametrize(("architecture", "name"), [("qwen3_5", "qwen35"), ("qwen3_5_moe", "qwen35moe")])
def test_ollamas_blob(tmp_path, architecture, name):
    folder, path = plain(tmp_path, architecture)
    blob = as_ollama(path, name)
    np.testing.assert_allclose(logits(blob), logits(folder), rtol=0, atol=1e-4)
    with adjudge.load(blob, device="cpu") as model:
        assert model.generate("Hello", max_tokens=2, temperature=0).prompt_tokens


def test_a_blob_whose_value_heads_keep_transformers_order(tmp_path):
    folder, path = plain(tmp_path)
    tensors = {}
    for name, tensor in open_weights(folder).tensors.items():
        if ".linear_attn." in name:
            values = tensor.to_float32().squeeze()
            tensors[gguf_name("qwen35", name)] = (-np.exp(values) if name.endswith("A_log") else values), None
    blob = as_ollama(path, "qwen35", {"ssm.v_head_reordered": False}, tensors)
    np.testing.assert_allclose(logits(blob), logits(folder), rtol=0, atol=1e-4)


@pytest.mark.parametrize("counts", [[0, 0, 0], [1, 2, 0], [0, 2], [0.5, 2.0, 0.5]])
def test_counts_of_key_heads_that_do_not_fit_are_refused(tmp_path, counts):
    with refused(CheckpointError, "has a setting that adjudge cannot use"):
        opened(as_ollama(plain(tmp_path)[1], "qwen35", {"attention.head_count_kv": counts}))


def test_weights_that_need_rotated_inputs_are_refused(tmp_path):
    _, path = plain(tmp_path, "qwen3")
    with refused(CheckpointError, "Hadamard rotation"):
        opened(rewritten(path, tmp_path / "rotated.gguf", {"prism.hadamard.version": 1}))


@pytest.mark.parametrize(("stated", "gain"), [(0.8782488562869419, 1.0), (1.0, 1.0), (1.3, 1.3), (None, 1.1386294)])
def test_yarns_gain(tmp_path, stated, gain):
    _, path = plain(tmp_path, "qwen3")
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 1024, "yarn_attn_factor": stated}
    scaled = rewritten(path, tmp_path / "yarn.gguf", {f"qwen3.rope.scaling.{k}": v for k, v in scaling.items()})
    assert opened(scaled).config.rope.gain == pytest.approx(gain)
