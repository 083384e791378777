"""The base of the families that read one text, or a pair, and give one row of numbers for it."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.location import TOKENIZER_CONFIG, Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.text.tokenizer_files import open_encoder_tokenizer
from adjudge.checkpoint.text.words import by_words
from adjudge.checkpoint.weights.safetensors import open_weights
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.decisions.questions import Option, Question
from adjudge.decisions.request import Budget
from adjudge.decisions.results import Cut
from adjudge.errors import RequestError, quote
from adjudge.families.encoder_setup import read_setup
from adjudge.families.family import EncoderFamily, Prompt, State, over_budget, state_over_budget
from adjudge.families.pooling import PooledHead
from adjudge.plan.batch import Outputs, TokenSequence


class _TokenizerLimits(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 where there is none
    truncation_side: str = "right"


class TextEncoder(EncoderFamily):
    """A subclass's name is the purpose that `read_setup` finds in its configs."""

    def __init__(self, location: Location, literal_text: bool) -> None:
        super().__init__(location, literal_text)
        self.setup = read_setup(location.folder)
        architecture, modules = self.setup.architecture, self.setup.modules
        self.labels = self.setup.labels
        self.prompts = {name: text or "" for name, text in modules.settings.prompts.items()}
        self.default_prompt = self.prompts.get(modules.settings.default_prompt_name or "", "")

        weights = open_weights(modules.encoder)
        self.head: PooledHead | None = None  # None where the architecture's own head gives logits
        if modules.pooling:
            self.head = PooledHead(architecture, weights, modules.pooling, modules.chain, any(self.prompts.values()))
            self.plan, self.parameters, self.width = self.head.plan, self.head.parameters, self.head.width
        else:
            self.plan = architecture.classifier(weights, len(self.labels))
            self.parameters, self.width = weights.parameters, len(self.labels)

        self.tokenizer = open_encoder_tokenizer(
            modules.encoder, architecture.vocab_size, literal_text, modules.lower_case
        )
        self._encode = by_words(self.tokenizer.encode, self.tokenizer.path)
        self.before, self.after = self.tokenizer.single_frame()
        path = modules.encoder / TOKENIZER_CONFIG
        limits = read_config(path, _TokenizerLimits) if path.exists() else _TokenizerLimits()
        self.max_positions = architecture.max_tokens
        stated = modules.max_seq_length or limits.model_max_length or 0
        self.budget = Budget(int(stated) if 1 <= stated < self.max_positions else self.max_positions)
        self.keeps_end = limits.truncation_side == "left"  # of a text that is cut

    @classmethod
    def recognises(cls, location: Location) -> bool:
        """These families come last, so this also raises the reason why a model is of none."""
        return read_setup(location.folder).purpose == cls.name

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        read_setup(folder)

    def spell_state(self, text: str) -> str:
        return self.default_prompt + text

    def encode_state(self, text: str) -> Ids:
        return self._encode(text)

    def encode_many(self, texts: Sequence[str]) -> list[Ids]:
        """Tokenize texts from remembered words where that is exact, and else in one call of the library."""
        if self._encode == self.tokenizer.encode:
            return self.tokenizer.encode_many(texts)
        return list(map(self._encode, texts))

    def sequence(self, first: Ids, second: Ids | None = None) -> TokenSequence:
        """Frame a text's tokens, or those of a pair, with the special ones."""
        if second is None:
            return self.setup.architecture.sequence(self.before + first + self.after)
        return self.setup.architecture.sequence(*self.tokenizer.pair(first, second))

    def room(self, max_len: int, is_pair: bool = False) -> int:
        """Return how many tokens of text fit a sequence beside the special ones."""
        frame = self.tokenizer.pair_frame() if is_pair else (self.before, self.after)
        return max_len - sum(map(len, frame))

    def pool(self, outputs: Outputs, prompt: str) -> Outputs:
        """Shrink a sequence's outputs to one row each, unless the plan has. Its text started with `prompt`."""
        if self.head is None or self.head.pools_in_plan:
            return outputs
        return self.head.pool(outputs, len(self.before + self.tokenizer.encode_recurring(prompt)) if prompt else 0)

    def rows(self, pooled: Sequence[Outputs]) -> Floats:
        """Return [texts, width]: logits, or embeddings before any last Normalize."""
        if not pooled:
            return np.empty((0, self.width), np.float32)
        return self.head.vectors(pooled) if self.head else np.concatenate([logits for (logits,) in pooled])

    def logits(self, outputs: Sequence[Outputs]) -> list[list[float]]:
        """Return each sequence's logits, for a text that had the default prompt."""
        logits: list[list[float]] = self.rows([self.pool(each, self.default_prompt) for each in outputs]).tolist()
        return logits

    def lone_state(self, question: Question, state: State, budget: Budget) -> Prompt:
        """Return the prompt that holds only the state. All questions share it, and the engine runs it once."""
        assert budget.max_len
        room = self.room(budget.max_len)
        if room < 1:
            problem = f"max_len {budget.max_len} leaves no room for the state"
            raise over_budget(question, problem, "raise it", truncation_helps=False)
        if len(state.ids) > room and not budget.allow_truncation:
            raise state_over_budget(question, state, room, budget.max_len)
        return Prompt([self.sequence(state.fitted(room))], Cut(state=max(0, len(state.ids) - room)))

    def state_pairs(self, question: Question, state: State, budget: Budget, texts: Sequence[str]) -> Prompt:
        """Return a sequence of the state and each text. Only the state is ever cut."""
        max_len = budget.max_len
        assert max_len
        seconds = [self.tokenizer.encode_recurring(text) for text in texts]
        shared = self.room(max_len, is_pair=True)
        room = shared - max(map(len, seconds))
        if room < 0:
            problem = f"its instructions and one option have {max_len - room:,} tokens, and max_len is {max_len:,}"
            raise over_budget(question, problem, "shorten them", truncation_helps=False)
        if len(state.ids) > room and not budget.allow_truncation:
            raise state_over_budget(question, state, room, max_len)
        sequences = [self.sequence(state.fitted(shared - len(second)), second) for second in seconds]
        return Prompt(sequences, Cut(state=max(0, len(state.ids) - room)))

    def require_choice(self, question: Question) -> None:
        if question.type != "choice":
            raise RequestError(
                f"question {quote(question.id)}: this {self.name} only matches the state with the options of a "
                f"choice, and cannot answer a {question.type}; describe each answer as an option, or use an NLI model"
            )


def option_text(option: Option) -> str:
    """Return an option as plain words, which is what these models were trained to match."""
    label = option.label.replace("_", " ")
    return f"{label}: {option.description}" if option.description else label
