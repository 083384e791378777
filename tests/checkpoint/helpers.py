"""Changing a checkpoint's files, and checking the line with which something is refused."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

import adjudge
from adjudge.loading.families import catalog
from tests.support.recorded import requests

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ANY_GGUF = replace(catalog(), vet_gguf=lambda gguf: None)  # for files that hold no model
NO_DOWNLOAD = replace(ANY_GGUF, vet=pytest.fail)  # only a download vets its configs
TICKET = requests("tickets-250")[0]


@contextmanager
def refused(kind, *fragments):
    """The block must raise `kind`, with one short line that holds every fragment."""
    with pytest.raises(kind) as caught:
        yield
    message = str(caught.value)
    assert isinstance(caught.value, adjudge.AdjudgeError)
    assert len(message.splitlines()) == 1 and len(message) < 500, message
    assert all(fragment in message for fragment in fragments), f"{message!r} lacks one of {fragments}"


def answers(folder, **settings):
    """A checkpoint's unrounded answers to one ticket."""
    with adjudge.load(folder, device="cpu", decimals=17, **settings) as model:
        return model.decide(**TICKET).answers


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """`changes` maps a name to its new values, or to None to remove the tensor."""
    weights = load_file(folder / WEIGHTS) | changes
    save_file({name: values for name, values in weights.items() if values is not None}, folder / WEIGHTS)


def split_weights(content):
    """A safetensors file's header and body."""
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]


def join_weights(header, body, misalignment=0):
    text = json.dumps(header).encode()
    text += b" " * ((misalignment - len(text)) % 8)
    return len(text).to_bytes(8, "little") + text + body


def shard(folder, count):
    """Replace the weights file with shards and their index. Returns the shards' names."""
    weights = load_file(folder / WEIGHTS)
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    places = {name: files[i % count] for i, name in enumerate(weights)}
    for file in files:
        save_file({name: values for name, values in weights.items() if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / WEIGHTS).unlink()
    return files
