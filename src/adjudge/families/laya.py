"""Laya's prompt and readout. A sequence is CLS, instructions, SEP, a marked span per option, SEP, state, SEP."""

import math
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from adjudge.checkpoint.location import LAYA_CONFIG, Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.decisions.questions import BUCKETS, QUESTION_TYPES, Question
from adjudge.decisions.request import Budget
from adjudge.decisions.results import CollapsedOptions, Cut
from adjudge.errors import quote
from adjudge.families.family import (
    EncoderFamily,
    Prompt,
    Reading,
    State,
    in_callers_order,
    over_budget,
    softmax,
    state_over_budget,
    too_many_options,
)
from adjudge.families.laya_files import NOUL_DESCRIPTIONS, folder_configs, gguf_configs, open_laya_files
from adjudge.models.blocks import IDS
from adjudge.models.laya import TYPES, laya
from adjudge.plan.batch import Ints, Outputs, TokenSequence, as_ints
from adjudge.plan.ops import GROUPS, POSITIONS

# The official runtime's constants, in tokens.
_OPTION_LIMIT = 48
_INSTRUCTIONS_RESERVE = 16  # options are cut to leave this much of head_max_len
_LEAST_SPAN = 4
_LEAST_INSTRUCTIONS = 8

# Callers ask the same few questions about state after state.
_REMEMBERED_QUESTIONS = 1024
_REMEMBERED_CHARACTERS = 4_000


class _Head(msgspec.Struct, frozen=True):
    """The part of a sequence that comes before the state."""

    ids: Ids
    selected: tuple[int, ...]  # the first token, then the markers
    span_lengths: list[int]
    cut: Cut
    collapsed: CollapsedOptions | None


class Laya(EncoderFamily):
    name = "laya"
    gguf_names = (("llama.cpp", "laya"),)

    def __init__(self, location: Location, literal_text: bool) -> None:
        super().__init__(location, literal_text)
        files = open_laya_files(location, literal_text)
        config, encoder, weights = files.config, files.encoder, files.weights
        self._parallel = config.option_layout == "parallel"
        self.plan, self._act_head = laya(weights, encoder, config.head_layers, files.actions, self._parallel)
        self.parameters = weights.parameters
        self.max_positions = encoder.max_position_embeddings
        self.budget = Budget(min(config.max_len, self.max_positions), config.head_max_len)
        self.tokenizer, self._encode_words = files.tokenizer, files.encode_words
        (_, self._cls), (_, self._sep), (self._mask_text, self._mask) = files.specials
        # Through a proxy, since a cycle would keep the weights until the collector runs.
        self._remembered_head = lru_cache(_REMEMBERED_QUESTIONS)(partial(Laya._head, weakref.proxy(self)))
        # Every sequence takes a slice.
        self._types = {kind: np.full(self.max_positions, i, np.int32) for i, kind in enumerate(QUESTION_TYPES)}
        by_type = dict(zip(QUESTION_TYPES, config.temperature, strict=True))
        stated = {bucket: by_type[kind] for kind in QUESTION_TYPES for bucket in BUCKETS if bucket.startswith(kind)}
        stated |= config.temperature_by_options or {}
        self._temperatures = {bucket: _usable_temperature(stated[bucket]) for bucket in BUCKETS}

    @classmethod
    def recognises(cls, location: Location) -> bool:
        return (location.folder / LAYA_CONFIG).exists()

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        folder_configs(folder)

    @classmethod
    def check_gguf(cls, gguf: Gguf) -> None:
        gguf_configs(gguf)

    def encode_state(self, text: str) -> Ids:
        return self._encode_words(self._unmasked(text))

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        max_len, head_max_len = budget.max_len, budget.head_max_len
        assert max_len and head_max_len
        if len(question.options) >= max_len:  # refused before so many are tokenized
            raise _markers_do_not_fit(question, max_len)
        make_head = self._remembered_head if question.characters < _REMEMBERED_CHARACTERS else self._head
        head = make_head(question, head_max_len, bool(budget.allow_truncation))
        room = max(0, max_len - len(head.ids) - 1)
        if not budget.allow_truncation:
            if len(state.ids) > room:
                raise state_over_budget(question, state, room, max_len)
            if len(head.ids) >= max_len:
                problem = f"the question alone has {len(head.ids) + 1:,} tokens, and max_len is {max_len:,}"
                raise over_budget(question, problem, "raise --max-len")
        if head.selected[-1] >= max_len:
            raise _markers_do_not_fit(question, max_len)

        kept = state.fitted(room)
        ids = (head.ids + kept + (self._sep,))[:max_len]
        inputs = {IDS: as_ints(ids), TYPES: self._types[question.type][: len(ids)]}
        if self._parallel:
            inputs |= _parallel_layout(head.selected[1], head.span_lengths, len(ids))
        clipped = max(0, len(head.ids) - 1 - max_len)
        cut = Cut(len(state.ids) - len(kept), head.cut.instructions, head.cut.options + clipped)
        return Prompt([TokenSequence(head.selected, **inputs)], cut, head.collapsed)

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        ((scores, *projected),) = outputs
        logits: list[float] = scores[1:, 0].tolist()
        act_probability = None
        if self._act_head:
            act_probability = softmax(self._act_head.logits(projected[0][0], softmax(logits)))[0]
        return Reading(in_callers_order(question, logits), self._temperatures[question.bucket], act_probability)

    def _head(self, question: Question, head_max_len: int, allow_truncation: bool) -> _Head:
        whole_instructions = self._encode(f"{question.type} question: {question.instructions}")
        whole_spans = [(self._mask, *self._encode(f" {text}")) for text in _option_texts(question)]
        spans = [span[: 1 + _OPTION_LIMIT] for span in whole_spans]
        span_limit = None
        if head_max_len - _total(spans) < _INSTRUCTIONS_RESERVE:
            span_limit = max(_LEAST_SPAN, (head_max_len - _INSTRUCTIONS_RESERVE) // len(spans))
            spans = [span[:span_limit] for span in spans]
        if not allow_truncation:
            _refuse_head_cuts(question, whole_instructions, whole_spans, spans, head_max_len)
        instructions = whole_instructions[: max(_LEAST_INSTRUCTIONS, head_max_len - _total(spans))]
        lengths, distinct = list(map(len, spans)), len(set(spans))
        return _Head(
            ids=(self._cls, *instructions, self._sep, *chain.from_iterable(spans), self._sep),
            selected=(0, *accumulate(lengths[:-1], initial=len(instructions) + 2)),
            span_lengths=lengths,
            cut=Cut(0, len(whole_instructions) - len(instructions), _total(whole_spans) - _total(spans)),
            collapsed=CollapsedOptions(len(spans), distinct, span_limit) if distinct < len(spans) else None,
        )

    def _encode(self, text: str) -> Ids:
        return self.tokenizer.encode_recurring(self._unmasked(text))

    def _unmasked(self, text: str) -> str:
        return text if self.literal_text else text.replace(self._mask_text, " ")


def _option_texts(question: Question) -> list[str]:
    """Return the options' texts in the order of the prompt's slots."""
    if question.type == "choice":
        texts = [option.text for option in question.options]
    else:
        defaults = NOUL_DESCRIPTIONS if question.type == "noul" else [""] * len(question.options)
        pairs = zip(question.options, defaults, strict=True)
        texts = [f"{option.label}: {option.description or default}" for option, default in pairs]
    return [texts[i] for i in question.order] if question.order else texts


def _total(spans: list[Ids]) -> int:
    return sum(map(len, spans))


def _refuse_head_cuts(question: Question, instructions: Ids, whole: list[Ids], spans: list[Ids], limit: int) -> None:
    for slot, span in enumerate(whole):
        if len(span) - 1 > _OPTION_LIMIT:
            option = question.options[question.order[slot] if question.order else slot]
            problem = f"the option {quote(option.key)} has {len(span) - 1:,} tokens, and the limit is {_OPTION_LIMIT}"
            raise over_budget(question, problem, "shorten it")
    if spans != whole:
        needed = _total(whole) + max(_INSTRUCTIONS_RESERVE, len(instructions))
        problem = f"its options have {_total(whole):,} tokens, too many for head_max_len {limit:,}"
        raise too_many_options(question, problem, f"shorten them, raise --head-max-len to {needed:,}")
    needed = len(instructions) + _total(spans)
    if needed > limit:
        problem = f"its instructions and options have {needed:,} tokens, and head_max_len is {limit:,}"
        refuse = too_many_options if _total(spans) > len(instructions) else over_budget
        raise refuse(question, problem, "shorten them, raise --head-max-len")


def _markers_do_not_fit(question: Question, max_len: int) -> Exception:
    problem = f"its {len(question.options):,} options do not fit in max_len {max_len:,}"
    return too_many_options(
        question, problem, "use fewer, or raise --max-len and --head-max-len", truncation_helps=False
    )


def _parallel_layout(start: int, span_lengths: list[int], length: int) -> dict[str, Ints]:
    """Every span is numbered from `start` and is a group of its own, so the order of the options cannot matter."""
    after = start + max(span_lengths)
    spans = (range(start, start + count) for count in span_lengths)
    positions = [*range(start), *chain.from_iterable(spans), *range(after, after + length)]
    groups = np.repeat([0, *range(1, len(span_lengths) + 1), 0], [start, *span_lengths, length])
    return {POSITIONS: np.array(positions[:length], np.int32), GROUPS: groups[:length].astype(np.int32)}


def _usable_temperature(stated: Any) -> float:
    """Read a temperature as the official runtime does: clamped, and 1 where it is not a finite number."""
    try:
        value = math.nan if isinstance(stated, bool) else float(stated)
    except (TypeError, ValueError, OverflowError):
        return 1.0
    return min(5.0, max(0.5, value)) if math.isfinite(value) else 1.0
