"""Send each prompt to the language model that suits it: `python examples/route_prompts.py [MODEL]`."""

import sys
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

import adjudge


class Topic(Enum):
    CODE = "programming"
    MATH = "mathematics"
    CHAT = "small talk"


@dataclass
class Route:
    topic: Annotated[Topic, "This message is about"]


MODELS = {Topic.CODE: "coder", Topic.MATH: "reasoner", Topic.CHAT: "small"}
WHEN_UNSURE, SURE = "large", 0.6
PROMPTS = [
    "Why does my Python loop raise IndexError?",
    "Prove that the square root of two is irrational.",
    "Good morning! How was your weekend?",
]

with adjudge.load(*sys.argv[1:2]) as model:
    for prompt, result in zip(PROMPTS, model.decide_many(PROMPTS, Route), strict=True):
        confidence = result.answers["topic"].answer_confidence
        chosen = MODELS[result.value.topic] if confidence >= SURE else WHEN_UNSURE
        print(f"{chosen} ({confidence:.0%}): {prompt}")
