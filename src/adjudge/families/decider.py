"""The prompt and readout of Mapika's `decider` models: lettered options, and the logits of the letters after "("."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from adjudge.checkpoint.config import Positive, read_config
from adjudge.checkpoint.location import DECIDER_CONFIG, Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.gguf import read_gguf
from adjudge.decisions.content import Structured
from adjudge.decisions.questions import Question, QuestionType
from adjudge.errors import CheckpointError, RequestError
from adjudge.families.causal import CausalFamily, Ending, chat_frame, label_tokens, shown_options
from adjudge.families.family import Reading, in_callers_order
from adjudge.families.gguf_readout import reading_readout, readout_metadata, stored_readout
from adjudge.plan.batch import Outputs

# The constants of the `decider-ai` package.
_STATE_TOKENS = 32_768
_SPELLED_OPTIONS = 10  # with more, each label is put in as a token
_INDEXED_ITEMS = 8  # the items of an array this long are numbered
_LEVEL_NUMBER = re.compile(r"\A\s*-?\d+\s*:\s*")

_QUESTION_TOKENS = 4_096
_Finite = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]


class _Curve(msgspec.Struct, forbid_unknown_fields=True):
    """The temperature for n options is max(min, a + b ln n)."""

    a: _Finite
    b: _Finite
    min: Positive = 0.05


class DeciderConfig(msgspec.Struct, omit_defaults=True):
    layout: Literal["plain", "chat"] | None = None
    chat_template: bool | None = None  # true is the older spelling of the chat layout
    temperature: Positive = 1.0
    temperature_by_type: dict[QuestionType, Positive] | None = None
    temperature_by_options: _Curve | None = None
    isolated_levels: bool = False
    neutralize_none: bool = True

    def __post_init__(self) -> None:
        if self.layout == "plain" and self.chat_template:
            raise ValueError("layout is plain, and chat_template is true")
        if self.temperature_by_options and self.temperature_by_type:
            raise ValueError("temperature_by_options and temperature_by_type are both set")

    def temperature_of(self, kind: QuestionType, options: int) -> float:
        curve = self.temperature_by_options
        if curve:
            return max(curve.min, curve.a + curve.b * math.log(max(options, 2)))
        return (self.temperature_by_type or {}).get(kind, self.temperature)


class DeciderFamily(CausalFamily):
    name = "decider"
    files = (DECIDER_CONFIG,)  # a publisher's GGUF names no family, and has this beside it
    gguf_names = (("adjudge", "decider"),)
    usual_max_len = _STATE_TOKENS + _QUESTION_TOKENS

    def __init__(self, location: Location, literal_text: bool) -> None:
        self.config = config = _read_config(location)
        super().__init__(location, literal_text)
        decoder, tokenizer = self.decoder, self.tokenizer
        self._labels = label_tokens(tokenizer.encode)
        if (
            list(self._labels)[:_SPELLED_OPTIONS] != list("ABCDEFGHIJ")
            or max(self._labels.values()) >= decoder.vocabulary_size
        ):
            raise CheckpointError(f"{tokenizer.path} does not match a decider model: its labels are not one token each")
        self._label_rows = decoder.head[np.array(list(self._labels.values()), np.int32)].to_float32()
        self._before: Ids = ()
        self._after: Ids | None = None  # in the chat layout: the end of the user's turn, and the start of the answer
        if config.layout == "chat" or config.chat_template:
            try:
                if tokenizer.template.is_fallback:
                    raise RequestError("there is no chat template")
                self._before, after = map(tokenizer.encode, chat_frame(tokenizer))
            except RequestError as error:
                raise CheckpointError(f"{tokenizer.path} cannot give the chat layout: {error}") from error
            self._after = after + tokenizer.encode("Answer: (")

    def gguf_metadata(self) -> dict[str, Any]:
        return readout_metadata(self.name, self.config)

    def spell_state(self, text: str) -> str:
        return "Context:\n" + (
            json.dumps(_indexed(json.loads(text)), ensure_ascii=False) if isinstance(text, Structured) else text
        )

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        count = 2 if self._isolates(question) else len(question.options)
        hidden = np.concatenate([states for (states,) in outputs])
        # Unlike `@`, einsum wakes no BLAS threads, which would spin against the kernels' own.
        logits = np.einsum("rh,lh->rl", hidden, self._label_rows[:count], dtype=np.float64)
        temperature = self.config.temperature_of(question.type, count)
        if not self._isolates(question):
            return Reading(in_callers_order(question, logits[0].tolist()), temperature)
        # The logarithms of each level's yes, whose softmax is each yes over their sum.
        with np.errstate(invalid="ignore"):  # `answer` reports what is not a number
            return Reading((-np.logaddexp(0, (logits[:, 0] - logits[:, 1]) / temperature)).tolist())

    @property
    def _most_options(self) -> int:
        return len(self._labels)

    @property
    def _opening(self) -> Ids:
        return self._before

    def _state_room(self, left: int, max_len: int) -> int:
        return left if max_len > _STATE_TOKENS + _QUESTION_TOKENS else min(left, _STATE_TOKENS)

    def _isolates(self, question: Question) -> bool:
        return self.config.isolated_levels and question.type == "score"

    def _endings(self, question: Question) -> Iterator[Ending]:
        if self._isolates(question):
            for option in question.options:
                proposal = f"Proposed answer: {_LEVEL_NUMBER.sub('', option.description)}"
                yield self._ending(f"{question.instructions}\n{proposal}\nDoes the proposed answer fit?", ["no", "yes"])
        else:
            options, is_score = shown_options(question), question.type == "score"
            texts = [f"{option.label}: {option.description}" if is_score else option.text for option in options]
            yield self._ending(
                question.instructions, list(map(_neutral, texts)) if self.config.neutralize_none else texts
            )

    def _ending(self, instructions: str, options: list[str]) -> Ending:
        """Return one question after its state, tokenized in the pieces that the model was trained on."""
        header, answer = f"\n\nQuestion: {instructions}\nOptions:", "\nAnswer: ("
        if len(options) > _SPELLED_OPTIONS:
            bracket, ids = self.tokenizer.encode("\n("), self._encode(header)
            for label, text in zip(self._labels.values(), options, strict=False):
                ids += (*bracket, label, *self._encode(f") {text}"))
            return Ending.read_last(ids + (self._after or self.tokenizer.encode(answer)))
        lines = "".join(f"\n({label}) {text}" for label, text in zip(self._labels, options, strict=False))
        if self._after:
            return Ending.read_last(self._encode(header) + self._encode(lines) + self._after)
        return Ending.read_last(self._encode(header + lines + answer))


def _read_config(location: Location) -> DeciderConfig:
    stored = stored_readout(read_gguf(location.file)) if location.file else {}
    if not location.file or not stored:
        return read_config(location.folder / DECIDER_CONFIG, DeciderConfig)
    with reading_readout(location.file):
        return msgspec.json.decode(stored["settings"], type=DeciderConfig)


def _neutral(option: str) -> str:
    """Reword an option that early models learnt as a signal to abstain, whatever the state."""
    words = option.strip().lower()
    is_signal = words.startswith("none of the above") or words in ("none", "n/a", "none of these")
    return "not listed here" if is_signal else option


def _indexed(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _indexed(value) for key, value in content.items()}
    if not isinstance(content, list):
        return content
    items = list(map(_indexed, content))
    if len(items) < _INDEXED_ITEMS:
        return items
    return [{"_index": i} | (item if isinstance(item, dict) else {"value": item}) for i, item in enumerate(items)]
