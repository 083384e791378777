"""Histories as clients really send them, through strict, forgetful and published templates."""

import json
from itertools import product

import pytest

from adjudge import RequestError
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.chat_template import ChatTemplate
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from adjudge.generation.chat import Chat
from adjudge.generation.constraint import Grammars
from adjudge.generation.conversation import parse_conversation
from tests.support import llama_cpp
from tests.support.decoders import CHAT_TEMPLATE
from tests.support.reciting import say

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": PARAMETERS}}]
BAN = {"role": "assistant", "content": "My favourite one is the ban"}


def refusing(condition):
    check = "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}{% endfor %}"
    return check + CHAT_TEMPLATE


def showing(condition):
    return CHAT_TEMPLATE.replace("in messages", f"in messages if {condition}")


TEMPLATES = {
    "any order": CHAT_TEMPLATE,
    "system first": refusing("m.role == 'system' and not loop.first"),
    "no system": refusing("m.role == 'system'"),
    "turns": refusing("(m.role == 'user') != (loop.index0 % 2 == 0)"),
    "drops later system": showing("message.role != 'system' or message is sameas messages[0]"),
    "drops system": showing("message.role != 'system'"),
}
PUBLISHED = [
    "Qwen3.5-4B",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen-Qwen2.5-7B-Instruct",
    "MiniMax-M2",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "meta-llama-Llama-3.1-8B-Instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-V3.1",
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "openai-gpt-oss-120b",
]


def template_of(source):
    return ChatTemplate({"default": source}, TOKENS)


def published(name):
    return (llama_cpp.source() / "models/templates" / f"{name}.jinja").read_text(encoding="utf-8")


def history(letters):
    return [{"role": ROLES[letter], "content": f"text{index}."} for index, letter in enumerate(letters)]


def tool_turn(*arguments):
    calls = [
        {"id": f"call_{i}_of_another", "function": {"name": "f", "arguments": each}} for i, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result{i}."} for i, call in enumerate(calls)]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_order_of_roles_is_shown_whole_and_in_order(name):
    template = template_of(TEMPLATES[name])
    for letters in [each for count in (1, 2, 3, 4) for each in product("sua", repeat=count)]:
        messages = history(letters)
        prompt = parse_conversation(messages).prompt(template)
        places = [prompt.index(message["content"]) for message in messages]
        assert places == sorted(places) and prompt.count("text") == len(messages), letters


@pytest.mark.parametrize("letters", ["ssu", "sdu", "ddu"])
def test_leading_system_messages_are_joined(letters):
    prompt = parse_conversation(history(letters)).prompt(template_of(CHAT_TEMPLATE))
    assert prompt.startswith("<|im_start|>system\ntext0.\n\ntext1.<|im_end|>\n<|im_start|>user\ntext2.<|im_end|>")


def test_a_template_that_takes_the_messages_gets_them_unchanged():
    template, messages = template_of(CHAT_TEMPLATE), history("sauusa")
    assert parse_conversation(messages).prompt(template) == template.render(messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(showing("message.role != 'assistant'"), 'leave out a message with the role "assistant"'), (refusing("1"), "No")],
)
def test_what_no_rewrite_can_show_is_refused(source, cause):
    with pytest.raises(RequestError, match=cause):
        parse_conversation(history("uau")).prompt(template_of(source))


@pytest.mark.parametrize("arguments", ['{"a": "Osl', "[1]", '"text"', "{'a': 1}", '{"a": "\\ud83d"}', "[" * 5000])
def test_arguments_that_are_no_object_stay_in_the_history(arguments):
    prompt = parse_conversation([*history("u"), *tool_turn(arguments)], TOOLS).prompt(ChatTemplate({}, {}))
    assert json.dumps({"invalid_json": arguments}) in prompt and "result0." in prompt


@pytest.mark.parametrize("arguments", ["", " ", "null", None])
def test_absent_arguments_are_an_empty_object(arguments):
    prompt = parse_conversation([*history("u"), *tool_turn(arguments)], TOOLS).prompt(ChatTemplate({}, {}))
    assert '{"name": "f", "arguments": {}}' in prompt


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_shows_every_message(name):
    template = template_of(published(name))
    for letters in "ssu", "sdu", "suasu", "usu", "uu", "sau", "uaau", "sus":
        prompt = parse_conversation(history(letters)).prompt(template)
        assert all(message["content"] in prompt for message in history(letters)), letters
    for turn in tool_turn('{"a": "Osl'), tool_turn('{"a": "Oslo"}', '{"a": "Lima"}'):
        for later in [], [{"role": "user", "content": "later."}]:
            messages = [*history("ssu"), *turn, *later]
            prompt = parse_conversation(messages, TOOLS).prompt(template)
            assert "Osl" in prompt and all((message["content"] or "") in prompt for message in messages)


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_continued_prompt_is_that_of_transformers(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = published(name)
    for text in BAN["content"], "Trailing space ", "A line\n", "text0.", "":
        messages = [*history("uau"), BAN | {"content": text}]
        [theirs], _ = render_jinja_template([messages], chat_template=source, continue_final_message=True, **TOKENS)
        assert parse_conversation(messages, continue_final_message=True).prompt(template_of(source)) == theirs


def test_a_continued_reply_is_the_completion_of_its_prompt(llm):
    options = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    prompt = f"<|im_start|>user\ntext0.<|im_end|>\n<|im_start|>assistant\n{BAN['content']}"
    expected = llm.generate(prompt, **options)
    for reply in (
        llm.chat([*history("u"), BAN], continue_final_message=True, **options),
        llm.chat([*history("u"), BAN], switches={"continue_final_message": True}, **options),
        llm.chat([*history("u"), BAN | {"prefix": True}], **options),
    ):
        assert (reply.text, reply.prompt_tokens) == (expected.text, expected.prompt_tokens)


@pytest.mark.parametrize(
    ("begun", "script", "expected"),
    [
        ("It is", " a <think> tag", ("", " a <think> tag")),
        ("<think>It is", " hard</think>\n\nNo", (" hard", "No")),
        ("<think>", "\nHm</think>No", ("Hm", "No")),
        ("<think>Hm</think>It is", " so", ("", " so")),
        ("", "<think>Hm</think>No", ("Hm", "No")),
    ],
)
def test_a_continued_reply_goes_on_inside_its_thought_or_its_text(llm, recites, begun, script, expected):
    reply = llm.chat([*say(script), BAN | {"content": begun}], continue_final_message=True)
    assert (reply.reasoning, reply.text) == expected


def test_a_schema_holds_for_a_continued_message_as_a_whole(llm):
    schema = {"const": {"fruit": "banana"}}
    options = {"continue_final_message": True, "json_schema": schema}
    whole = json.dumps(schema["const"])
    for end in 0, 1, 14, len(whole):
        assert llm.chat([*history("u"), BAN | {"content": whole[:end]}], **options).text == whole[end:]
    with pytest.raises(RequestError, match="not the start of JSON"):
        llm.chat([*history("u"), BAN], **options)


@pytest.mark.full
def test_json_is_continued_with_a_tokenizer_that_puts_a_space_first():
    path = llama_cpp.source() / "models/ggml-vocab-llama-spm.gguf"
    vocabulary = open_tokenizer(Location("", path.parent, path))
    constraint = Grammars(vocabulary, vocabulary.size).constraint({"const": {"a b": "c"}})
    constraint.resume('{"a b": "c"')
    assert constraint.advance(vocabulary.token_id("}"))


@pytest.mark.parametrize(
    ("last", "options", "cause"),
    [
        (BAN, {"continue_final_message": "false"}, "continue_final_message: expected `bool`"),
        (BAN, {"continue_final_message": True, "add_generation_prompt": True}, "set only one"),
        (tool_turn("{}")[0], {"continue_final_message": True}, 'has "tool_calls"'),
    ],
)
def test_what_cannot_be_continued_is_refused(last, options, cause):
    with pytest.raises(RequestError, match=cause):
        parse_conversation([*history("u"), last], **options)


@pytest.mark.parametrize(
    ("effort", "switches", "shown", "warns"),
    [
        ("low", None, "low True", False),
        ("low", {"reasoning_effort": "high"}, "high True", False),
        ("none", None, " False", False),
        ("minimal", None, " True", True),
        (None, None, " ", False),
    ],
)
def test_the_reasoning_effort_reaches_a_template_that_takes_it(effort, switches, shown, warns):
    source = refusing("reasoning_effort == 'minimal'") + "|{{ reasoning_effort }} {{ enable_thinking }}"
    chat = Chat(parse_conversation(history("u"), switches=switches, reasoning_effort=effort), template_of(source), None)
    assert (chat.prompt.rpartition("|")[2], bool(chat.warnings)) == (shown, warns)


@pytest.mark.full
def test_a_published_template_reads_the_reasoning_effort():
    conversation = parse_conversation(history("u"), reasoning_effort="low")
    assert "Reasoning: low" in Chat(conversation, template_of(published("openai-gpt-oss-120b")), None).prompt
