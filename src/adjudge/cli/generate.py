"""`adjudge generate`"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from adjudge.cli.info import info
from adjudge.cli.options import DECISION_FLAGS, SOURCES, ModelFlags, agreed, one_model, option, switch, with_model_flags
from adjudge.cli.serve import api_key_from_environment
from adjudge.cli.terminal import TerminalChat
from adjudge.errors import RequestError, SettingError
from adjudge.generation.sampling import Sampling
from adjudge.server.config import ServerConfig

_MAX_TOKENS = 256
_SYSTEM = "You are a helpful assistant."


@partial(with_model_flags, without=DECISION_FLAGS, generates=True)
def generate(
    flags: ModelFlags,
    source: Annotated[str | None, typer.Argument(metavar="MODEL", help=f"{SOURCES}.")] = None,
    prompt: Annotated[str | None, option("TEXT", "What to answer. [default: Hello]", "-p", "--prompt")] = None,
    system: Annotated[str | None, option("TEXT", f"Empty for none. [default: {_SYSTEM}]", "-s", "--system")] = None,
    max_tokens: Annotated[
        int | None, option("N", f"Of a reply; -1 for no limit. [default: {_MAX_TOKENS}]", "-n", "--max-tokens")
    ] = None,
    temperature: Annotated[float, option("F", "0 takes the likeliest token.", "-t", "--temperature")] = 0.8,
    top_k: Annotated[int, option("N", "Draw from this many tokens. 0 keeps all.")] = 40,
    top_p: Annotated[float, option("F", "Draw from the likeliest that have this much probability.")] = 0.9,
    min_p: Annotated[float, option("F", "Drop tokens below this share of the likeliest.")] = 0,
    repeat_penalty: Annotated[float, option("F", "Above 1, tokens that came before are less likely.")] = 1.1,
    presence_penalty: Annotated[float, option("F", "Taken from the logit of a token that was generated.")] = 0,
    frequency_penalty: Annotated[float, option("F", "The same, for each time that it was.")] = 0,
    seed: Annotated[int | None, option("N", "[default: random]")] = None,
    stop: Annotated[list[str] | None, option("TEXT", "End the reply before this. Repeatable.")] = None,
    interactive: Annotated[bool, typer.Option("-i", "--interactive", help="Chat, a line at a time.")] = False,
    no_chat_template: Annotated[bool, switch("--no-chat-template", "Continue the prompt as it is.")] = False,
    no_thinking: Annotated[bool, switch("--no-thinking", "Hide the model's reasoning.")] = False,
    gpu: Annotated[bool, switch("--gpu", "swllm.cpp's name for --device cuda.")] = False,
    cpu: Annotated[bool, switch("--cpu", "swllm.cpp's name for --device cpu.")] = False,
    device: Annotated[str | None, option("NAME", "auto, cpu or cuda[:N]. [default: cpu]")] = None,
    describe: Annotated[bool, switch("--info", "swllm.cpp's name for `adjudge info`.")] = False,
    server: Annotated[bool, switch("--server", "`adjudge serve`, with these sampling flags as its defaults.")] = False,
    host: Annotated[str, option("ADDRESS", "With --server.")] = ServerConfig.host,
    port: Annotated[int, option("N", "With --server.")] = ServerConfig.port,
) -> None:
    """Generate text with a language model, or chat with it."""
    source = one_model(source, flags.model)
    if source is None:
        raise SettingError("name a language model, as the first argument or with --model")
    chosen = agreed("device", device or "auto", cuda=gpu and not (device or "").startswith("cuda:"), cpu=cpu)
    flags = replace(flags, source=source, model=None, device="cpu" if chosen == "auto" and not device else chosen)
    sampling = _sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repeat_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop,
    )
    if describe:
        info(source)
    elif server and (interactive or no_chat_template):
        raise SettingError(
            "--server goes with neither --interactive nor --no-chat-template; /v1/completions takes raw text"
        )
    elif server:
        from adjudge.server.run import run  # no other use pays for the server's libraries

        config = ServerConfig(host, port, api_key_from_environment(), sampling=sampling, system=system)
        run([(source, None)], (), flags.settings(), config)
    else:
        with closing(flags.load()) as loaded:
            sampling = replace(sampling, max_tokens=_MAX_TOKENS) if max_tokens is None else sampling
            generator = loaded.require_generator()
            if system is None and (generator.is_chat_model or interactive):
                system = _SYSTEM
            session = TerminalChat(generator, sampling, None if no_chat_template else system, not no_thinking)
            if prompt is not None or not interactive:
                session.answer("Hello" if prompt is None else prompt)
            if interactive:
                session.converse()


def _sampling(**options: float | Sequence[str] | None) -> Sampling:
    try:
        return Sampling().updated(options)
    except RequestError as error:
        name, _, problem = str(error).partition(" ")
        raise SettingError(f"--{name.replace('repetition', 'repeat').replace('_', '-')} {problem}") from None
