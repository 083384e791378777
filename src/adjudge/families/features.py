"""A model as the base of trained heads: it gives a vector of features for each state."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adjudge.checkpoint.location import Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.engine.job import Reduce
from adjudge.families.embedder import Embedder
from adjudge.families.family import EncoderFamily, Family, Prompt, Reading, State
from adjudge.plan.batch import Outputs
from adjudge.plan.ops import Linear, Plan, RowKind

_MOST_COLUMNS = 1024  # of a decision model's features, each of which is stored for every labelled row


class Features(NamedTuple):
    vector: Floats  # [1, width]
    logits: Floats | None  # [1, options]: a decision model's own


class FeatureFamily(Family):
    """An embedder's features are the state's embedding, and serve every question.

    A decision model's belong to one question. They are the mean of the hidden states that its answer is read from.
    """

    name = "features"
    reruns = False  # a head magnifies the error of int8 by a factor of its own

    def __init__(self, base: Family, location: Location | None = None) -> None:
        super().__init__(location or base.location, base.literal_text)
        self.base = base
        self.tokenizer, self.parameters = base.tokenizer, base.parameters
        self.budget, self.max_positions = base.budget, base.max_positions
        self.has_heavy_readout = base.has_heavy_readout
        self._backbone = base
        if isinstance(base, EncoderFamily) and not self.embeds:
            self._run_instead(_with_hidden_states(base.plan))

    @classmethod
    def recognises(cls, location: Location) -> bool:
        """It is made from another family, and has no files."""
        return False

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        pass

    @property
    def backbone(self) -> Family:
        return self._backbone

    @property
    def embeds(self) -> bool:
        return isinstance(self.base, Embedder)

    def spell_state(self, text: str) -> str:
        return self.base.spell_state(text)

    def encode_state(self, text: str) -> Ids:
        return self.base.encode_state(text)

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        if isinstance(self.base, Embedder):
            return self.base.lone_state(question, state, budget)
        return self.base.prompt(question, State(state.ids, state.keeps_end), budget)  # whatever else is asked

    @property
    def reduce(self) -> Reduce | None:
        return self._reduce_beside_features if self.base.reduce else None

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        """Return a decision model's own reading."""
        if isinstance(self.base, EncoderFamily):
            outputs = [each[: len(self.base.plan.outputs)] for each in outputs]
        elif self.base.reduce:
            outputs = [(matrix[:, :-_MOST_COLUMNS],) for (matrix,) in outputs]
        return self.base.read(question, outputs)

    def features(self, question: Question, outputs: Sequence[Outputs]) -> Features:
        base = self.base
        if isinstance(base, Embedder):
            return Features(base.directions([outputs[0][: len(base.plan.outputs)]], base.state_prompt), None)
        states = np.concatenate([each[-1] for each in outputs])
        if base.reduce:
            states = states[:, -_MOST_COLUMNS:]
        elif states.shape[1] > _MOST_COLUMNS:
            states = _spaced_columns(states)
        reading = FeatureFamily.read(self, question, outputs)
        logits = np.array([reading.logits], np.float32) / np.float32(reading.temperature)
        return Features(states.mean(axis=0, keepdims=True), logits)

    def _run_instead(self, plan: Plan) -> None:
        """Have the engine run the base's plan with further outputs."""
        backbone = copy(self.base)
        assert isinstance(backbone, EncoderFamily)
        backbone.plan = plan
        self._backbone = backbone

    def _reduce_beside_features(self, index: int, positions: Sequence[int], logits: Floats) -> Floats:
        """A language model's logits are a linear map of its hidden state, so a sample of them stands for that."""
        assert self.base.reduce
        return np.concatenate([self.base.reduce(index, positions, logits), _spaced_columns(logits)], axis=1)


def _with_hidden_states(plan: Plan) -> Plan:
    """Add the input of the layer that gives the logits, as the last output."""
    last = next(op for op in plan.ops if op.out.buffer == plan.outputs[0].buffer)
    if isinstance(last, Linear) and last.x.rows is RowKind.SELECTED:
        return replace(plan, outputs=(*plan.outputs, last.x))
    return plan


def _spaced_columns(matrix: Floats) -> Floats:
    return matrix[:, np.arange(_MOST_COLUMNS) * matrix.shape[1] // _MOST_COLUMNS]
