"""A published model from end to end, beside transformers."""

import json
from functools import partial

import numpy as np
import pytest

import adjudge
from tests.server.process import Server
from tests.support.commands import adjudge as command

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def smollm2():
    with adjudge.load(MODEL, device="cpu") as model:
        yield model


def test_a_chat_has_the_logits_and_the_64_greedy_tokens_of_transformers(smollm2, request):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # so that a gap which comes and goes can only be ours
    messages = [{"role": "user", "content": "Write a long story about a café in Zürich."}]
    reply = smollm2.chat(messages, temperature=0, max_tokens=64)
    folder = smollm2._loaded.generator.tokenizer.path.parent
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        official = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = official(torch.tensor([prompt + reply.token_ids])).logits[0].numpy()
    assert (reply.prompt_tokens, reply.completion_tokens) == (len(prompt), 64)
    assert reply.token_ids == expected[len(prompt) - 1 : -1].argmax(axis=1).tolist()
    assert reply.text == tokenizer.decode(reply.token_ids)
    assert np.abs(smollm2.logits(prompt + reply.token_ids) - expected).max() < 1e-3


def test_the_command_answers():
    assert "Paris" in command("generate", "-m", MODEL, "-p", CAPITAL, "-t", 0, "-n", 20).stdout


def test_the_sdk_gets_text_json_and_a_tool_call():
    import openai

    city = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    request = {"model": MODEL, "messages": [{"role": "user", "content": CAPITAL}], "temperature": 0, "max_tokens": 60}
    with Server(MODEL, "--device", "cpu") as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        create = client.chat.completions.create
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in create(**request, stream=True))
        reply = create(**request, response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": city}})
        assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
        assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
        tools = [{"type": "function", "function": {"name": "show_map", "parameters": city}}]
        [call] = (
            create(**request, tools=tools, tool_choice="required", parallel_tool_calls=False)
            .choices[0]
            .message.tool_calls
        )
        assert list(json.loads(call.function.arguments)) == ["city"]


def test_a_final_message_is_continued_as_in_transformers(smollm2):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "Which fruit do you like?"}]
    messages.append({"role": "assistant", "content": "My favourite one is the ban"})
    ids = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(messages, continue_final_message=True)["input_ids"]
    reply = smollm2.chat(messages, continue_final_message=True, temperature=0, max_tokens=8)
    assert (reply.prompt_tokens, reply.text) == (len(ids), smollm2.generate(ids, temperature=0, max_tokens=8).text)
    assert reply.text.startswith("ana")
