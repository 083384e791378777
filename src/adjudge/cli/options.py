"""The flags that commands share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from adjudge.backends import PRECISIONS
from adjudge.checkpoint.sources.source import DEFAULT_MODEL, VARIANTS
from adjudge.errors import SettingError
from adjudge.loading.loader import LoadedModel, load_model
from adjudge.settings import DEFAULT_CONTEXT, DEFAULT_SHORTLIST_SIZE, DEFAULT_SPECULATE, Settings
from adjudge.tasks.decide.decider import Decider
from adjudge.tasks.decide.routing import AUTO


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


SOURCES = "A folder, a GGUF file, a repository id, id@REVISION or id:FILE_OR_QUANT"
DECISION_FLAGS = (
    "variant",
    "allow_truncation",
    "max_len",
    "head_max_len",
    "decimals",
    "literal_text",
    "long",
    "calibration",
    "fallback",
    "shortlist",
    "shortlist_size",
    "tournament",
)
_GENERATION_FLAGS = ("speculate", "draft")

ModelArgument = Annotated[str | None, typer.Argument(metavar="MODEL", help=f"{SOURCES}. [default: {DEFAULT_MODEL}]")]
ModelOption = Annotated[str | None, option("MODEL", "The same as the argument.", "-m", "--model")]
Variant = Annotated[str | None, option("NAME", f"Of Laya: {', '.join(VARIANTS)}. [default: english]")]
Json = Annotated[bool, switch("--json", "Print JSON.")]


def one_model(argument: str | None, flag: str | None) -> str | None:
    if argument is not None and flag is not None:
        raise SettingError("the model is given both as an argument and with --model; keep one")
    return flag if argument is None else argument


def agreed(name: str, stated: str, **switches: bool) -> str:
    wanted = sorted({stated, *(value for value, given in switches.items() if given)} - {"auto"})
    if len(wanted) > 1:
        raise SettingError(f"the flags ask for more than one {name} ({', '.join(wanted)}); keep one")
    return wanted[0] if wanted else "auto"


@dataclass(frozen=True)
class ModelFlags:
    source: ModelArgument = None
    model: ModelOption = None
    variant: Annotated[
        str | None, option("NAME", f"Of Laya: {', '.join(VARIANTS)}, or {AUTO} to pick by language. [default: english]")
    ] = None
    device: Annotated[str, option("NAME", "auto, cpu, cuda[:N], vulkan[:N], metal[:N] or coreml.")] = "auto"
    threads: Annotated[int | None, option("N", "CPU threads. [default: one for each physical core]")] = None
    precision: Annotated[str, option("MODE", f"{', '.join(PRECISIONS)}.")] = "auto"
    allow_truncation: Annotated[
        bool, switch("--allow-truncation", "Cut input that is over a token budget, instead of refusing it.")
    ] = False
    max_len: Annotated[int | None, option("N", "Tokens in a question's row, state included.")] = None
    head_max_len: Annotated[int | None, option("N", "Tokens for a question's instructions and options.")] = None
    decimals: Annotated[int, option("N", "How numbers in answers are rounded.")] = 4
    literal_text: Annotated[bool, switch("--literal-text", "Read text such as [SEP] as plain text.")] = False
    long: Annotated[str, option("MODE", "For a state that is too long: refuse, or read it in windows.")] = "refuse"
    calibration: Annotated[Path | None, option("FILE", "From `adjudge calibrate`. Adds `review` to answers.")] = None
    fallback: Annotated[str | None, option("MODEL", "It answers what needs review, and unknown questions.")] = None
    shortlist: Annotated[str | None, option("EMBEDDER", "It picks the few options that the model then reads.")] = None
    shortlist_size: Annotated[int, option("N", "How many it picks.")] = DEFAULT_SHORTLIST_SIZE
    tournament: Annotated[bool, switch("--tournament", "Decide many options in groups, then the winners.")] = False
    context: Annotated[
        int | None,
        option("N", f"A language model's tokens. [default: its own, at most {DEFAULT_CONTEXT}]", "-c", "--context"),
    ] = None
    cache_tokens: Annotated[int | None, option("N", "Room for all its sequences. [default: up to 8 contexts]")] = None
    prefix_cache: Annotated[bool, typer.Option(help="Reuse what earlier prompts share with later ones.")] = True
    speculate: Annotated[int, option("N", "The most tokens drafted in a step. 0 turns that off.")] = DEFAULT_SPECULATE
    draft: Annotated[str | None, option("MODEL", "A smaller model with the same vocabulary, to draft them.")] = None

    def settings(self) -> Settings:
        shared = {field.name for field in fields(self)} & {field.name for field in fields(Settings)}
        return Settings(**{name: getattr(self, name) for name in shared})

    def load(self) -> LoadedModel:
        return load_model(one_model(self.source, self.model), self.variant, self.settings())

    def open(self) -> Decider:
        return self.load().decider


def with_model_flags(
    command: Callable[..., None], without: Sequence[str] = (), generates: bool = False
) -> Callable[..., None]:
    """Show Typer the fields of ModelFlags as parameters, and hand them to `command` as its first argument.

    A parameter of the command's own replaces the field of that name. Only one that `generates` can speculate.
    """
    _, *own = inspect.signature(command).parameters.values()
    shared = dict(inspect.signature(ModelFlags).parameters)
    for name in *without, *(() if generates else _GENERATION_FLAGS), *(parameter.name for parameter in own):
        shared.pop(name, None)
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]

    @wraps(command)
    def run(**values: Any) -> None:
        command(ModelFlags(**{name: values.pop(name) for name in shared}), **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
