"""What the routes that embed, rerank and classify share: their controls, and the call that a body becomes."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from adjudge.errors import EmptyTextError, RequestError
from adjudge.server.protocols.call import Context
from adjudge.tasks.texts import TextRequest, TextResult, TextTask

# A text, one text's token ids, or a list of texts in either form.
EmbedInputs = str | list[str | int | list[int]]


class EncoderControls(Struct, kw_only=True):
    """`truncate` is TEI's name for `allow_truncation`, and `truncation_direction` the side that a cut takes from."""

    model: str | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    allow_truncation: bool | None = None
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    def for_texts(self, texts: Sequence[object], field: str, context: Context) -> dict[str, Any]:
        """Return the fields of a `TextRequest`. `field` is the key of the body that held the texts."""
        check_text_count(texts, field, context)
        side = self.truncation_direction
        return {
            "texts": texts,
            "allow_truncation": self.truncate if self.allow_truncation is None else self.allow_truncation,
            "keeps_end": None if side is None else side.lower() == "left",
            "priority": self.priority or 0,
        }


class EncoderCall(Struct):
    kind: Literal["embed", "rerank", "classify"]
    task: TextTask[Any]
    request: TextRequest
    render: Callable[[TextResult], object]


def check_text_count(texts: Sequence[object], field: str, context: Context) -> None:
    if not texts:
        raise EmptyTextError(f'"{field}" is empty; give at least one text')
    limit = context.limits.max_states
    if len(texts) > limit:
        raise RequestError(f'"{field}" has {len(texts):,} texts, and --max-states is {limit:,}; split the call')


def listed_inputs(inputs: EmbedInputs) -> Sequence[object]:
    is_one = isinstance(inputs, str) or (inputs and all(isinstance(each, int) for each in inputs))
    return [inputs] if is_one else inputs


def ranked(scores: Sequence[float]) -> list[tuple[int, float]]:
    """Return each score with its index, the best first. Equal ones keep their order."""
    return sorted(enumerate(scores), key=lambda entry: -entry[1])
