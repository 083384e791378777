"""The tokens that a model reads from a published GGUF: its BOS, and a decision model's own tokenizer."""

import shutil

import pytest
from tokenizers import Tokenizer, processors

import adjudge
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.conversion import convert
from tests.checkpoint.gguf_files import rewritten
from tests.checkpoint.helpers import edit_json
from tests.decisions.helpers import noul, token_rows
from tests.support.decoders import (
    CHAT_TEMPLATE,
    HINDI,
    random_decider,
    random_decoder,
    write_hindi_tokenizer,
    write_tokenizer,
)

BOS, BOS_TEXT = 3, "<|box_start|>"
HELLO = [{"role": "user", "content": "Hello"}]
CHATML = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
QUESTIONS = {"q": noul()}


@pytest.fixture(scope="module")
def chat_gguf(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    convert(random_decoder(root / "model"), root / "model.gguf", "F16", check=False)
    return root / "model.gguf"


def bos_counts(source):
    """How many tokens precede ChatML's own in a chat, and how many BOS tokens start a decision."""
    with adjudge.load(source, device="cpu") as model:
        bare = len(model._loaded.require_generator().tokenizer.encode(CHATML))
        row = token_rows(model, "Hello", QUESTIONS)[0]
        assert row[: row.count(BOS)] == [BOS] * row.count(BOS)
        return model.chat(HELLO, max_tokens=1).prompt_tokens - bare, row.count(BOS)


@pytest.mark.parametrize(
    ("changes", "template", "count"),
    [
        ({"add_bos_token": True}, CHAT_TEMPLATE, 1),
        ({"add_bos_token": True}, "{{ bos_token }}" + CHAT_TEMPLATE, 1),
        ({"add_bos_token": True}, BOS_TEXT + CHAT_TEMPLATE, 1),
        ({"add_bos_token": True}, None, 1),
        ({"add_bos_token": None, "pre": "llama-bpe"}, CHAT_TEMPLATE, 1),
        ({"add_bos_token": False}, "{{ bos_token }}" + CHAT_TEMPLATE, 1),
        ({"add_bos_token": False, "pre": "llama-bpe"}, CHAT_TEMPLATE, 0),
        ({"add_bos_token": None}, CHAT_TEMPLATE, 0),
    ],
)
def test_a_prompt_has_the_bos_that_llama_server_gives_it(chat_gguf, tmp_path, changes, template, count):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (changes | {"bos_token_id": BOS}).items()}
    path = rewritten(chat_gguf, tmp_path / "m.gguf", metadata | {"tokenizer.chat_template": template})
    assert bos_counts(path) == (count, count)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_in_a_folder_the_template_alone_decides_and_convert_says_when_that_differs(tmp_path, caplog, start):
    folder = random_decoder(tmp_path / "model", template=start + CHAT_TEMPLATE)
    edit_json(folder / "tokenizer_config.json", bos_token=BOS_TEXT)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS_TEXT} $A", special_tokens=[(BOS_TEXT, BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    convert(folder, tmp_path / "m.gguf", "F16")
    assert ("writes no BOS" in caplog.text) == (not start)
    assert bos_counts(folder) == ((1, 1) if start else (0, 0))
    assert bos_counts(tmp_path / "m.gguf") == (1, 1)


@pytest.fixture
def decider(tmp_path):
    """A decider's folder, and a GGUF as its publisher makes it: it names the base's split, and has no settings."""
    folder, published = random_decider(tmp_path / "trained"), tmp_path / "published"
    write_hindi_tokenizer(folder, "qwen2")
    convert(folder, own := tmp_path / "own.gguf", "F16", check=False)
    published.mkdir()
    metadata = {key: None for key in read_gguf(own).metadata if key.startswith("adjudge.")}
    shutil.copy(folder / "decider_config.json", published)
    return folder, rewritten(own, published / "m.gguf", metadata | {"tokenizer.ggml.pre": "qwen35"})


def rows(source):
    with adjudge.load(source, device="cpu") as model:
        return token_rows(model, HINDI, QUESTIONS)


@pytest.mark.parametrize("settings", [{}, {"layout": "chat"}])
def test_a_decider_takes_the_tokenizer_beside_it(decider, settings):
    folder, path = decider
    for place in folder, path.parent:
        edit_json(place / "decider_config.json", **settings)
    assert rows(path) != rows(folder)
    shutil.copy(folder / "tokenizer.json", path.parent)
    assert rows(path) == rows(folder)
    assert rows(rewritten(path, path.with_name("other.gguf"), {"tokenizer.ggml.pre": "novel"})) == rows(folder)


def test_a_deciders_template_beside_it_wins(decider):
    folder, path = decider
    for place in folder, path.parent:
        edit_json(place / "decider_config.json", layout="chat")
        (place / "chat_template.jinja").write_text("Decide.\n" + CHAT_TEMPLATE)
    shutil.copy(folder / "tokenizer.json", path.parent)
    assert rows(path) == rows(folder)


def test_another_models_tokenizer_is_not_used(decider, caplog):
    _, path = decider
    alone = rows(path)
    write_tokenizer(path.parent, labels=True)
    assert rows(path) == alone and "tokenizer.json is not used, since its tokens are not those of m.gguf" in caplog.text


def test_a_chat_model_reads_no_tokenizer_beside_it(decider):
    folder, path = decider
    (path.parent / "decider_config.json").unlink()
    alone = rows(path)
    shutil.copy(folder / "tokenizer.json", path.parent)
    assert rows(path) == alone
