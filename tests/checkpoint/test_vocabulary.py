"""Vocabularies from tokenizer.json and from GGUF metadata."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from adjudge import CheckpointError, RequestError
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.source import locate
from adjudge.checkpoint.text.splits import SPLITS
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from adjudge.loading.families import catalog
from tests.checkpoint.gguf_files import write_gguf
from tests.checkpoint.helpers import edit_json, refused
from tests.support import llama_cpp
from tests.support.decoders import PLAIN_ADDED_TOKENS, SPECIAL_TOKENS, TOKENS, write_tokenizer
from tests.support.properties import examples

PIECES = [
    " the",
    "refund",
    "'ll",
    "'S",
    "1234",
    " ",
    "   ",
    " " * 21,
    "\n",
    "\r\n",
    "\t",
    "e\u0301",
    "नमस्ते",
    "你好",
    "🦙",
]
MARKERS = ["<|im_end|>", "<|im_start|>", "<think>", "<|im_"]
HELLO = [{"role": "user", "content": "Hello"}]


def texts(*pieces):
    return st.lists(st.sampled_from([*PIECES, *pieces]) | st.text(max_size=6), max_size=12).map("".join)


def from_file(path):
    return open_tokenizer(Location("model", path.parent, path))


def from_folder(folder):
    return open_tokenizer(Location("model", folder))


def metadata_of(folder):
    """What llama.cpp's converter stores for the test tokenizer, in a model with two padding rows."""
    content = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = [*sorted(content["model"]["vocab"], key=content["model"]["vocab"].get), *PLAIN_ADDED_TOKENS]
    types = [3 if token in SPECIAL_TOKENS else 4 if token in PLAIN_ADDED_TOKENS else 1 for token in tokens]
    merges = [" ".join(pair) for pair in content["model"]["merges"]]
    own = {"model": "gpt2", "pre": "qwen2", "tokens": [*tokens, "[PAD1]", "[PAD2]"], "token_type": [*types, 5, 5]}
    return own | {"merges": merges, "eos_token_id": 2}


def as_gguf(folder, templates=(), **changes):
    metadata = {f"tokenizer.ggml.{k}": v for k, v in (metadata_of(folder) | changes).items() if v is not None}
    return from_file(write_gguf(folder / "model.gguf", metadata | dict(templates), {}))


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path, template=None)
    return tmp_path


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    write_tokenizer(folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json")), (from_folder(folder), as_gguf(folder))


@given(text=texts(*MARKERS))
def test_both_sources_encode_as_the_original_and_their_bytes_give_the_text_back(pair, text):
    original, vocabularies = pair
    expected = original.encode(text).ids
    for vocabulary in vocabularies:
        assert list(vocabulary.encode(text)) == expected
        assert b"".join(map(vocabulary.token_bytes, expected)).decode() == original.decode(expected, False)


def test_both_sources_know_their_special_end_and_padding_tokens(pair):
    for vocabulary in pair[1]:
        assert [token for token in range(TOKENS + 9) if vocabulary.is_special(token)] == list(range(8))
        assert (vocabulary.end_ids, vocabulary.bos_id) == ({0, 2}, None)
        assert (vocabulary.token_id("<think>"), vocabulary.token_id("<thought>")) == (TOKENS - 4, None)
        assert vocabulary.token_bytes(TOKENS) == vocabulary.token_bytes(TOKENS + 500) == b""
        assert {bytes([byte]) for byte in range(256)} <= set(map(vocabulary.token_bytes, range(TOKENS)))
        assert Tokenizer.from_str(vocabulary.to_json()).encode("a <think>").ids == list(vocabulary.encode("a <think>"))
        with refused(RequestError, "lone surrogate"):
            vocabulary.encode("a\ud800")


def test_a_gguf_says_what_is_added_what_ends_a_reply_and_which_templates_it_has(folder):
    templates = {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_template.tool_use": "tools"}
    vocabulary = as_gguf(folder, templates, bos_token_id=1, add_bos_token=True, eot_token_id=4, eom_token_id=99999)
    assert vocabulary.encode("a", add_special=True) == (1, *vocabulary.encode("a"))
    assert (vocabulary.bos_id, vocabulary.end_ids) == (1, {0, 2, 4})
    assert (vocabulary.template.render(HELLO), vocabulary.template.render(HELLO, [{}])) == ("<|im_start|>", "tools")
    plain = as_gguf(folder, bos_token_id=1)
    assert plain.encode("a", add_special=True) == plain.encode("a") and plain.template.is_fallback


def test_ollamas_end_tokens_and_padding(folder):
    types = [*metadata_of(folder)["token_type"][:TOKENS], 4, 4]
    vocabulary = as_gguf(folder, token_type=types, eos_token_ids=[5, 6, 99999])
    assert vocabulary.end_ids == {0, 2, 5, 6}
    assert vocabulary.token_bytes(TOKENS) == b"" and max(vocabulary.encode("[PAD1]")) < TOKENS


@pytest.mark.parametrize(("pre", "stated"), [("gpt-2", True), ("qwen2", False)])
def test_a_gguf_may_say_whether_accents_are_composed(folder, pre, stated):
    vocabulary = as_gguf(folder, pre=pre, **{"normalizer.nfc": stated})
    assert (vocabulary.encode("e\u0301") == vocabulary.encode("\u00e9")) is stated


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"model": "bert"}, "of the kind 'bert'"),
        ({"pre": "novel"}, "splits text as 'novel'"),
        ({"pre": None}, "does not say how to split"),
        ({"tokens": None}, "tokens is not a list"),
        ({"tokens": ["a", "a"], "token_type": None}, "'a' twice"),
        ({"token_type": [1]}, "a number for each token"),
        ({"token_type": "normal"}, "a number for each token"),
        ({"merges": ["z q"]}, "merge 'z q'"),
    ],
)
def test_tokenizer_metadata_that_cannot_be_used_is_refused(folder, changes, fragment):
    with refused(CheckpointError, "model.gguf", fragment):
        as_gguf(folder, **changes)


@pytest.mark.parametrize("name", {split: name for name, split in SPLITS.items()}.values())
def test_no_split_pattern_loses_text(folder, name):
    vocabulary, text = as_gguf(folder, pre=name), "HelloWorld it's 12345 你好かな, नमस्ते!\r\n\n  🦙/\n"
    assert b"".join(map(vocabulary.token_bytes, vocabulary.encode(text))).decode() == text


def test_a_folders_optional_files_give_ends_tokens_and_templates(folder):
    config = folder / "tokenizer_config.json"
    named = [{"name": "default", "template": "{{ bos_token }}"}, {"name": "tool_use", "template": "tools"}]
    late = {str(TOKENS): {"content": "<late>", "special": True}}
    edit_json(config, chat_template=named, bos_token={"content": "<|im_start|>"}, added_tokens_decoder=late)
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": 5}}')
    vocabulary = from_folder(folder)
    assert (vocabulary.template.render(HELLO), vocabulary.template.render(HELLO, [{}])) == ("<|im_start|>", "tools")
    assert (vocabulary.end_ids, vocabulary.encode("<late>"), vocabulary.size) == ({0, 2, 5}, (TOKENS,), TOKENS + 1)

    (folder / "generation_config.json").write_text('{"eos_token_id": [6, 7]}')
    (folder / "chat_template.jinja").write_bytes("\ufefffrom the\r\nfile".encode())
    vocabulary = from_folder(folder)
    assert (vocabulary.end_ids, vocabulary.template.render(HELLO)) == ({0, 2, 6, 7}, "from the\nfile")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tokenizer_json_alone_is_enough(folder, encoding):
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text(encoding="utf-8"), encoding=encoding)
    (folder / "tokenizer_config.json").unlink()
    vocabulary = from_folder(folder)
    assert vocabulary.template.is_fallback and vocabulary.end_ids == {0, 2}


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gpt-2", "starcoder", "deepseek-coder", "mpt"]
)
def test_llama_cpps_vocabularies_give_its_expected_ids(name):
    path = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    outputs = [tuple(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    vocabulary = from_file(path)
    # Qwen's own tokenizer composes accents first, as ours does. llama.cpp leaves that out.
    expected = {text: ids for text, ids in zip(inputs, outputs, strict=True) if unicodedata.is_normalized("NFC", text)}
    assert len(expected) > 40 and {text: vocabulary.encode(text) for text in expected} == expected


@pytest.mark.full
def test_smollm2_from_the_converter_agrees_with_the_original(tmp_path):
    from transformers import AutoTokenizer

    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None, catalog()).folder
    # Not AutoTokenizer: for this model transformers 5 drops the step of tokenizer.json that isolates digits.
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabularies = from_folder(folder), from_file(llama_cpp.convert(folder, tmp_path / "v.gguf", "f16", "--vocab-only"))
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        HELLO, tokenize=False, add_generation_prompt=True
    )
    assert [(each.template.render(HELLO), each.end_ids) for each in vocabularies] == [(prompt, {0, 2})] * 2

    @examples(1000)
    @given(texts(*MARKERS))
    def agree(text):
        assert [list(each.encode(text, add_special=True)) for each in vocabularies] == [original.encode(text).ids] * 2

    agree()


@pytest.mark.full
def test_llama_2s_pieces_agree_with_sentencepiece():
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    from adjudge.checkpoint.weights.gguf import read_gguf

    path = llama_cpp.source() / "models/ggml-vocab-llama-spm.gguf"
    metadata, model = read_gguf(path).metadata, sentencepiece_model_pb2.ModelProto()
    columns = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=float(score), type=int(kind))
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.name, model.normalizer_spec.remove_extra_whitespaces = "identity", False
    original, vocabulary = SentencePieceProcessor(model_proto=model.SerializeToString()), from_file(path)

    @examples(1000)
    @given(texts("====", "....", "aaaaa", "-----"))
    def agree(text):
        ids = vocabulary.encode(text, add_special=True)
        assert list(ids) == original.encode(text, add_bos=True)
        assert b"".join(map(vocabulary.token_bytes, ids[1:])).decode()[1:] == text.replace("\u2581", " ")

    agree()
