"""From logits to answers, by the official runtime's formulas."""

import math
from collections.abc import Mapping
from typing import Any

from adjudge.decisions.calibration import Rule
from adjudge.decisions.questions import Question
from adjudge.decisions.results import Action, Answer, Usage
from adjudge.errors import CheckpointError, quote
from adjudge.families.family import NO_CUT, Prompt, Reading, softmax
from adjudge.settings import UNROUNDED


def answer(
    question: Question,
    reading: Reading,
    decimals: int,
    thresholds: Mapping[str, float] | None,
    rule: Rule | None = None,
) -> Answer:
    """Return a question's answer. Each number is computed from unrounded probabilities, and rounded last."""
    if not reading.is_finite:
        raise CheckpointError(
            f"question {quote(question.id)}: the model's output is not a number; its weights are damaged, "
            "or overflow at this --precision"
        )
    shares = softmax(reading.logits, reading.temperature * rule.temperature if rule else reading.temperature)
    best = max(shares)
    # With many options, rounding to all of a double's digits would take longer than the rest of this function.
    shown = shares if decimals == UNROUNDED else [round(share, decimals) for share in shares]
    fields: dict[str, Any] = {"answer_confidence": max(shown)}
    if question.type == "noul":
        fields.update(noul=shown[1], confidence=max(shown))
    else:
        keys = [option.key for option in question.options]
        fields["probabilities"] = dict(zip(keys, shown, strict=True))
        fields["confidence"] = round(_entropy_confidence(shares), decimals)
        if question.type == "choice":
            fields["choice"] = keys[shares.index(best)]
        else:
            fields["score"] = round(sum(level * share for level, share in enumerate(shares)), decimals)
            fields["legend"] = {option.key: str(option.description) for option in question.options}
    if reading.act_probability is not None:
        fields["action"] = Action(round(reading.act_probability, decimals))
    if reading.label_mass is not None:
        fields["label_mass"] = round(reading.label_mass, decimals)
    if thresholds is not None:
        threshold = thresholds.get(question.bucket, thresholds.get("default", 0.0))
        low = fields["answer_confidence"] < threshold
        fields.update(abstention="abstained" if low else "passed", abstention_threshold=threshold)
        fields["low_confidence"] = low or None
    if rule:
        fields["review"] = rule.reviews(best) or reading.is_strange
    return Answer(type=question.type, **fields)


def usage(prompts: Mapping[str, Prompt], state_tokens: int) -> Usage:
    if not prompts:
        return Usage(0, 0)
    distinct = {id(prompt): prompt for prompt in prompts.values()}  # questions that are asked together share one
    tokens = sum([each.length for prompt in distinct.values() for each in prompt.sequences])
    cuts = {name: prompt.cut for name, prompt in prompts.items() if prompt.cut != NO_CUT}
    dropped = max(cut.state for cut in cuts.values()) if cuts else 0
    return Usage(
        input_tokens=tokens,
        output_tokens=0,
        state_tokens=state_tokens,
        state_tokens_dropped=dropped,
        truncated=dropped > 0,
        truncated_questions=[name for name, cut in cuts.items() if cut.state],
        options={name: prompt.collapsed for name, prompt in prompts.items() if prompt.collapsed} or None,
        cuts=cuts or None,
        windows={name: prompt.windows for name, prompt in prompts.items() if prompt.windows > 1} or None,
    )


def _entropy_confidence(shares: list[float]) -> float:
    if len(shares) == 1:
        return 1.0
    entropy = -sum([share * math.log(share if share > 1e-12 else 1e-12) for share in shares])
    return min(1.0, max(0.0, 1 - entropy / math.log(len(shares))))
