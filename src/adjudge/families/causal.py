"""What the families on decoders share. A sequence starts with the state, so those of a request fork after it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any, ClassVar, NamedTuple

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer import Ids, Tokenizer
from adjudge.checkpoint.text.tokenizer_files import open_tokenizer
from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.decisions.questions import Option, Question
from adjudge.decisions.request import Budget
from adjudge.decisions.results import Cut
from adjudge.errors import CheckpointError, RequestError, quote
from adjudge.families.family import Family, Prompt, State, over_budget, state_over_budget, too_many_options
from adjudge.models.blocks import IDS
from adjudge.models.decoder import check_decoder_config, is_decoder, open_decoder
from adjudge.plan.batch import TokenSequence, as_ints
from adjudge.plan.ops import Plan

MOST_OPTIONS = 255

_NOUL_WORDS = {"false": "no", "true": "yes"}
_PLACEHOLDER = "@@the user's message@@"


class Ending(NamedTuple):
    """The part of a sequence that follows the state."""

    ids: Ids
    selected: Sequence[int]

    @classmethod
    def read_last(cls, ids: Ids) -> "Ending":
        return cls(ids, [len(ids) - 1])


class CausalFamily(Family):
    """A subclass gives the tokens before the state (`_opening`), those after it (`_endings`), and `read`."""

    generates: ClassVar[bool] = False  # whether its plan ends in the language model's head, or in hidden states
    usual_max_len: ClassVar[int | None] = None  # the longest sequence that the family's own runtime takes
    state_ends_block: ClassVar[bool] = False  # under bidirectional attention: whether the state sees no question
    gguf_head: ClassVar[tuple[str, ...]] = ()  # globs of the tensors that a GGUF holds for the family's own head

    def __init__(self, location: Location, literal_text: bool, causal: bool = True) -> None:
        """Unless `causal`, the softmax layers see whole blocks."""
        super().__init__(location, literal_text)
        self.decoder, self.tokenizer = open_decoder(location, causal, self.gguf_head), open_tokenizer(location)
        self.parameters, self.max_positions = self.decoder.parameters, self.decoder.max_positions
        self.budget = Budget(min(self.usual_max_len or self.max_positions, self.max_positions))

    @classmethod
    def recognises(cls, location: Location) -> bool:
        """Tell whether it is a language model that has all of the family's own files."""
        return all((location.folder / name).exists() for name in cls.files) and is_decoder(location)

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        check_decoder_config(folder)

    def trace(self, context: int) -> Plan:
        return replace(self.decoder.plan(context, head=self.generates), prefill_only=not self.generates)

    def gguf_metadata(self) -> dict[str, Any]:
        """Return what a GGUF of this model needs to decide as the model does."""
        raise CheckpointError(f"adjudge writes no GGUF of the family {self.name}; run {self.location.name} as it is")

    def gguf_tensors(self) -> Mapping[str, Tensor]:
        """Return the tensors of a head that is too large for a GGUF's metadata."""
        return {}

    def encode_state(self, text: str) -> Ids:
        return self._encode(text)

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        """Return a sequence for each of the question's endings. Only the state is ever cut."""
        self._check_options(question)
        endings = []
        for ending in self._endings(question):  # checked one by one, since each may repeat long instructions
            self._check_length(question, len(ending.ids), budget)
            endings.append(ending)
        start, cut = self._start(question, state, max(len(ending.ids) for ending in endings), budget)
        block_starts = [len(start)] * self.state_ends_block
        sequences = [
            TokenSequence([len(start) + i for i in selected], block_starts, **{IDS: as_ints(start + ids)})
            for ids, selected in endings
        ]
        return Prompt(sequences, cut)

    def _check_options(self, question: Question) -> None:
        most = self._most_options
        if len(question.options) > most:
            problem = f"it has {len(question.options):,} options, and this model tells at most {most} apart"
            raise too_many_options(question, problem, "use fewer", truncation_helps=False)

    def _check_length(self, question: Question, ending: int, budget: Budget) -> None:
        """Raise unless an ending of that many tokens fits the budget without a state."""
        count = len(self._opening) + ending
        for name, limit in ("max_len", budget.max_len), ("head_max_len", budget.head_max_len):
            if limit and count > limit:
                problem = f"without the state it has {count:,} tokens, and {name} is {limit:,}"
                fix = f"shorten it, or raise --{name.replace('_', '-')}"
                in_options = 2 * len(question.instructions) < question.characters
                raise (too_many_options if in_options else over_budget)(question, problem, fix, False)

    def _start(self, question: Question, state: State, ending: int, budget: Budget) -> tuple[Ids, Cut]:
        """Return the opening with as much of the state as fits before an ending of that many tokens."""
        max_len, opening = budget.max_len, self._opening
        assert max_len
        room = self._state_room(max_len - len(opening) - ending, max_len)
        if len(state.ids) > room and not budget.allow_truncation:
            raise state_over_budget(question, state, room, max_len)
        kept = state.ids if len(state.ids) <= room else self._cut(state, room)
        return opening + kept, Cut(state=len(state.ids) - len(kept))

    @property
    def _most_options(self) -> int:
        return MOST_OPTIONS

    @property
    @abstractmethod
    def _opening(self) -> Ids:
        """The tokens that come before the state."""

    @abstractmethod
    def _endings(self, question: Question) -> Iterable[Ending]:
        """Return what follows the state in each of the question's sequences."""

    def _state_room(self, left: int, max_len: int) -> int:
        return left

    def _cut(self, state: State, room: int) -> Ids:
        """Keep the start of the state. The families' own runtimes do so for an array too."""
        return state.ids[:room]

    def _encode(self, text: str) -> Ids:
        """Tokenize text that holds a caller's words."""
        return self.tokenizer.encode_literal(text) if self.literal_text else self.tokenizer.encode(text)

    def _marker(self, text: str) -> int:
        """Return the id of a special token that the prompt needs."""
        token = self.tokenizer.token_id(text)
        if token is None:
            raise CheckpointError(
                f"{self.tokenizer.path} does not match a {self.name} model: it lacks the token {text}"
            )
        return token


def shown_options(question: Question) -> list[Option]:
    """Return the options in the prompt's order. A level is labelled by its number, and a noul by default no and yes."""
    options = question.options
    if question.type == "score":
        options = tuple(Option(option.key, option.key, option.description) for option in options)
    elif question.type == "noul" and all(option.label == option.key for option in options):
        options = tuple(Option(option.key, _NOUL_WORDS[option.key], option.description) for option in options)
    return [options[i] for i in question.order or range(len(options))]


def label_tokens(encode: Callable[[str], Ids], most: int | None = MOST_OPTIONS) -> dict[str, int]:
    """Return the labels A to Z, then AA, AB and so on, that are one token, each with that token."""
    names = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
    single = ((name, ids[0]) for name, ids in zip(names, map(encode, names), strict=True) if len(ids) == 1)
    return dict(islice(single, most))


def chat_frame(tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the text before and after a lone user message, up to the reply, with thinking off."""
    message = {"role": "user", "content": _PLACEHOLDER}
    before, *rest = tokenizer.template.render([message], enable_thinking=False, thinking=False).split(_PLACEHOLDER)
    if len(rest) != 1:
        raise RequestError(f"the model's chat template does not show a user's message once: {quote(before)}")
    is_open = rest[0].endswith(("<think>", "<think>\n"))  # some models have no switch
    return before, rest[0] + "</think>\n\n" * is_open
