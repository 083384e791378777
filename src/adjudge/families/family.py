"""What a family of models provides: how it is recognised, its files, a prompt for each question, and a readout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import msgspec

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.sources.identity import model_digest
from adjudge.checkpoint.text.tokenizer import Ids, Tokenizer
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.decisions.results import CollapsedOptions, Cut
from adjudge.engine.job import Reduce
from adjudge.errors import TokenBudgetError, quote
from adjudge.families.gguf_readout import StatedFamily
from adjudge.models.decoder_configs import from_gguf
from adjudge.plan.batch import Outputs, TokenSequence
from adjudge.plan.ops import Plan

NO_CUT = Cut()
LEFT_OUT = -1e30  # the logit of an option that a model was not shown


class State(msgspec.Struct, frozen=True):
    ids: Ids
    keeps_end: bool
    # For a family that asks a request's questions together: all of them, and what builds each one's prompt.
    questions: tuple[Question, ...] = ()
    prompts: dict[Question, Callable[[], "Prompt"]] = {}

    def fitted(self, room: int) -> Ids:
        """Return as many of its tokens as fit the room."""
        return self.ids[max(0, len(self.ids) - room) :] if self.keeps_end else self.ids[:room]


class Prompt(msgspec.Struct, frozen=True):
    """One question's sequences. Questions that are asked together have the same prompt."""

    sequences: Sequence[TokenSequence]
    cut: Cut = NO_CUT
    collapsed: CollapsedOptions | None = None
    windows: int = 1  # of the state; each has an equal run of the sequences


class Reading(msgspec.Struct, frozen=True):
    """A model's verdict on one question."""

    logits: list[float]  # one for each option, in the caller's order
    temperature: float = 1.0
    act_probability: float | None = None
    label_mass: float | None = None
    is_strange: bool = False  # whether the state is unlike every row that a trained model learned from
    windows: Sequence["Reading"] = ()  # if the state was read in windows: those of all, of which this is the strongest

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.logits) + (self.act_probability or 0) + (self.label_mass or 0))


class Family(ABC):
    """A model's files, opened and checked. A subclass is listed in `loading/families.py`."""

    name: ClassVar[str]
    files: ClassVar[tuple[str, ...]] = ()  # its own, beside the usual configs, tokenizer and weights
    gguf_names: ClassVar[tuple[StatedFamily, ...]] = ()  # by which a GGUF says that it is of this family
    has_heavy_readout: bool = False  # whether `read` takes too long for an event loop

    # The constructor sets these.
    tokenizer: Tokenizer
    parameters: int
    budget: Budget  # the checkpoint's own
    max_positions: int  # the longest sequence that the model can take
    questions: tuple[Question, ...] = ()  # those that it stores, which a request may leave out
    reruns: bool = True  # whether `adaptive` can run its close questions again. If not, that mode is float32

    def __init__(self, location: Location, literal_text: bool) -> None:
        """With `literal_text`, a caller's text that spells a special token is read as plain text."""
        self.location, self.literal_text = location, literal_text

    @classmethod
    @abstractmethod
    def recognises(cls, location: Location) -> bool:
        """Tell whether a model is of this family. Before a download, its folder holds only the configs."""

    @classmethod
    @abstractmethod
    def check_configs(cls, folder: Path) -> None:
        """Raise unless the folder's configs describe a model that runs. It has no weights yet."""

    @classmethod
    def check_gguf(cls, gguf: Gguf) -> None:
        """Raise unless a GGUF's header describes a model that runs. Its tensors have no values yet."""
        from_gguf(gguf, causal=False)  # which a config beside the file may yet ask for

    def can_answer(self, question: Question) -> bool:
        """Tell whether the question is of a kind that `prompt` takes."""
        return True

    @property
    def backbone(self) -> "Family":
        """The family whose plan an engine runs. A trained model's is its base."""
        return self

    def spell_state(self, text: str) -> str:
        """Return a request's state as this family writes it, for `encode_state`."""
        return text

    @abstractmethod
    def encode_state(self, text: str) -> Ids: ...

    @abstractmethod
    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        """Build a question's sequences. Raise TokenBudgetError rather than cut, unless the budget allows it."""

    @property
    def reduce(self) -> Reduce | None:
        """What shrinks a decoder's outputs before `read` gets them, if they are too large to keep."""
        return None

    @abstractmethod
    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        """Return a logit for each option. `outputs` has an entry for each sequence of the question's prompt."""

    @cached_property
    def digest(self) -> str:
        own = tuple(name for name in self.location.family_files if name in self.files)
        return model_digest(replace(self.location, family_files=own))


class EncoderFamily(Family):
    plan: Plan


def softmax(logits: Sequence[float], temperature: float = 1.0) -> list[float]:
    largest = max(logits)
    weights = [math.exp((logit - largest) / temperature) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def in_callers_order(question: Question, logits: list[float]) -> list[float]:
    return [logit for _, logit in sorted(zip(question.order, logits, strict=True))] if question.order else logits


def over_budget(question: Question, problem: str, fix: str, truncation_helps: bool = True) -> TokenBudgetError:
    ending = ", or use --allow-truncation" if truncation_helps else ""
    return TokenBudgetError(f"question {quote(question.id)}: {problem}; {fix}{ending}")


def too_many_options(question: Question, problem: str, fix: str, truncation_helps: bool = True) -> TokenBudgetError:
    """Return the refusal of a question that would fit with fewer options."""
    narrows = question.type == "choice" and len(question.options) > 2
    refusal = over_budget(question, problem, fix, truncation_helps)
    if narrows:
        refusal = TokenBudgetError(f"{refusal}. With --shortlist EMBEDDER or --tournament, any number of options fits")
    refusal._too_many_options = narrows
    return refusal


def state_over_budget(question: Question, state: State, room: int, max_len: int) -> TokenBudgetError:
    problem = f"the state has {len(state.ids):,} tokens, and max_len {max_len:,} leaves room for {room:,}"
    refusal = over_budget(question, problem, "shorten it, raise --max-len, use --long windows")
    refusal._state_room = room
    return refusal
