"""Laya from llama.cpp's GGUFs."""

import json

import gguf
import numpy as np
import pytest
from hypothesis import given
from tokenizers import Tokenizer

import adjudge
from adjudge import CheckpointError
from adjudge.checkpoint.location import Location
from adjudge.loading.families import open_family
from tests.checkpoint.gguf_files import rewritten, stored_tensors
from tests.checkpoint.helpers import TICKET, refused
from tests.checkpoint.test_words import TEXTS
from tests.decisions.helpers import metaspace_laya
from tests.support import llama_cpp, recorded
from tests.support.checkpoints import random_laya
from tests.support.laya_gguf import OPTION, TEMPLATE, laya_gguf
from tests.support.properties import examples

EXACT = {"device": "cpu", "allow_truncation": True, "decimals": 17}
TEMPLATE_KEY = "tokenizer.chat_template.systemone"
MANY = {"state": "late " * 600, "questions": {"q": {"type": "choice", "criteria": list("abcdefghijkl")}}}
REQUESTS = [TICKET, MANY]


@pytest.fixture(scope="module")
def file(small, tmp_path_factory):
    return laya_gguf(small, tmp_path_factory.mktemp("gguf") / "Laya-F32.gguf")


def results(source, requests=REQUESTS, precision="fp32", **settings):
    with adjudge.load(source, precision=precision, **EXACT, **settings) as model:
        return [result.to_dict() for result in model.decide_many(requests)]


def probabilities(answered):
    answers = [answer for result in answered for answer in result["answers"].values()]
    return np.concatenate([[each["noul"]] if "noul" in each else [*each["probabilities"].values()] for each in answers])


def assert_same(ours, expected, tolerance=1e-6):
    assert [result["usage"] for result in ours] == [result["usage"] for result in expected]
    np.testing.assert_allclose(probabilities(ours), probabilities(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize("literal_text", [False, True])
def test_it_answers_as_its_folder_does_but_has_no_action(small, file, literal_text):
    requests = [*REQUESTS, {"state": "a [SEP] b [MASK] c", "questions": {"q": {"type": "noul"}}}]
    ours = results(file, requests, literal_text=literal_text)
    assert_same(ours, results(small, requests, literal_text=literal_text))
    assert ours[0]["model"] == "Laya-F32" and not any("action" in each for each in ours[0]["answers"].values())


def test_matrices_of_one_row_may_be_vectors_as_llama_quantize_writes_them(file, tmp_path):
    squeezed = {
        name: (np.squeeze(data, 0), kind)
        for name, (data, kind) in stored_tensors(file).items()
        if data.shape[:-1] == (1,)
    }
    assert squeezed
    assert_same(results(rewritten(file, tmp_path / "m.gguf", tensors=squeezed)), results(file))


def test_a_split_file_with_biases_one_head_layer_and_the_longer_budget(tmp_path):
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), True)
    folder = random_laya(tmp_path / "m", encoder=biases, agent={"head_layers": 1, "max_len": 1024, "head_max_len": 256})
    assert_same(results(laya_gguf(folder, tmp_path / "m.gguf", "F16", split_max_tensors=30)), results(folder))


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0"])
def test_a_rounded_file_runs_as_its_values_do(small, tmp_path, kind):
    file = laya_gguf(small, tmp_path / "m.gguf", kind)
    expected = results(laya_gguf(small, tmp_path / "wide.gguf", kind, widened=True), [TICKET])
    assert_same(results(file, [TICKET]), expected, 1e-4)
    assert_same(results(file, [TICKET], "auto"), expected, 0.1)  # which rounds the activations of quantized weights


@pytest.mark.parametrize(
    ("metadata", "fragment"),
    [
        ({TEMPLATE_KEY: TEMPLATE.replace(OPTION, "{{ o.description or o.key }}")}, "the prompt of Julia-1"),
        ({TEMPLATE_KEY: TEMPLATE.replace("question:", "query:")}, "a prompt (tokenizer.chat_template.systemone)"),
        ({TEMPLATE_KEY: "{% if"}, "of its own"),
        ({TEMPLATE_KEY: None}, "does not say which prompt"),
        ({"modern-bert.decision.type": "julia"}, "its family is 'julia'"),
        ({"modern-bert.decision.type": None}, "the architecture 'modern-bert'"),
        ({"modern-bert.decision.block_count": 6}, "cannot use"),
        ({"modern-bert.decision.block_count": 1}, "does not match"),
        ({"modern-bert.decision.max_head_tokens": "many"}, "max_head_tokens"),
        ({"modern-bert.attention.causal": True}, "bidirectional"),
        ({"modern-bert.rope.scaling.type": "yarn"}, "rope.scaling.type"),
        ({"modern-bert.rope.dimension_count": 8}, "rope.dimension_count"),
        ({"tokenizer.ggml.mask_token_id": None}, "mask_token_id"),
        ({"tokenizer.ggml.pre": "new"}, "splits text as 'new'"),
    ],
)
def test_what_is_not_known_is_refused_by_name(small, tmp_path, metadata, fragment):
    with refused(CheckpointError, "m.gguf", fragment):
        adjudge.load(laya_gguf(small, tmp_path / "m.gguf", "F16", metadata), device="cpu")


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    """llama.cpp's converter's files, with the folder of each."""
    root = tmp_path_factory.mktemp("converted")
    folders = {
        "modern-bert": tiny,
        "mmbert": metaspace_laya(root / "multilingual"),
        "julia": metaspace_laya(root / "julia"),
    }
    (root / "julia/julia_config.json").write_text(json.dumps({"architecture": "JuliaDecisionModel", "head_layers": 2}))
    llama_cpp.convert_all([(folder, root / f"{name}.gguf", "f32") for name, folder in folders.items()], "mmbert")
    return {name: (folder, root / f"{name}.gguf") for name, folder in folders.items()}


@pytest.mark.full
@pytest.mark.parametrize(("name", "count"), [("tickets-250", 30), ("edge-cases", None)])
def test_the_converters_file_gives_the_official_answers(converted, name, count):
    folder, file = converted["modern-bert"]
    difference = recorded.largest_difference(results(file, recorded.requests(name)[:count]), name, folder, acts=False)
    print(f"{name}: largest difference {difference:.1e}")


@pytest.mark.full
def test_the_converters_multilingual_file_answers_as_its_folder_and_julia_is_refused(converted):
    folder, file = converted["mmbert"]
    requests = recorded.requests("edge-cases")
    assert_same(results(file, requests), results(folder, requests))
    with refused(CheckpointError, "Julia-1"):
        adjudge.load(converted["julia"][1], device="cpu")


@pytest.mark.full
@pytest.mark.parametrize("name", ["modern-bert", "mmbert"])
def test_any_text_has_the_tokens_of_the_folders_tokenizer(converted, name):
    folder, file = converted[name]
    laya = open_family(Location(name, file.parent, file))
    library = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    mask = "<mask>" if name == "mmbert" else "[MASK]"

    @examples(300)
    @given(TEXTS)
    def check(text):
        assert list(laya.encode_state(text)) == library.encode(text.replace(mask, " "), add_special_tokens=False).ids

    check()


@pytest.mark.verify
@pytest.mark.parametrize("preset", ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "IQ4_XS", "IQ3_S"])
def test_llama_quantizes_files_run_as_their_values_do(wide_file, tmp_path, preset):
    file = llama_cpp.quantize(wide_file, tmp_path / "m.gguf", preset)
    tensors = stored_tensors(file)
    assert any(kind.name == preset.removesuffix("_M") for _, kind in tensors.values())
    widened = {name: (gguf.dequantize(*stored), None) for name, stored in tensors.items()}
    expected = results(rewritten(file, tmp_path / "wide.gguf", tensors=widened))
    assert_same(results(file), expected, 1e-4)
    # Rounded activations move this random model by 0.01 on average, or by 0.02 without VNNI.
    assert abs(probabilities(results(file, precision="auto")) - probabilities(expected)).mean() < 0.03


@pytest.fixture(scope="module")
def wide_file(tmp_path_factory):
    """Its rows are whole blocks of 256, but for those of one matrix in each layer, as in the published models."""
    root = tmp_path_factory.mktemp("wide")
    folder = random_laya(root / "m", encoder={"hidden_size": 256, "num_attention_heads": 4, "layer_norm_eps": 1e-5})
    return llama_cpp.convert(folder, root / "m.gguf", "f16", split="modern-bert")
