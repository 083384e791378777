"""Families that ask all of a request's questions in one sequence, so that each answer depends on the others."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import ClassVar

from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.decisions.results import Cut
from adjudge.errors import TokenBudgetError
from adjudge.families.causal import Ending
from adjudge.families.family import Prompt, Reading, State
from adjudge.families.qwen_chat import QwenChatFamily
from adjudge.plan.batch import Outputs, TokenSequence, as_ints

Questions = tuple[Question, ...]


class JointSequence(TokenSequence):
    """A sequence that asks several questions, and knows how to read their answers. That readout runs once for all."""

    __slots__ = ("_outputs", "_readings", "_readout")

    def __init__(self, selected: Sequence[int], ids: Ids, readout: Callable[[Outputs], dict[str, Reading]]) -> None:
        super().__init__(selected, ids=as_ints(ids))
        self._readout = readout
        self._outputs: Outputs | None = None  # that `_readings` came from. A second pass gives others
        self._readings: dict[str, Reading] = {}

    def read(self, question: Question, outputs: Outputs) -> Reading:
        if outputs is not self._outputs:
            self._readings, self._outputs = self._readout(outputs), outputs
        return self._readings[question.id]


class JointFamily(QwenChatFamily):
    """A subclass gives what follows the state (`_joint_ending`), and `_read_joint`."""

    halves: ClassVar[bool] = False  # whether questions that do not fit together are asked in two halves, and so on
    reads_every_token: ClassVar[bool] = False

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        """Return one prompt for all the state's questions that share a sequence. Any other is asked alone."""
        if question not in state.questions:
            return self._builders((question,), state, budget)[question]()
        if not state.prompts:
            state.prompts.update(self._builders(state.questions, state, budget))
        return state.prompts[question]()

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        """Read a question that was asked alone. A `JointSequence` reads any."""
        return self._read_joint((question,), outputs[0])[question.id]

    @abstractmethod
    def _joint_ending(self, questions: Questions) -> Ending: ...

    @abstractmethod
    def _read_joint(self, questions: Questions, outputs: Outputs) -> dict[str, Reading]:
        """Return each question's reading, by its id."""

    def _endings(self, question: Question) -> list[Ending]:
        return [self._joint_ending((question,))]

    def _builders(self, questions: Questions, state: State, budget: Budget) -> dict[Question, Callable[[], Prompt]]:
        """Each sequence copies the state, so it is built only once the request has proved to have room for it."""
        lengths = []
        for question in questions:
            self._check_options(question)
            lengths.append(len(self._joint_ending((question,)).ids))
            self._check_length(question, lengths[-1], budget)
        assert budget.max_len
        needed = max(lengths) if self.halves else len(self._joint_ending(questions).ids)
        if len(self._opening) + needed > budget.max_len:
            raise TokenBudgetError(
                f"the questions have {len(self._opening) + needed:,} tokens together, and max_len is "
                f"{budget.max_len:,}; ask fewer at once, or raise --max-len"
            )
        start, cut = self._start(questions[lengths.index(max(lengths))], state, needed, budget)
        builders: dict[Question, Callable[[], Prompt]] = {}
        for group, ending in self._groups(questions, budget.max_len - len(start)):
            builders |= dict.fromkeys(group, cache(partial(self._joint_prompt, group, start, ending, cut)))
        return builders

    def _groups(self, questions: Questions, room: int) -> Iterator[tuple[Questions, Ending]]:
        ending = self._joint_ending(questions)
        if len(ending.ids) <= room:
            yield questions, ending
        else:
            middle = len(questions) // 2
            yield from self._groups(questions[:middle], room)
            yield from self._groups(questions[middle:], room)

    def _joint_prompt(self, questions: Questions, start: Ids, ending: Ending, cut: Cut) -> Prompt:
        ids = start + ending.ids
        selected = range(len(ids)) if self.reads_every_token else [len(start) + i for i in ending.selected]
        return Prompt([JointSequence(selected, ids, partial(self._read_joint, questions))], cut)
