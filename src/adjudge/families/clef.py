"""Cloudflare's Clef: one causal sequence lists a request's questions as fields, and a head of its own reads them."""

import json
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.gguf import Gguf, read_gguf
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.decisions.content import Structured, as_given
from adjudge.decisions.questions import Option, Question
from adjudge.errors import CheckpointError
from adjudge.families.causal import Ending
from adjudge.families.family import Reading, in_callers_order
from adjudge.families.gguf_readout import (
    llama_cpp_prefix,
    metadata_under,
    reading_readout,
    readout_metadata,
    stored_readout,
)
from adjudge.families.joint import JointFamily, Questions
from adjudge.families.qwen_chat import TURN_END, has_any
from adjudge.models.clef import HEAD_TENSORS, ClefHead, ClefHeadConfig, SchemaField, read_head_tensors
from adjudge.plan.batch import Outputs
from adjudge.plan.ops import Plan

_HEAD_CONFIG, _HEAD_WEIGHTS = "joint_head_config.json", "joint_head.safetensors"
_TYPE_ROWS = {"noul": 0, "choice": 1, "score": 2}
_NOUL_DESCRIPTIONS = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}
_CLOSING = f"\n{TURN_END}JOINT SCHEMA DECISIONS:"


class _FieldList(NamedTuple):
    ids: Ids  # all that follows the state
    fields: list[SchemaField]  # whose spans count from the first of those


class Clef(JointFamily):
    name = "clef"
    files = (_HEAD_CONFIG, _HEAD_WEIGHTS)
    gguf_names = (("adjudge", name), ("llama.cpp", name))
    gguf_head = HEAD_TENSORS
    template_phrases = ("ALLOWED OPTIONS:", "JOINT SCHEMA DECISIONS:")
    usual_max_len = 16_384
    reads_every_token = has_heavy_readout = True
    system = (
        "Read the complete state and schema. Decide every field jointly. "
        "Each answer must be exactly one of that field's allowed options."
    )

    def __init__(self, location: Location, literal_text: bool) -> None:
        if location.file:
            gguf = read_gguf(location.file)
            with reading_readout(location.file):
                config, weights = self._gguf_config(gguf), gguf.weights
        else:
            config = read_config(location.folder / _HEAD_CONFIG, ClefHeadConfig)
            weights = read_head_tensors(location.folder / _HEAD_WEIGHTS, config)
        super().__init__(location, literal_text)
        if config.hidden_size != self.decoder.hidden_size:
            problem = f"it reads {config.hidden_size:,} values, and the model has {self.decoder.hidden_size:,}"
            raise CheckpointError(f"the head in {weights.path} does not fit: {problem}; use the model's own head")
        self._head, self._token_rows = ClefHead(config, weights), self.decoder.head
        self.parameters += sum(tensor.size for tensor in self._head.tensors.values())

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return has_any(location, cls.files)

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        read_config(folder / _HEAD_CONFIG, ClefHeadConfig)
        super().check_configs(folder)

    def trace(self, context: int) -> Plan:
        trace, hidden = self.decoder.backbone(context)
        return replace(trace.plan(self._head.trace(trace, hidden)), prefill_only=True)

    def gguf_metadata(self) -> dict[str, Any]:
        return readout_metadata(self.name, self._head.config)

    def gguf_tensors(self) -> dict[str, Tensor]:
        return self._head.tensors

    @cached_property
    def _opening(self) -> Ids:
        return super()._opening + self.tokenizer.encode("STATE:\n")

    def _state_text(self, text: str) -> str:
        return _spelled(text)

    def _joint_ending(self, questions: Questions) -> Ending:
        return Ending.read_last(self._field_list(questions).ids)

    def _read_joint(self, questions: Questions, outputs: Outputs) -> dict[str, Reading]:
        ids, fields = self._field_list(questions)
        tokens = np.array(ids, np.int32)
        spans = [span for field in fields for span in field.options]
        lexical = np.array([self._token_rows[tokens[span]].to_float32().mean(axis=0) for span in spans])
        logits = self._head.logits(outputs[0], len(ids), fields, lexical).tolist()
        bounds = pairwise(np.cumsum([0, *(len(field.options) for field in fields)]))
        return {
            question.id: Reading(in_callers_order(_ordered(question), logits[start:end]))
            for question, (start, end) in zip(questions, bounds, strict=True)
        }

    def _field_list(self, questions: Questions) -> _FieldList:
        """Each piece is tokenized apart, as in the publisher's code."""
        own, fields = self.tokenizer.encode_recurring, []
        ids = list(own("\n\nSCHEMA FIELDS:\n"))

        def span(text: str) -> slice:
            start = len(ids)
            ids.extend(self._encode(text))
            return slice(start, len(ids))

        for number, question in enumerate(questions, 1):
            ids += self._encode(f"\nFIELD {number}\nID: {question.id}\nTYPE: {question.type}\nINSTRUCTION: ")
            instructions, options = span(_spelled(question.instructions)), []
            ids += own("\nALLOWED OPTIONS:\n")
            for place, index in enumerate(_ordered(question).order or (), 1):
                ids += own(f"OPTION {place}: ")
                options.append(span(_option_json(question, question.options[index])))
                ids += own("\n")
            ids += own("END FIELD\n")
            fields.append(SchemaField(_TYPE_ROWS[question.type], instructions, options))
        return _FieldList((*ids, *own(_CLOSING)), fields)

    def _gguf_config(self, gguf: Gguf) -> ClefHeadConfig:
        stored = stored_readout(gguf)
        if stored:
            return msgspec.json.decode(stored["settings"], type=ClefHeadConfig)
        self._require_prompt(gguf)
        return ClefHeadConfig.from_gguf(metadata_under(gguf, llama_cpp_prefix(gguf)), gguf.weights)


def _ordered(question: Question) -> Question:
    """Return it with the order of its options in the prompt. Choices go by name, and a noul has true first."""
    order = list(range(len(question.options)))
    if question.type != "score":
        order.sort(key=lambda index: question.options[index].key, reverse=question.type == "noul")
    return msgspec.structs.replace(question, order=question.order or tuple(order))


def _option_json(question: Question, option: Option) -> str:
    description = as_given(option.description)
    if question.type == "noul" and not option.is_described:
        description = _NOUL_DESCRIPTIONS[option.key] if option.label == option.key else option.label
    return _compact({"option_id": option.key} | ({} if description is None else {"description": description}))


def _spelled(text: str) -> str:
    return _compact(json.loads(text)) if isinstance(text, Structured) else text


def _compact(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
