"""Kev's prompt and readout: the sequence's last token points at the token that closes each option."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adjudge.checkpoint.config import Positive
from adjudge.checkpoint.location import KEV_HEAD, Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.formats import PLAIN_FORMATS
from adjudge.checkpoint.weights.gguf import Gguf, read_gguf
from adjudge.checkpoint.weights.pickles import read_pickle
from adjudge.checkpoint.weights.tensor import Floats, Tensor
from adjudge.decisions.content import MAX_CHARACTERS, Structured
from adjudge.decisions.questions import QUESTION_TYPES, Question, QuestionType
from adjudge.errors import CheckpointError, RequestError
from adjudge.families.causal import CausalFamily, Ending, shown_options
from adjudge.families.family import Reading, in_callers_order
from adjudge.families.gguf_readout import (
    Temperatures,
    reading_readout,
    readout_metadata,
    stated_temperatures,
    stored_readout,
)
from adjudge.plan.batch import Outputs

_MARKERS = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
_MARKER_LIKE = re.compile(r"<\|(\w+)\|>", re.ASCII)


class _HeadFile(msgspec.Struct):
    head: dict[str, Any]
    temperature: Positive = 1.0
    option_isolation: bool = False

    def __post_init__(self) -> None:
        if self.option_isolation:
            raise ValueError("option_isolation is not supported")


@dataclass(frozen=True, eq=False)
class PointerHead:
    weight: Floats  # [2 * size, hidden]: the rows of the query, then those of the key
    bias: Floats
    temperatures: Mapping[QuestionType, float]

    def __post_init__(self) -> None:
        if (
            self.weight.ndim != 2
            or self.bias.shape != self.weight.shape[:1]
            or not self.bias.size
            or self.bias.size % 2
        ):
            raise ValueError("the weights and biases of its head do not fit each other")


class Kev(CausalFamily):
    name = "kev"
    files = (KEV_HEAD,)
    gguf_names = (("adjudge", "kev"), ("llama.cpp", "kev"))
    gguf_head = ("cls.output.*",)
    usual_max_len = 8_192

    def __init__(self, location: Location, literal_text: bool) -> None:
        with reading_readout(location.file or location.folder / KEV_HEAD):
            head = _gguf_head(read_gguf(location.file)) if location.file else _pickled_head(location.folder / KEV_HEAD)
        super().__init__(location, literal_text)
        decoder, width = self.decoder, head.weight.shape[1]
        if width != decoder.hidden_size:
            problem = f"the head reads {width:,} values, and {decoder.weights.path} has {decoder.hidden_size:,}"
            raise CheckpointError(f"Kev's head does not fit its base: {problem}; use the base that it was trained on")
        self.head = head
        self.parameters += head.weight.size + head.bias.size
        self._state, self._question, self._open, self._close, self._decide = map(self._marker, _MARKERS)

    @classmethod
    def recognises(cls, location: Location) -> bool:
        """A GGUF of Kev holds its head, and says so itself."""
        return not location.file and super().recognises(location)

    def gguf_metadata(self) -> dict[str, Any]:
        head = self.head
        return readout_metadata(
            self.name, head.temperatures, weight=head.weight.ravel().tolist(), bias=head.bias.tolist()
        )

    def spell_state(self, text: str) -> str:
        return _spelled(text)

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        hidden = outputs[0][0].astype(np.float64)
        (query_weight, key_weight), (query_bias, key_bias) = np.split(self.head.weight, 2), np.split(self.head.bias, 2)
        # Unlike `@`, einsum wakes no BLAS threads. The key's matrix meets the one query, and not each option.
        query = np.einsum("dh,h->d", query_weight, hidden[-1]) + query_bias
        scores = np.einsum("oh,h->o", hidden[:-1], np.einsum("dh,d->h", key_weight, query)) + (key_bias * query).sum()
        logits = (scores / math.sqrt(len(query))).tolist()
        return Reading(in_callers_order(question, logits), self.head.temperatures[question.type])

    @property
    def _opening(self) -> Ids:
        return (self._state,)

    def _endings(self, question: Question) -> list[Ending]:
        ids, selected = [self._question, *self._encode(_spelled(question.instructions))], []
        for option in shown_options(question):
            text = _spelled(option.description)
            if question.type != "score":
                text = f"{option.label}: {text}" if option.description else option.label
            ids += (self._open, *self._encode(text), self._close)
            selected.append(len(ids) - 1)
        return [Ending((*ids, self._decide), [*selected, len(ids)])]

    def _encode(self, text: str) -> Ids:
        """Tokenize a caller's text so that it cannot forge a marker."""
        return super()._encode(_MARKER_LIKE.sub(r"<¦\1¦>", text))


def _pickled_head(path: Path) -> PointerHead:
    stored = msgspec.convert(read_pickle(path), _HeadFile)
    weights, biases = ([_floats(stored.head, f"{side}.{part}") for side in "qk"] for part in ("weight", "bias"))
    if len(stored.head) != 4 or weights[0].shape != weights[1].shape or biases[0].shape != biases[1].shape:
        raise ValueError("its head is not one query layer and one key layer of the same size")
    temperatures = dict.fromkeys(QUESTION_TYPES, stored.temperature)
    return PointerHead(np.concatenate(weights), np.concatenate(biases), temperatures)


def _gguf_head(gguf: Gguf) -> PointerHead:
    """Read the head from adjudge's metadata, or else from the one classifier that llama.cpp's converter makes of it."""
    stored = stored_readout(gguf)
    if not stored:
        temperatures = stated_temperatures(gguf)
        weight, bias = (_floats(gguf.weights.tensors, f"cls.output.{part}") for part in ("weight", "bias"))
        return PointerHead(weight, bias, temperatures)
    if not all(isinstance(stored.get(part), list | np.ndarray) and len(stored[part]) for part in ("weight", "bias")):
        raise ValueError("its head is missing")
    weight, bias = np.array(stored["weight"], np.float32), np.array(stored["bias"], np.float32)
    return PointerHead(weight.reshape(len(bias), -1), bias, msgspec.json.decode(stored["settings"], type=Temperatures))


def _floats(tensors: Mapping[str, Any], name: str) -> Floats:
    tensor = tensors.get(name)
    if not isinstance(tensor, Tensor) or not (tensor.format in PLAIN_FORMATS or tensor.quantized):
        raise ValueError(f"its head has no float tensor {name}")
    return tensor.to_float32()


def _spelled(text: str) -> str:
    return _outline(json.loads(text), "") if isinstance(text, Structured) else text


def _outline(content: Any, indent: str) -> str:
    """Write objects as `key: value` lines and arrays as `- item` lines, with what they nest indented."""
    if not isinstance(content, dict | list):
        return "" if content is None else str(content)
    lines, length = [], 0
    for key, item in content.items() if isinstance(content, dict) else enumerate(content):
        text, nests = _outline(item, indent + "  "), isinstance(item, dict | list)
        if isinstance(content, list):
            lines.append(f"{indent}- {text.lstrip() if nests else text}")
        else:
            lines.append(f"{indent}{key}:\n{text}" if nests else f"{indent}{key}: {text}")
        length += len(lines[-1])
        if length > MAX_CHARACTERS:
            raise RequestError(f"with its indentation, a JSON value has over {MAX_CHARACTERS:,} characters; flatten it")
    return "\n".join(lines)
