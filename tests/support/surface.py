"""The public surface as lines of text. `python -m tests.support.surface` prints those of the installed adjudge."""

import base64
import inspect
import pickle
import re
import tempfile
from pathlib import Path

import typer

import adjudge
from adjudge.cli import app
from tests.server.process import Server
from tests.support.decoders import random_decoder


def python_names():
    """Each class's bases and public attributes, and each function's parameters with their places and defaults."""
    for name in adjudge.__all__:
        yield f"name {name}"
        value = getattr(adjudge, name)
        if inspect.isfunction(value):
            yield from _parameters(name, value)
        elif inspect.isclass(value):
            yield from (f"base {name} {base.__name__}" for base in value.__mro__[1:-1] if base.__name__[0] != "_")
            yield from (f"field {name}.{field}" for field in getattr(value, "__struct_fields__", ()))
            for attribute, member in inspect.getmembers(value):
                if not attribute.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"attribute {name}.{attribute}"
                    if inspect.isfunction(member) and name != "DecisionModel":  # `Model` has the same methods
                        yield from _parameters(f"{name}.{attribute}", member)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        yield from (f"flag {name} {flag}" for each in options for flag in (*each.opts, *each.secondary_opts))


def routes_and_metrics(folder):
    with Server(random_decoder(folder), "--device", "cpu", "--threads", 1) as server:
        paths, metrics = server.get("/openapi.json").json["paths"], server.get("/metrics").body.decode()
    yield from (f"route {method} {path}" for path, methods in paths.items() for method in methods)
    yield from (
        f"metric {name} {kind}" for name, kind in re.findall(r"# TYPE (\S+) (\S+)", metrics) if "_process_" not in name
    )


def results():
    """One of each public result, as a user might pickle it."""
    answer = adjudge.Answer(type="noul", noul=0.75, confidence=0.75, answer_confidence=0.75)
    logprob, call = adjudge.Logprob(1, b"a", -0.5), adjudge.ToolCall("id", "name", {"a": 1})
    completion = adjudge.Completion("a", [1], tool_calls=[call], logprobs=[logprob], finish_reason="stop")
    return [adjudge.Result("laya", {"q": answer}, adjudge.Usage(3, 0)), completion]


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.name != "self":
            yield f"parameter {name} {where} {each.name}{default}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*python_names(), *flags(), *routes_and_metrics(Path(scratch, "model")), sep="\n")
    print("pickle", base64.b64encode(pickle.dumps(results())).decode())
