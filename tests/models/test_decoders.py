"""What holds for every decoder without an oracle, and how bad checkpoints are refused."""

import json

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from adjudge.checkpoint.location import Location
from adjudge.errors import CheckpointError
from adjudge.models.architectures import decoder_architectures
from adjudge.models.decoder import check_decoder_config, is_decoder
from adjudge.models.decoders.gguf_names import ROPE_SETTINGS, SETTINGS, gguf_name
from adjudge.models.decoders.rope import RopeConfig
from adjudge.plan.ops import CachedAttention, Linear, RowKind
from tests.models.running import IDS, logits, opened, stepper
from tests.support.decoders import ARCHITECTURES, random_decoder
from tests.support.properties import examples

HOSTILE = [0, -1, 1, 3, 2**24, 2**31, 1e-30, 1e30, 0.5, float("nan"), float("inf"), "x\n", True, [1], [True]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    return {name: random_decoder(root / name, name) for name in ARCHITECTURES}


def edited(folder, target, **changes):
    target.mkdir(exist_ok=True)
    if not (target / "model.safetensors").exists():
        (target / "model.safetensors").hardlink_to(folder / "model.safetensors")
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return target


def as_gguf(folder, path, architecture, metadata=(), tensors=()):
    """A GGUF of a dense model, with the weights as they are. None in `metadata` leaves a key out."""
    values = {
        "embedding_length": 64,
        "block_count": 2,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 50000.0,
    }
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (values | dict(metadata)).items():
        if value is not None:
            kind = gguf.GGUFValueType.INT64 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
    stored = {gguf_name(architecture, name): data for name, data in load_file(folder / "model.safetensors").items()}
    for name, data in (stored | dict(tensors)).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        opened(path)
    assert "\n" not in str(caught.value) and str(path) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_token_by_token_equals_whole_prompt(folders, architecture):
    folder = folders[architecture]
    whole = logits(folder, backend="cpu")
    np.testing.assert_array_equal(logits(folder, cuts=range(1, len(IDS)), backend="cpu"), whole)
    np.testing.assert_allclose(logits(folder, cuts=[1, 2, 17, 18]), whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_chunk_may_select_nothing(folders, architecture, backend):
    executor, step = stepper(opened(folders[architecture]).plan(len(IDS)), backend)
    with executor:
        assert step(IDS[:20], 0, []).shape == (0, 1056)
        found = step(IDS[20:], 20, [3, 24])
    np.testing.assert_allclose(found, logits(folders[architecture])[[23, 44]], rtol=0, atol=1e-4)


def test_plan_is_lean(folders):
    plan = (decoder := opened(folders["qwen3"])).plan(100)
    linears = {op.weight.name: (i, op) for i, op in enumerate(plan.ops) if isinstance(op, Linear)}
    places = [linears[f"model.layers.1.self_attn.{name}_proj.weight"][0] for name in "qkv"]
    assert np.diff(places).tolist() == [1, 1]
    assert [op.query.rows for op in plan.ops if isinstance(op, CachedAttention)] == [RowKind.TOKENS, RowKind.SELECTED]
    assert linears["model.layers.1.mlp.down_proj.weight"][1].out.rows is RowKind.SELECTED
    made = {tensor for op in plan.ops for tensor in op.tensors} - set(decoder.weights.tensors.values())
    assert [tensor.shape for tensor in made] == [(100, 32)]


def test_latent_attention_caches_no_heads(folders):
    attention = next(op for op in opened(folders["deepseek_v3"]).plan(1).ops if isinstance(op, CachedAttention))
    assert (attention.key_heads, attention.key.width, attention.value.width) == (1, 64 + 16, 64)


def test_layers_for_multi_token_prediction_are_left_out(folders, tmp_path):
    deeper = random_decoder(tmp_path / "deeper", "deepseek_v3", num_hidden_layers=3)
    assert (
        opened(edited(deeper, tmp_path / "a", num_hidden_layers=2)).parameters
        == opened(folders["deepseek_v3"]).parameters
    )
    assert "no place for the tensor 'model.layers.2." in refusal(edited(deeper, tmp_path / "b", num_hidden_layers=1))
    counted = {"block_count": 2, "nextn_predict_layers": 1}
    assert opened(as_gguf(folders["qwen3"], tmp_path / "m.gguf", "qwen3", counted)).layers == 1


def test_yarn_lengthens_the_context(folders, tmp_path):
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}
    assert opened(folders["qwen3"]).max_positions == 4096
    assert opened(edited(folders["qwen3"], tmp_path, rope_scaling=scaling)).max_positions == 8192


def test_is_decoder(folders, small, tmp_path):
    assert all(is_decoder(Location("m", folder)) for folder in folders.values())
    assert is_decoder(Location("m", edited(folders["llama"], tmp_path, model_type="gemma3")))
    assert not is_decoder(Location("m", small))
    assert not is_decoder(Location("m", small / "encoder"))


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("llama", {"model_type": "gemma3"}, "architecture 'gemma3', which adjudge does not run; use one of llama,"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "attention must be causal"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "longrope", "long_factor": [1]}}, "'longrope'"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}, "needs a factor"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "llama_4_scaling_beta": 1}}, "llama_4_scaling"),
        ("llama", {"partial_rotary_factor": 0.5}, "cannot rotate 16 of a head's 32"),
        ("llama", {"num_key_value_heads": 3}, "not a multiple"),
        ("llama", {"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "'awq' weights are not supported"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "no sliding_window is in use"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "does not have num_hidden_layers entries"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
    ],
)
def test_a_setting_is_refused_from_the_config_alone(folders, tmp_path, architecture, changes, message):
    folder = edited(folders[architecture], tmp_path, **changes)
    (folder / "model.safetensors").unlink()
    assert message in refusal(folder)
    with pytest.raises(CheckpointError):
        check_decoder_config(folder)


def test_weights_that_do_not_match_the_config(folders, tmp_path):
    assert "has shape [96, 64], not [97, 64]" in refusal(edited(folders["llama"], tmp_path / "a", intermediate_size=97))
    assert "k_norm" in refusal(edited(folders["qwen3"], tmp_path / "b", model_type="llama"))
    tensors = load_file(folders["llama"] / "model.safetensors")
    del tensors["lm_head.weight"]
    (tmp_path / "c").mkdir()
    save_file(tensors, tmp_path / "c/model.safetensors")
    assert "lacks the tensor lm_head.weight" in refusal(edited(folders["llama"], tmp_path / "c"))


def test_gguf_settings_that_the_converter_does_not_write(folders, tmp_path):
    def of(architecture, name, metadata):
        return logits(as_gguf(folders[architecture], tmp_path / f"{name}.gguf", architecture, metadata))

    scaled = logits(edited(folders["qwen3"], tmp_path / "scaled", rope_scaling={"type": "linear", "factor": 2}))
    np.testing.assert_allclose(of("qwen3", "old", {"rope.scale_linear": 2.0}), scaled, atol=1e-6)
    unscaled = {"rope.scaling.type": "none", "rope.scaling.factor": 2.0, "expert_count": 0}
    np.testing.assert_allclose(of("qwen3", "none", unscaled), logits(folders["qwen3"]), atol=1e-6)
    gap = abs(of("llama", "window", {"attention.sliding_window": 10}) - of("llama", "full", {})).max(axis=1)
    assert not gap[:10].any() and gap[10:].all()


@pytest.mark.parametrize(
    ("architecture", "metadata", "message"),
    [
        ("gemma3", {}, "architecture 'gemma3', which adjudge does not run"),
        ("llama", {"expert_count": 8}, "llama models with llama.expert_count are not supported"),
        ("llama", {"final_logit_softcapping": 30.0}, "'llama.final_logit_softcapping' is unknown"),
        ("llama", {"attention.value_length": 16}, "llama.attention.value_length"),
        ("llama", {"attention.causal": False}, "attention must be causal"),
        ("llama", {"attention.head_count": [4, 4]}, "llama.attention.head_count"),
        ("llama", {"embedding_length": None}, "llama.embedding_length"),
        ("llama", {"block_count": 2**40}, "llama.block_count"),
        ("llama", {"rope.scaling.type": "longrope"}, "llama.rope.scaling.type"),
        ("qwen3", {"attention.sliding_window": 8}, "qwen3.attention.sliding_window"),
    ],
)
def test_a_gguf_setting_is_refused_by_its_key(folders, tmp_path, architecture, metadata, message):
    assert message in refusal(as_gguf(folders["llama"], tmp_path / "m.gguf", architecture, metadata))


def test_an_older_deepseek_gguf(tmp_path):
    """It has kv_b_proj whole, and the heads' own sizes in key_length and value_length."""
    folder = random_decoder(tmp_path / "dense", "deepseek_v3", first_k_dense_replace=2)
    metadata = {"attention.key_length": 48, "attention.value_length": 24, "rope.dimension_count": 16}
    metadata |= {"attention.q_lora_rank": 96, "attention.kv_lora_rank": 64, "leading_dense_block_count": 2}
    metadata |= {"expert_count": 12, "expert_feed_forward_length": 32}
    assert "deepseek2.expert_gating_func" in refusal(as_gguf(folder, tmp_path / "v2.gguf", "deepseek2", metadata))
    path = as_gguf(folder, tmp_path / "v3.gguf", "deepseek2", metadata | {"expert_gating_func": 2})
    np.testing.assert_allclose(logits(path), logits(folder), rtol=0, atol=1e-5)


def test_rope_divisors_of_zero(folders, tmp_path):
    zeros = {"rope_freqs.weight": np.zeros(16, np.float32)}
    assert "rope_freqs" in refusal(as_gguf(folders["llama"], tmp_path / "m.gguf", "llama", tensors=zeros))


def loads_or_is_refused(path):
    try:
        plan = opened(path).plan(4)
    except CheckpointError as error:
        assert "\n" not in str(error)
    else:
        assert all(np.isfinite(op.table.data).all() for op in plan.ops if hasattr(op, "table"))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@examples(400)
@given(st.data())
def test_hostile_configs(folders, tmp_path_factory, data):
    architecture, values = data.draw(st.sampled_from(list(ARCHITECTURES))), st.sampled_from([*HOSTILE, None, {}])
    changes = data.draw(
        st.dictionaries(st.sampled_from(decoder_architectures()[architecture].__struct_fields__), values, max_size=2)
    )
    rope = data.draw(st.dictionaries(st.sampled_from(RopeConfig.__struct_fields__), values, max_size=1))
    scaling = {"rope_type": data.draw(st.sampled_from(["linear", "llama3", "yarn"])), "factor": 2} | rope
    target = tmp_path_factory.getbasetemp() / f"hostile-{architecture}"
    loads_or_is_refused(edited(folders[architecture], target, **{"rope_scaling": scaling} | changes))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@examples(300)
@given(
    st.sampled_from([config.gguf_architecture for config in decoder_architectures().values()]),
    st.dictionaries(st.sampled_from([*SETTINGS, *ROPE_SETTINGS]), st.sampled_from([*HOSTILE, None]), max_size=3),
)
def test_hostile_metadata(folders, tmp_path_factory, architecture, metadata):
    needed = {"ssm.inner_size": 128, "ssm.time_step_rank": 4} if "35" in architecture else {"rope.dimension_count": 32}
    path = tmp_path_factory.getbasetemp() / "hostile.gguf"
    path.unlink(missing_ok=True)
    loads_or_is_refused(as_gguf(folders["llama"], path, architecture, needed | metadata))
