"""Tool calls and reasoning, in each family's own words."""

import json

import pytest
from tokenizers import Tokenizer

import adjudge
from adjudge import RequestError
from adjudge.checkpoint.text.chat_template import ChatTemplate
from adjudge.generation.conversation import parse_conversation
from adjudge.generation.reply import ReplyParser, thought_brackets
from adjudge.generation.tool_formats import call_format
from tests.support import llama_cpp
from tests.support.decoders import CHAT_TEMPLATE, random_decoder
from tests.support.reciting import say

PARAMETERS = {
    "type": "object",
    "properties": {
        "zip": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 3},
        "unit": {"enum": ["C", "F"]},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
    },
    "required": ["days", "unit"],
    "$defs": {"flag": {"type": "boolean"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": "The time"}},
]
ARGUMENTS = {"zip": "10115", "days": 2, "unit": "C", "hours": [True]}
JSON = json.dumps(ARGUMENTS)
XML = {"zip": "10115", "days": "2", "unit": "C", "hours": "[true]"}.items()

# What a template holds to be recognized, and the call above as that family writes it.
FAMILIES = {
    "hermes": ("", f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'),
    "qwen3.5": (
        "<tool_call> <parameter=",
        "<tool_call>\n<function=weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML)
        + "</function>\n</tool_call>",
    ),
    "minimax": (
        "<minimax:tool_call>",
        '<minimax:tool_call>\n<invoke name="weather">\n'
        + "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in XML)
        + "</invoke>\n</minimax:tool_call>",
    ),
    "llama3": ('<|start_header_id|> "parameters": ', f'{{"name": "weather", "parameters": {JSON}}}'),
    "nemo": ("[TOOL_CALLS]", f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}]'),
    "mistral": ("[TOOL_CALLS] [ARGS]", f"[TOOL_CALLS]weather[ARGS]{JSON}"),
    "deepseek": (
        "<｜tool▁sep｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "r1": (
        "<｜tool▁sep｜> ```json",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{JSON}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
}
PUBLISHED = {
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "<|im_end|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
    "deepseek-ai-DeepSeek-V3.1": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜end▁of▁sentence｜>",
    "MiniMax-M2": "[e~[",
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """A model whose template opens a thought if asked to, and whose markers are special tokens."""
    signs, call = FAMILIES[request.param]
    template = f"{{# {signs} #}}{CHAT_TEMPLATE}{{% if enable_thinking %}}<think>\n{{% endif %}}"
    path = random_decoder(tmp_path_factory.mktemp("families"), template=template) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_special_tokens(
        ["[TOOL_CALLS]", "[ARGS]", "<｜tool▁sep｜>", "<｜tool▁calls▁begin｜>", "<minimax:tool_call>"]
    )
    tokenizer.save(str(path))
    with adjudge.load(path.parent, device="cpu", threads=1) as model:
        yield model, call


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def called(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_read_and_its_grammar_allows_it(family, recites, choice):
    model, call = family
    options = {"tools": TOOLS, "tool_choice": choice, "switches": {"enable_thinking": True}, "max_tokens": 400}
    reply = model.chat(say(f"Let me look.\n</think>\n\n{call}"), **options)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me look.", "", "tool_calls")
    assert called(reply) == [("weather", ARGUMENTS)]
    answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "«</think>Sunny»"}
    assert model.chat([*say(""), reply.message, answer], **options | {"tool_choice": "auto"}).text == "Sunny"


@pytest.mark.parametrize("seed", range(3))
def test_even_random_weights_call_the_named_tool(family, seed):
    bounded = PARAMETERS | {"properties": {key: own for key, own in PARAMETERS["properties"].items() if key != "zip"}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": bounded}}, TOOLS[1]]
    for name in "weather", "now":
        choice = {"type": "function", "function": {"name": name}}
        reply = family[0].chat([{"role": "user", "content": "Hi"}], tools=tools, tool_choice=choice, seed=seed)
        [(said, arguments)] = called(reply)
        assert (said, reply.text) == (name, "")
        assert (
            arguments["days"] in (1, 2, 3) and arguments["unit"] in ("C", "F") if name == "weather" else not arguments
        )


def test_only_an_allowed_tool_is_called(family, recites):
    model, call = family
    options = {"tools": TOOLS, "parallel_tool_calls": False, "max_tokens": 400}
    assert called(model.chat(say(call), tool_choice=allowed("required", "now"), **options)) == [("now", {})]
    assert called(model.chat(say(call), tool_choice=allowed("auto", "now"), **options)) == []
    assert called(model.chat(say(call), tool_choice=allowed("auto", "weather"), **options)) == [("weather", ARGUMENTS)]
    assert model.chat(say("No"), tool_choice=allowed("auto", "weather"), **options).text == "No"


def test_a_model_that_is_free_to_call_sees_only_the_allowed_tools():
    prompt = parse_conversation(say(""), TOOLS, allowed("auto", "now")).prompt(ChatTemplate({}, {}))
    assert "The time" in prompt and "The forecast" not in prompt


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_leaves_no_markup(family, recites, choice):
    model, call = family
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    whole = model.chat(say(call), **options).completion_tokens
    first = 1 if choice == "required" else whole // 3
    for limit in [*range(first, whole - 2, 17), whole - 2]:
        reply = model.chat(say(call), max_tokens=limit, **options)
        assert (reply.text, reply.finish_reason) == ("", "length")
        assert called(reply) in ([], [("weather", ARGUMENTS)])
    assert [part.text for part in model.chat(say(call), stop="unit", stream=True, **options) if part.text] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_anywhere_keeps_the_text_and_the_whole_calls_and_no_markup(name):
    signs, call = FAMILIES[name]
    form = call_format(signs)
    written = form.write([("weather", ARGUMENTS)] * (1 if form.between is None else 2))
    assert form.write([("weather", ARGUMENTS)]) == call
    for must_call in True, False:
        before = "" if must_call or not form.opening else "Wait."
        start = 0 if must_call else 2 if form.opening else len('{"name": "weather"')
        for end in range(start, len(written) + 1):
            parser = ReplyParser(thought_brackets(""), False, form, {"weather": PARAMETERS}, must_call=must_call)
            _, text, calls = parser.add(before + written[:end], True, is_cut=True)
            assert text == before and all(each.arguments == ARGUMENTS for each in calls)
        assert len(calls) == written.count("weather")


def test_keywords_that_cannot_be_enforced_are_left_out_unless_the_tool_is_strict(family, caplog):
    flags = {"type": "array", "items": {"$ref": "#/properties/on"}, "uniqueItems": True, "minItems": 1, "maxItems": 2}
    own = {"on": {"type": "boolean"}, "flags": flags, "kind": {"type": "string", "const": "x"}}
    function = {"name": "set", "parameters": {"properties": own, "required": list(own), "propertyNames": {}}}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    [(_, arguments)] = called(family[0].chat(say(""), tools=[{"function": function}], **options))
    assert list(arguments) == list(own) and arguments["kind"] == "x" and len(arguments["flags"]) in (1, 2)
    assert all(isinstance(flag, bool) for flag in arguments["flags"])
    assert "the tool 'set' is enforced without 'propertyNames', 'uniqueItems'" in caplog.text
    with pytest.raises(RequestError, match="the tool 'set' cannot be enforced: remove 'propertyNames', 'uniqueItems'"):
        family[0].chat(say(""), tools=[{"function": function | {"strict": True}}], **options)


def test_a_pattern_on_unquoted_text_is_reported(family, caplog):
    model, call = family
    own = {"zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{5}$"}, {"type": "null"}]}}
    tools = [{"function": {"name": "find", "parameters": {"properties": own}}}]
    model.chat(say(""), tools=tools, tool_choice="required", max_tokens=1)
    assert ("the tool 'find' is enforced without 'pattern'" in caplog.text) == ("<parameter" in call)


def test_a_template_that_knows_no_tools_is_told_of_them_in_words():
    call = {"id": "1", "function": {"name": "now", "arguments": "{}"}}
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "content": [{"type": "text", "text": "Noon"}]})
    template = ChatTemplate({"default": CHAT_TEMPLATE}, {})
    prompt = parse_conversation(messages, TOOLS).prompt(template)
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\n") and json.dumps(TOOLS[0]["function"]) in prompt
    assert '<|im_start|>assistant\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><|im_end|>' in prompt
    assert "<|im_start|>user\n<tool_response>\nNoon\n</tool_response>" in prompt
    assert "forecast" not in parse_conversation(messages, TOOLS, "none").prompt(template)


def test_a_template_without_a_system_role_gets_that_text_in_the_first_turn():
    refusal = "{% if messages[0].role != 'user' %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    template = ChatTemplate({"default": refusal + CHAT_TEMPLATE}, {})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert parse_conversation(messages).prompt(template).startswith("<|im_start|>user\nBe brief.\n\nHi<|im_end|>")


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_calls_are_read_as_a_published_template_writes_them(name):
    source = (llama_cpp.source() / "models/templates" / f"{name}.jinja").read_text()
    template, count = (
        ChatTemplate({"default": source}, {"bos_token": "", "eos_token": "</s>"}),
        1 + ("llama-L" not in name),
    )
    calls = [{"id": "abcdefghi", "function": {"name": "weather", "arguments": JSON}}] * count
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "tool_calls": calls}]
    conversation = parse_conversation(messages, TOOLS[:1])
    before, _, after = conversation.prompt(template).partition("QUESTION")
    assert "The forecast" in before + after
    form = call_format(source)
    written = after[after.index(form.opening or '{"name"') :].partition(PUBLISHED[name])[0]
    _, text, read = ReplyParser(thought_brackets(source), False, form, conversation.callable).add(written, True)
    assert (text, [(call.name, call.arguments) for call in read]) == ("", [("weather", ARGUMENTS)] * count)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Hello",), "messages: expected `array`, got `str`"),
        (([],), '"messages" is empty'),
        (([{"role": "robot"}],), r"messages\[0\].role: invalid enum value 'robot'"),
        (([{"role": "user", "content": [{"type": "image_url"}]}],), "text only"),
        ((say(""), [{"function": {"name": 'a"b'}}]), r"tools\[0\].function.name"),
        ((say(""), TOOLS * 2), "the same name"),
        ((say(""), None, "required"), 'no "tools"'),
        ((say(""), TOOLS, "any"), "tool_choice: invalid enum value"),
        ((say(""), TOOLS, {"function": {"name": "g"}}), "'g', which is not among"),
        ((say(""), TOOLS, allowed("auto", "g")), "'g', which is not among"),
        ((say(""), TOOLS, allowed("required")), 'no "tools"'),
        ((say(""), TOOLS, {"type": "allowed_tools"}), 'needs an object under "allowed_tools"'),
        ((say(""), None, None, True, {"messages": []}), "not a switch"),
    ],
)
def test_a_bad_conversation_names_its_fault(arguments, cause):
    with pytest.raises(RequestError, match=cause):
        parse_conversation(*arguments)
