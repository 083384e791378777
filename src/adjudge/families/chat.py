"""Decisions from any chat model: the probabilities of the options' letters as the first token of its reply."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.questions import Question
from adjudge.engine.job import Reduce
from adjudge.families.causal import CausalFamily, Ending, chat_frame, label_tokens, shown_options
from adjudge.families.family import Reading, State, in_callers_order
from adjudge.plan.batch import Outputs

# The message is tokenized in parts that each start with a space. No tokenizer joins a space to the word before it, so
# the parts have the tokens that the whole would have.
_BEFORE_STATE = "Context:"
_AFTER_STATE = "\n\nQuestion:"
_AFTER_OPTIONS = "\n\nReply"
_CLOSING = " with only the letter of the best option."


class _Frame(NamedTuple):
    opening: Ids
    closing: Ids
    labels: dict[str, int]


class ChatModel(CausalFamily):
    name = "chat"
    generates = True

    def encode_state(self, text: str) -> Ids:
        return _continuing(self._encode, f" {text}{_AFTER_STATE}")

    def gguf_metadata(self) -> dict[str, Any]:
        return {}

    @property
    def reduce(self) -> Reduce:
        return self._label_logprobs

    def _label_logprobs(self, _index: int, _positions: Sequence[int], logits: Floats) -> Floats:
        """Turn [selected, vocabulary] logits into the logarithm of each label's probability."""
        logits = logits - logits.max(axis=1, keepdims=True)
        total = np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)
        return np.asarray(logits[:, list(self._frame.labels.values())] - np.log(total), np.float32)

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        logs = outputs[0][0][0, : len(question.options)].astype(np.float64)
        return Reading(in_callers_order(question, logs.tolist()), label_mass=min(float(np.exp(logs).sum()), 1.0))

    @cached_property
    def _frame(self) -> _Frame:
        """The tokens around a question, made on first use so that a model with a broken template still generates."""
        tokenizer, (before, after) = self.tokenizer, chat_frame(self.tokenizer)
        closing = _continuing(tokenizer.encode, _CLOSING + after)
        # A SentencePiece model starts a reply with a space, as it starts any text.
        spaced = tokenizer.prefixes_space and not after[-1:].isspace()

        def added(label: str) -> Ids:
            ids = _continuing(tokenizer.encode, _CLOSING + after + " " * spaced + label)
            return ids[len(closing) :] if ids[: len(closing)] == closing else ()

        opening = tokenizer.with_bos(tokenizer.encode(before + _BEFORE_STATE))
        return _Frame(opening, closing, label_tokens(added))

    @property
    def _most_options(self) -> int:
        return len(self._frame.labels)

    @property
    def _opening(self) -> Ids:
        return self._frame.opening

    def _endings(self, question: Question) -> list[Ending]:
        texts = [option.description if question.type == "score" else option.text for option in shown_options(question)]
        lines = "".join(f"\n{label}. {text}" for label, text in zip(self._frame.labels, texts, strict=False))
        ids = _continuing(self._encode, f" {question.instructions}\nOptions:{lines}{_AFTER_OPTIONS}")
        return [Ending.read_last(ids + self._frame.closing)]

    def _cut(self, state: State, room: int) -> Ids:
        """Cut the state but for its last tokens, which introduce the question."""
        end = min(room, len(_continuing(self.tokenizer.encode, _AFTER_STATE)))
        return state.fitted(room) if state.keeps_end else state.ids[: room - end] + state.ids[len(state.ids) - end :]


def _continuing(encode: Callable[[str], Ids], text: str) -> Ids:
    """Tokenize a text as it would be after a word. Some tokenizers treat the start of a text apart."""
    return encode(f"a{text}")[len(encode("a")) :]
