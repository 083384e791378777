"""The result of `adjudge train`: a head for each stored question, on the features of another model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import msgspec
import numpy as np

from adjudge.checkpoint.location import TRAINED_CONFIG, Location
from adjudge.checkpoint.sentence_modules import Normalize
from adjudge.checkpoint.weights.tensor import Floats, Tensor
from adjudge.decisions.heads import RowIndex
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.decisions.trained import TrainedConfig, TrainedQuestion, read_heads
from adjudge.errors import CheckpointError, RequestError, quote
from adjudge.families.embedder import Embedder
from adjudge.families.family import Family, Prompt, Reading, State
from adjudge.families.features import FeatureFamily
from adjudge.plan.batch import Outputs
from adjudge.plan.ops import Linear, Plan, RowKind, Value

_LISTED = 5


class Trained(FeatureFamily):
    name = "trained"

    def __init__(self, location: Location, config: TrainedConfig, base: Family) -> None:
        super().__init__(base, location)
        self.config = config
        self.budget = Budget(config.max_len, config.head_max_len).over(base.budget)
        self._heads = {each.question.id: each for each in read_heads(location.folder, config)}
        self.questions = tuple(each.question for each in self._heads.values())
        indexes = {each.index for each in self._heads.values()}
        self._multiplies_in_plan = False
        if isinstance(base, Embedder) and len(indexes) == 1 and _plan_gives_embedding(base):
            [index] = indexes
            self._check_width(index, base.dimensions)
            self._run_instead(_with_products(base.plan, index))
            self._multiplies_in_plan = True

    @cached_property
    def digest(self) -> str:
        """Its config has the digests of the heads and of the base, wherever that is kept."""
        config = msgspec.structs.replace(self.config, base=self.config.base.digest)
        return hashlib.sha256(msgspec.json.encode(config)).hexdigest()

    def find(self, question: Question) -> TrainedQuestion | None:
        """Return the head of a question, which may have another id, and its options in another order."""
        same_id = self._heads.get(question.id)
        if same_id and same_id.question is question:
            return same_id
        candidates = [same_id] if same_id else []
        return next((each for each in (*candidates, *self._heads.values()) if _is_same(each.question, question)), None)

    def can_answer(self, question: Question) -> bool:
        return self.find(question) is not None

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        """On an embedder, all of a request's questions have one prompt."""
        stored = self._require(question).question
        if not self.embeds or len(state.questions) < 2 or question not in state.questions:
            return super().prompt(stored, state, budget)
        if not state.prompts:
            shared = super().prompt(stored, state, budget)
            state.prompts.update(dict.fromkeys(state.questions, lambda: shared))
        return state.prompts[question]()

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        trained = self._require(question)
        vector, prior = self.features(trained.question, outputs)
        self._check_width(trained.index, vector.shape[1])
        logits, familiarity = trained.head.logits(trained.index.closeness(vector, self._products(outputs)), prior)
        own: list[float] = logits[0].tolist()
        if question.options is not trained.question.options:
            by_key = dict(zip((option.key for option in trained.question.options), own, strict=True))
            own = [by_key[option.key] for option in question.options]
        return Reading(own, is_strange=bool(familiarity[0] < trained.stored.least_familiarity))

    def _products(self, outputs: Sequence[Outputs]) -> Floats | None:
        if not self._multiplies_in_plan:
            return None
        [(pooled, products)] = outputs
        unit: Floats = products / np.sqrt(np.vecdot(pooled, pooled))[:, None]
        return unit

    def _require(self, question: Question) -> TrainedQuestion:
        trained = self.find(question)
        if trained:
            return trained
        if question.id in self._heads:
            problem = f"was trained for it with other instructions or options, which {TRAINED_CONFIG} has"
        else:
            more = f" and {len(self._heads) - _LISTED:,} more" if len(self._heads) > _LISTED else ""
            problem = f"was trained only for {', '.join(map(quote, list(self._heads)[:_LISTED]))}{more}"
        fix = "leave the questions out, or give --fallback a model for the others"
        raise RequestError(f"question {quote(question.id)}: {self.location.name} {problem}; {fix}")

    def _check_width(self, index: RowIndex, width: int) -> None:
        if len(index.centre) != width:
            problem = f"has heads for {len(index.centre):,} features, and its base gives {width:,}"
            raise CheckpointError(f"{self.location.folder} {problem}; run `adjudge train` again")


def _is_same(stored: Question, asked: Question) -> bool:
    same_words = (stored.type, stored.instructions) == (asked.type, asked.instructions)
    return same_words and (stored.options == asked.options or set(stored.options) == set(asked.options))


def _plan_gives_embedding(base: Embedder) -> bool:
    """Tell whether the plan's one output is the embedding, but for its length."""
    is_whole = len(base.plan.outputs) == 1 and base.head.pools_in_plan and base.dimensions == base.width
    return is_whole and all(isinstance(module, Normalize) for module, _ in base.setup.modules.chain)


def _with_products(plan: Plan, index: RowIndex) -> Plan:
    """Add the embedding's product with each stored row as an output. So a whole batch reads those rows only once."""
    [pooled] = plan.outputs
    out = Value(max(op.out.buffer for op in plan.ops) + 1, RowKind.SELECTED, len(index.rows))
    products = Linear(out, pooled, Tensor("stored rows", "F16", index.rows))
    return replace(plan, ops=(*plan.ops, products), outputs=(pooled, out))
