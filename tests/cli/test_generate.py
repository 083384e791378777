"""`adjudge generate`, with the command lines of swllm.cpp's README."""

import io
import json
import logging
import os
import sys

import pytest

import adjudge as package
from adjudge.cli import main
from adjudge.tasks.generate.generation import Generation
from tests.server.process import ADJUDGE, Server
from tests.support import reciting
from tests.support.commands import adjudge
from tests.support.decoders import random_decoder

SYSTEM = "You are a helpful assistant."
DEFAULTS = {"max_tokens": 256, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_decoder(tmp_path_factory.mktemp("cli") / "writer", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def llm(folder):
    with package.load(folder, device="cpu", threads=1) as model:
        yield model


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """In this process, which saves starting one. Returns the status, stdout and the messages."""

    def run(*flags, stdin=b""):
        monkeypatch.setattr(Generation, "extend", reciting.extend)
        monkeypatch.setattr(logging.getLogger("adjudge"), "handlers", [])
        monkeypatch.setattr(sys, "argv", ["adjudge", "generate", "-m", str(folder), "--seed", "1", *map(str, flags)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def chat(*texts, system=SYSTEM):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


@pytest.mark.parametrize(
    ("flags", "messages", "options"),
    [
        ((), chat("Hello"), {}),
        (("-p", "Once upon a time"), chat("Once upon a time"), {}),
        (
            ("-n", 512, "-t", 0.7, "--top-k", 50, "--top-p", 0.95, "-p", "Hello"),
            chat("Hello"),
            {"max_tokens": 512, "temperature": 0.7, "top_k": 50, "top_p": 0.95},
        ),
        (
            ("-s", "You are a pirate.", "-p", "Tell me about ships"),
            chat("Tell me about ships", system="You are a pirate."),
            {},
        ),
        (("--threads", 2, "--cpu", "-c", 512, "-p", "Hello world"), chat("Hello world"), {}),
        (
            (
                "--system",
                "",
                "--max-tokens",
                30,
                "--repeat-penalty",
                2,
                "--min-p",
                0.3,
                "--presence-penalty",
                -2,
                "--frequency-penalty",
                -1,
            ),
            chat("Hello", system=""),
            {"max_tokens": 30, "repetition_penalty": 2, "min_p": 0.3, "presence_penalty": -2, "frequency_penalty": -1},
        ),
    ],
)
def test_flags_and_defaults_reach_the_model(run, llm, flags, messages, options):
    assert run("--threads", 1, *flags)[:2] == (0, llm.chat(messages, **DEFAULTS | options).text + "\n")


def test_without_a_template_the_prompt_is_continued(folder, llm):
    done = adjudge("generate", folder, "--no-chat-template", "--prompt", "Once", "-n", 20, "--seed", 1)
    assert done.stdout == llm.generate("Once", **DEFAULTS | {"max_tokens": 20}).text + "\n"
    assert (done.returncode, done.stderr) == (0, "adjudge: the reply was cut at 20 tokens; raise --max-tokens\n")


def test_a_model_that_was_not_made_for_chat_continues_the_prompt(run, tmp_path):
    tokenizer = random_decoder(tmp_path, template=None) / "tokenizer.json"
    flags = "-m", tmp_path, "-n", 9, "--threads", 1
    assert run(*flags) != run(*flags, "--no-chat-template")
    tokenizer.write_text(tokenizer.read_text("utf-8").replace("<|im_start|>", "<|other|>"), "utf-8")
    assert run(*flags) == run(*flags, "--no-chat-template") != run(*flags, "-s", SYSTEM)


@pytest.mark.parametrize("flags", [(), ("--no-chat-template",)])
def test_thinking_shows_unless_it_is_hidden(run, flags):
    reply = "<think>\nHm.\n</think>\n\nYes"
    assert run("-p", f"«{reply}»", *flags)[1] == f"{reply}\n"
    assert run("-p", f"«{reply}»", *flags, "--no-thinking")[1] == "Yes\n"


def test_a_chat_remembers_its_turns_until_it_is_cleared(run, llm):
    def answer(*texts):
        return llm.chat(chat(*texts), **DEFAULTS | {"max_tokens": 8}).text

    status, out, _ = run("-i", "-n", 8, stdin=b"One\n\nTwo\n/clear\nThree\n/exit\nFour\n")
    assert (status, out) == (0, f"{answer('One')}\n{answer('One', answer('One'), 'Two')}\n{answer('Three')}\n")


def test_a_chat_outlives_its_context_and_a_bad_line(run):
    lines = [f"«Reply {turn}»".encode() for turn in range(6)]
    status, out, messages = run("--interactive", "-c", 100, stdin=b"\n".join([b"long " * 200, b"\xff", *lines]))
    assert (status, out) == (1, "".join(f"Reply {turn}\n" for turn in range(6)))
    assert all(each in messages for each in ("the context is 100", "Unicode", "oldest turns", "2 of the lines"))


def test_info_describes_a_language_model(run, folder):
    report = json.loads(adjudge("info", folder, "--json").stdout)["model"]
    assert (report["architecture"], report["weights"], report["context"], report["max_positions"]) == (
        "llama",
        "F32",
        4096,
        8192,
    )
    assert report["cache_values_per_token"] == 2 * 2 * 2 * 32  # layers, keys and values, heads, their size
    assert "llama" in run("--info")[1]


def test_bench_measures_prompts_and_replies(folder):
    cases = json.loads(adjudge("bench", folder, "--seconds", 0, "--threads", 1, "--json").stdout)["cases"]
    assert [case["case"].split(" of ")[0] for case in cases] == ["a prompt", "a reply", "eight replies"]
    assert all(case["tokens_per_second"] > 0 for case in cases)


def test_the_server_takes_the_flags_as_its_defaults(folder, llm):
    flags = "-m", folder, "--server", "--threads", 1, "--seed", 1, "-s", "Be brief."
    with Server(*flags, command=(*ADJUDGE, "generate")) as server:
        assert server.get("/v1/models").json["data"][0]["id"] == "writer"
        body = {"model": "swllm.cpp", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 256}
        [choice] = server.answer("/v1/chat/completions", body)["choices"]
        assert choice["message"]["content"] == llm.chat(chat("Hello!", system="Be brief."), **DEFAULTS).text


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (("-p", "word " * 5000), 1, "the context is 4,096, reply included; shorten it, or raise --context"),
        (("-c", 9000), 2, "at most 8,192"),
        (("--repeat-penalty", 0), 2, "--repeat-penalty must be"),
        (("-n", -2), 2, "--max-tokens must be"),
        (("--gpu", "--cpu"), 2, "keep one"),
        (("--server", "-i"), 2, "neither --interactive"),
        (("another",), 2, "keep one"),
    ],
)
def test_a_failure_is_one_line(run, flags, status, cause):
    ended, out, messages = run(*flags)
    assert (ended, out, messages.count("\n")) == (status, "", 1) and cause in messages


def test_what_cannot_generate_says_why(small, folder):
    assert "name a language model" in adjudge("generate").stderr
    assert "cannot generate text" in adjudge("generate", small).stderr
    done = adjudge("generate", "-m", folder, "--gpu", "-p", "Explain", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_minus_one_lifts_the_limit_on_a_reply(run):
    text = "x" * 300
    assert run("-n", -1, "-t", 0, "-p", f"«{text}»") == (0, f"{text}\n", "")
    assert "raise --max-tokens" in run("-t", 0, "-p", f"«{text}»")[2]
