"""What a caller gets back. A field that does not apply is None, and absent from the wire form."""

from typing import Any, Generic, Literal, TypeVar

import msgspec

from adjudge.decisions.questions import QuestionType

Value = TypeVar("Value")


class Action(msgspec.Struct, frozen=True):
    act_probability: float
    """The model's own estimate that acting on the answer is better than escalating."""


class Answer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: QuestionType
    choice: str | None = None
    """The most likely label."""
    score: float | None = None
    """The expected level, from 0 to the number of levels less one."""
    noul: float | None = None
    """The probability of yes."""
    legend: dict[str, str] | None = None
    """A score's levels, by number."""
    probabilities: dict[str, float] | None = None
    """By label or level number, in the question's order."""
    confidence: float
    """One less the normalised entropy; for a noul, the probability of the likelier side."""
    answer_confidence: float
    """The largest probability."""
    action: Action | None = None
    label_mass: float | None = None
    """A chat model's probability of replying with any option's label. When low, it wanted to say something else."""
    low_confidence: bool | None = None
    """With `min_confidence`: true when `answer_confidence` is below the threshold."""
    abstention: Literal["passed", "abstained"] | None = None
    abstention_threshold: float | None = None
    review: bool | None = None
    """From a trained or calibrated model: whether a person should check this answer."""
    model: str | None = None
    """With a fallback: the model that gave this answer."""


class Cut(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tokens that truncation took from one question's sequence."""

    state: int = 0
    instructions: int = 0
    options: int = 0


class CollapsedOptions(msgspec.Struct, frozen=True):
    """Options that the model cannot tell apart, because their tokens are equal."""

    total: int
    distinct: int
    tokens_per_option: int | None


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    input_tokens: int
    """The length of all sequences after cutting. Each holds its own copy of the state."""
    output_tokens: int
    state_tokens: int | None = None
    """The state's length before cutting."""
    state_tokens_dropped: int | None = None
    """The most that any question lost of the state."""
    truncated: bool | None = None
    """Whether the state was cut. `cuts` also covers instructions and options."""
    truncated_questions: list[str] | None = None
    options: dict[str, CollapsedOptions] | None = None
    cuts: dict[str, Cut] | None = None
    windows: dict[str, int] | None = None
    """For each question that read the state in overlapping windows, how many."""
    rerun_questions: list[str] | None = None
    """In `adaptive` precision, those that were too close to call in int8, and were answered in float32."""
    left_out: dict[str, list[str]] | None = None
    """For each choice that a shortlist or a tournament narrowed, the options that its last round lacked."""


class Result(msgspec.Struct, frozen=True):
    model: str
    answers: dict[str, Answer]
    usage: Usage

    def to_dict(self) -> dict[str, Any]:
        """The wire form, ready for `json.dumps`."""
        wire: dict[str, Any] = msgspec.to_builtins(self)
        return wire


class TypedResult(Result, Generic[Value], frozen=True):
    """The result when the questions were a class."""

    value: Value
    """The likeliest answers, as an instance of that class."""

    def to_dict(self) -> dict[str, Any]:
        """The wire form, which has no `value`."""
        return Result(self.model, self.answers, self.usage).to_dict()
