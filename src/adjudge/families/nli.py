"""Zero-shot decisions from a classifier trained on natural language inference. The state is the premise."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.location import TRANSFORMERS_CONFIG, Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.text.tokenizer_files import open_encoder_tokenizer
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.decisions.questions import Question
from adjudge.decisions.request import Budget
from adjudge.decisions.results import Cut
from adjudge.errors import CheckpointError, quote
from adjudge.families.family import EncoderFamily, Prompt, Reading, State, over_budget, state_over_budget
from adjudge.models.architectures import encoder_architectures
from adjudge.models.encoder import EncoderConfig
from adjudge.plan.batch import Outputs

# Models with two labels merge contradiction and neutral.
_NEGATIVE_LABELS = ("contradiction", "not_entailment", "non_entailment")


class _Labelled(msgspec.Struct):
    model_type: str
    id2label: dict[str, str] = {}


class NliConfig(msgspec.Struct):
    architecture: EncoderConfig
    labels: int
    entailment: int
    contradiction: int


def _read_config(folder: Path) -> NliConfig:
    path = folder / TRANSFORMERS_CONFIG
    config = read_config(path, _Labelled)
    known = encoder_architectures()
    if config.model_type not in known:
        raise CheckpointError(
            f"{path}: adjudge does not run {quote(config.model_type)} models; use Laya, or a BART or ModernBERT "
            "classifier trained on NLI"
        )
    architecture = read_config(path, known[config.model_type])
    names = [re.sub("[ -]", "_", config.id2label.get(str(i), "").lower()) for i in range(len(config.id2label))]
    negative = next((name for name in _NEGATIVE_LABELS if name in names), None)
    if "entailment" not in names or negative is None:
        raise CheckpointError(
            f"{path} is not an NLI classifier's: its id2label needs entailment, and contradiction or not_entailment"
        )
    return NliConfig(architecture, len(names), names.index("entailment"), names.index(negative))


class Nli(EncoderFamily):
    name = "nli"

    def __init__(self, location: Location, literal_text: bool) -> None:
        super().__init__(location, literal_text)
        self._config = _read_config(location.folder)
        architecture, weights = self._config.architecture, open_weights(location.folder)
        self.plan = architecture.classifier(weights, self._config.labels)
        self.parameters = weights.parameters
        self.max_positions = architecture.max_tokens
        self.budget = Budget(self.max_positions)
        self.tokenizer = open_encoder_tokenizer(location.folder, architecture.vocab_size, literal_text)
        self._frame_tokens = sum(map(len, self.tokenizer.pair_frame()))

    @classmethod
    def recognises(cls, location: Location) -> bool:
        """It takes any model, so that its config is read and the reason for a refusal is named."""
        return True

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        _read_config(folder)

    def encode_state(self, text: str) -> Ids:
        return self.tokenizer.encode(text)

    def prompt(self, question: Question, state: State, budget: Budget) -> Prompt:
        """Return a sequence for each hypothesis. Only the state is ever cut."""
        max_len = budget.max_len
        assert max_len
        hypotheses = [self.tokenizer.encode_recurring(text) for text in _hypotheses(question)]
        rooms = [max_len - self._frame_tokens - len(hypothesis) for hypothesis in hypotheses]
        room = min(rooms)
        if room < 0:
            problem = f"its instructions and one option have {max_len - room:,} tokens, and max_len is {max_len:,}"
            raise over_budget(question, problem, "shorten them", truncation_helps=False)
        if len(state.ids) > room and not budget.allow_truncation:
            raise state_over_budget(question, state, room, max_len)
        sequences = [
            self._config.architecture.sequence(*self.tokenizer.pair(state.fitted(own), hypothesis))
            for hypothesis, own in zip(hypotheses, rooms, strict=True)
        ]
        return Prompt(sequences, Cut(state=max(0, len(state.ids) - room)))

    def read(self, question: Question, outputs: Sequence[Outputs]) -> Reading:
        logits = [matrix[0].tolist() for (matrix,) in outputs]
        if question.type == "noul":
            return Reading([logits[0][self._config.contradiction], logits[0][self._config.entailment]])
        return Reading([each[self._config.entailment] for each in logits])


def _hypotheses(question: Question) -> list[str]:
    if question.type == "noul":
        return [question.instructions]
    texts = (option.text if question.type == "choice" else option.description for option in question.options)
    return [f"{question.instructions} {text}" for text in texts]
