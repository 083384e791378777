"""What Base Labs, pplx-decider, d3 and Clef share: a Qwen3.5 that reads one chat turn, written without its template."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from adjudge.checkpoint.location import LAYA_CONFIG, TRANSFORMERS_CONFIG, Location
from adjudge.checkpoint.text.tokenizer import Ids
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.decisions.content import Implied
from adjudge.decisions.questions import Question
from adjudge.errors import CheckpointError, quote
from adjudge.families.causal import CausalFamily
from adjudge.families.family import State
from adjudge.families.gguf_readout import reading_readout, require_template, stored_readout
from adjudge.models.decoder_configs import from_json

TURN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class QwenChatFamily(CausalFamily):
    """Pieces of a prompt meet only at a special token or after a newline, so they have the tokens of the whole."""

    system: ClassVar[str]  # the system message
    template_phrases: ClassVar[tuple[str, ...]] = ()  # that the template of llama.cpp's GGUF has, beside that message
    before_state: ClassVar[str] = ""
    after_state: ClassVar[str] = ""
    # A tokenizer.json may have Qwen2's split, which transformers replaces with one that keeps marks with their letters.
    splits: ClassVar[tuple[str, str]] = ("qwen2", "qwen35")  # the one that is replaced, and the one in use

    def __init__(self, location: Location, literal_text: bool, causal: bool = True) -> None:
        super().__init__(location, literal_text, causal)
        self._require_qwen(location.file or location.folder, self.decoder.architecture)
        self.tokenizer.replace_split(*self.splits)
        for marker in "<|im_start|>", "<|im_end|>":
            self._marker(marker)

    @classmethod
    def check_configs(cls, folder: Path) -> None:
        path = folder / TRANSFORMERS_CONFIG
        cls._require_qwen(path, from_json(path).model_type)

    @classmethod
    def check_gguf(cls, gguf: Gguf) -> None:
        super().check_gguf(gguf)
        with reading_readout(gguf.path):
            if not stored_readout(gguf):
                cls._require_prompt(gguf)

    @classmethod
    def _require_prompt(cls, gguf: Gguf) -> None:
        require_template(gguf, cls.name, cls.system, *cls.template_phrases)

    @classmethod
    def _require_qwen(cls, path: Path, architecture: str) -> None:
        if not architecture.startswith("qwen3_5"):
            problem = f"has the architecture {quote(architecture)}, and adjudge runs {cls.name} models only on Qwen3.5"
            raise CheckpointError(f"{path} {problem}; use another model of the family")

    def spell_state(self, text: str) -> str:
        return self.before_state + self._state_text(text) + self.after_state

    def _state_text(self, text: str) -> str:
        return text

    @cached_property
    def _opening(self) -> Ids:
        return self.tokenizer.encode(f"<|im_start|>system\n{self.system}<|im_end|>\n<|im_start|>user\n")

    def _cut(self, state: State, room: int) -> Ids:
        """Keep the start of the state, and the words that close it."""
        closing = self.tokenizer.encode(self.after_state)[:room]
        return state.ids[: room - len(closing)] + closing


def has_any(location: Location, names: tuple[str, ...]) -> bool:
    """Tell whether a folder has one of a family's files. A GGUF is not told by them, and Laya has a file of its own."""
    folder = location.folder
    return not location.file and not (folder / LAYA_CONFIG).exists() and any((folder / name).exists() for name in names)


def instructions_or(question: Question, default: str) -> str:
    """Return the instructions, or a family's words for none. A noul that has only its id is still asked by that."""
    is_bare = question.type == "noul" and not any(option.description for option in question.options)
    return default if isinstance(question.instructions, Implied) and not is_bare else question.instructions
