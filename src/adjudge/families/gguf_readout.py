"""How a GGUF names its family and stores that family's readout.

llama.cpp refuses a tensor that it does not know, so adjudge puts all of a readout in metadata. Under
`adjudge.decision.` are `version`, `family`, `settings` (JSON) and any float arrays of the family's own. Only
Clef's head is too large for that, and is tensors under the names that llama.cpp gives them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from adjudge.checkpoint.config import Positive
from adjudge.checkpoint.weights.gguf import Gguf
from adjudge.decisions.questions import QUESTION_TYPES, QuestionType
from adjudge.errors import CheckpointError, first_line, quote

StatedFamily = tuple[Literal["adjudge", "llama.cpp"], str]  # whose converter wrote the file, and the family's name
Temperatures = Annotated[dict[QuestionType, Positive], msgspec.Meta(min_length=len(QUESTION_TYPES))]

_PREFIX = "adjudge.decision."
_VERSION = 1


class _Stored(msgspec.Struct):
    family: str
    settings: str


def stated_family(gguf: Gguf) -> StatedFamily | None:
    """Return the family that a GGUF names, in adjudge's metadata or else in llama.cpp's."""
    with reading_readout(gguf.path):
        stored = stored_readout(gguf)
    if stored:
        return "adjudge", stored["family"]
    name = gguf.metadata.get(f"{llama_cpp_prefix(gguf)}type")
    return None if name is None else ("llama.cpp", str(name))


def stored_readout(gguf: Gguf) -> dict[str, Any]:
    """Return what `readout_metadata` wrote, which is nothing in another converter's file."""
    stored = metadata_under(gguf, _PREFIX)
    if stored:
        version = stored.get("version")
        if str(version) != str(_VERSION):
            raise ValueError(f"its format has version {quote(version)}; upgrade adjudge, or convert the model again")
        msgspec.convert(stored, _Stored)
    return stored


def readout_metadata(family: str, settings: object, **arrays: list[float]) -> dict[str, Any]:
    values = {"version": _VERSION, "family": family, "settings": msgspec.json.encode(settings).decode(), **arrays}
    return {_PREFIX + key: value for key, value in values.items()}


def stated_temperatures(gguf: Gguf) -> Temperatures:
    """Return the temperature that llama.cpp's metadata gives each type of question."""
    stated = metadata_under(gguf, f"{llama_cpp_prefix(gguf)}temperature.")
    temperatures: Temperatures = msgspec.convert(dict.fromkeys(QUESTION_TYPES, 1.0) | stated, Temperatures)
    return temperatures


def require_template(gguf: Gguf, family: str, *phrases: str) -> None:
    """Raise unless llama.cpp's template has these phrases. One type of its files can have several prompts."""
    template = str(gguf.metadata.get("tokenizer.chat_template.systemone", ""))
    for phrase in phrases:
        if phrase not in template:
            raise ValueError(f"its prompt is not {family}'s, since its systemone template lacks {quote(phrase, 40)}")


def llama_cpp_prefix(gguf: Gguf) -> str:
    return f"{gguf.metadata.get('general.architecture')}.decision."


def metadata_under(gguf: Gguf, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): gguf.metadata[key] for key in gguf.metadata if key.startswith(prefix)}


@contextmanager
def reading_readout(path: Path) -> Iterator[None]:
    """Report a bad value in the block as a fault of that file."""
    try:
        yield
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        problem = f"is not a decision model that adjudge can read: {first_line(error)[:200]}"
        raise CheckpointError(f"{path} {problem}") from error
