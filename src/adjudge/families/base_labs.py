"""Base Labs' joey, elephant and mammoth: lettered options, read from the letters' logits at the start of the reply.

The state is one block of bidirectional attention and each question another, so a state is computed once.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

import msgspec
import numpy as np

from adjudge.checkpoint.config import Positive, read_config
from adjudge.checkpoint.location import BASE_LABS_READOUT, BASE_LABS_TEMPERATURES, TRANSFORMERS_CONFIG, Location
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.decisions.content import Blank, Structured
from adjudge.decisions.questions import Question
from adjudge.errors import CheckpointError
from adjudge.families.causal import Ending, label_tokens, shown_options
from adjudge.families.family import Reading, in_callers_order
from adjudge.families.gguf_readout import reading_readout, readout_metadata, stored_readout
from adjudge.families.qwen_chat import TURN_END, QwenChatFamily, has_any, instructions_or
from adjudge.plan.batch import Outputs

_LABELS = 256
_DEFAULT_INSTRUCTIONS = {
    "choice": "Which option applies to the state?",
    "score": "Which level describes the state?",
    "noul": "Is the statement true, or is the answer to the question yes?",
}
_NOUL_DESCRIPTIONS = {
    "true": "the statement is true / the answer is yes",
    "false": "the statement is false / the answer is no",
}


class _AttentionModes(msgspec.Struct, forbid_unknown_fields=True):
    full_attention: Literal["block_bidirectional", "causal"] = "causal"
    linear_attention: Literal["causal"] = "causal"


class _Overrides(msgspec.Struct, forbid_unknown_fields=True):
    readout: Literal["slot_lm"]
    attention: _AttentionModes = msgspec.field(default_factory=_AttentionModes)


class _OverridingConfig(msgspec.Struct):
    modeling_overrides: _Overrides


class _TemperatureFile(msgspec.Struct):
    temperatures: dict[str, Positive] = {}  # by "type:options", or by type


class _BaseLabsSettings(msgspec.Struct):
    causal: bool
    temperatures: dict[str, Positive]


class BaseLabs(QwenChatFamily):
    name = "base-labs"
    files = (BASE_LABS_READOUT,)  # another converter's GGUF names no family, and needs this and config.json beside it
    gguf_names = (("adjudge", name),)
    usual_max_len = 16_384
    state_ends_block = True
    system = (
        "Apply the question to the state. Choose exactly one of the listed options. "
        "Respond with only its uppercase letter, with no explanation or reasoning."
    )
    before_state, after_state = "<state>\n", "\n</state>\n\n"

    def __init__(self, location: Location, literal_text: bool) -> None:
        self._settings = _read_settings(location)
        super().__init__(location, literal_text, self._settings.causal)
        self._labels = label_tokens(self.tokenizer.encode, _LABELS)
        tokens = list(self._labels.values())
        if not self._labels.keys() >= set(ascii_uppercase) or max(tokens) >= self.decoder.vocabulary_size:
            problem = "does not match a Base Labs model: its labels are not one token each"
            raise CheckpointError(f"{self.tokenizer.path} {problem}")
        self._label_rows = self.decoder.head[np.array(tokens, np.int32)].to_float32()

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return has_any(Location(location.name, location.folder), cls.files)

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        _is_causal(folder)
        super().check_configs(folder)

    def gguf_metadata(self) -> dict[str, Any]:
        return readout_metadata(self.name, self._settings)

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        count, temperatures = len(question.options), self._settings.temperatures
        # Unlike `@`, einsum wakes no BLAS threads, which would spin against the kernels' own.
        logits = np.einsum("h,lh->l", outputs[0][0][0], self._label_rows[:count], dtype=np.float64)
        temperature = temperatures.get(f"{question.type}:{count}", temperatures.get(question.type, 1.0))
        return Reading(in_callers_order(_yes_first(question), logits.tolist()), temperature)

    @property
    def _most_options(self) -> int:
        return len(self._labels)

    def _state_text(self, text: str) -> str:
        return _spelled(text) if isinstance(text, Structured) else text

    def _endings(self, question: Question) -> list[Ending]:
        labels, lines = list(self._labels)[: len(question.options)], []
        for label, option in zip(labels, shown_options(_yes_first(question)), strict=True):
            name = f"level {option.key}" if question.type == "score" else option.label
            description = _spelled(option.description)
            if question.type == "noul" and not option.description and not isinstance(option.description, Blank):
                description = _NOUL_DESCRIPTIONS[option.key]
            lines.append(f"{label}. {name}: {description}" if description else f"{label}. {name}")
        header = "Rate the state:" if question.type == "score" else "Question:"
        instructions = _spelled(instructions_or(question, _DEFAULT_INSTRUCTIONS[question.type]))
        word = "letter" if len(labels) <= len(ascii_uppercase) else "label"
        options, request = "\n".join(lines), f"Answer with one {word}: {', '.join(labels)}."
        ids = self._encode(f"{header} {instructions}\n\nOptions:\n{options}\n\n{request}")
        return [Ending.read_last(ids + self.tokenizer.encode_recurring(TURN_END))]


def _read_settings(location: Location) -> _BaseLabsSettings:
    if location.file:
        with reading_readout(location.file):
            stored = stored_readout(read_gguf(location.file))
            if stored:
                return msgspec.json.decode(stored["settings"], type=_BaseLabsSettings)
    path = location.folder / BASE_LABS_TEMPERATURES
    temperatures = read_config(path, _TemperatureFile).temperatures if path.exists() else {}
    return _BaseLabsSettings(_is_causal(location.folder), temperatures)


def _is_causal(folder: Path) -> bool:
    overrides = read_config(folder / TRANSFORMERS_CONFIG, _OverridingConfig).modeling_overrides
    return overrides.attention.full_attention == "causal"


def _yes_first(question: Question) -> Question:
    return msgspec.structs.replace(question, order=question.order or (1, 0)) if question.type == "noul" else question


def _spelled(text: str) -> str:
    return json.dumps(json.loads(text), ensure_ascii=False, indent=2) if isinstance(text, Structured) else text.strip()
