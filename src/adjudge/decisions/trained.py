"""A trained model's folder: `trained.json`, and the file of tensors that it names by its digest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from adjudge.checkpoint.cache import file_digest
from adjudge.checkpoint.config import Size, refuse_lfs_pointer
from adjudge.checkpoint.location import TRAINED_CONFIG
from adjudge.checkpoint.weights.safetensors import read_tensors
from adjudge.checkpoint.weights.tensor import Floats, Weights
from adjudge.decisions.calibration import Calibration, FittedRule, Share
from adjudge.decisions.heads import NO_LABEL, Blend, RowIndex, RowLabels, TrainedHead
from adjudge.decisions.questions import Question, parse_question
from adjudge.decisions.stored import as_stored, read_json
from adjudge.errors import CheckpointError, FileError, RequestError, quote

FORMAT, VERSION = "adjudge-trained", 1

_FIX = "copy the folder again, or run `adjudge train` again"

_Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class StoredBase(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The model whose features the heads read."""

    source: str  # a repository id, or an absolute path
    revision: str | None = None  # of a repository
    relative: str | None = None  # a path's way from the trained folder, for when the two are moved together
    variant: str | None = None
    digest: _Digest


class StoredHead(msgspec.Struct, frozen=True, kw_only=True):
    """Its tensors are named `heads.N.` and its index's `indexes.N.`, each by its place."""

    rule: FittedRule  # with the question
    least_familiarity: float  # of a text that needs no review
    index: Annotated[int, Meta(ge=0)]
    names: list[Annotated[int, Meta(ge=NO_LABEL, le=2**24)]]
    gamma: Annotated[float, Meta(gt=0, le=100)]
    blend: Blend
    # Only people read these.
    labelled_rows: int
    commonest: Share  # the accuracy of always giving the commonest label
    accuracy_before: Share | None  # None where the base cannot answer the question
    accuracy_after: Share


class TrainedConfig(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    base: StoredBase
    precision: str  # as `answering_precision` names it
    max_len: Size | None
    head_max_len: Size | None
    max_error: Share
    confidence: Share
    heads_digest: _Digest
    questions: Annotated[dict[str, StoredHead], Meta(min_length=1)]

    @property
    def heads_file(self) -> str:
        """New heads never overwrite old ones, so replacing `trained.json` replaces the whole model at once."""
        return f"heads-{self.heads_digest[:16]}.safetensors"

    def calibration(self, model: str) -> Calibration:
        """Return its thresholds in the form that a report takes."""
        rules = {name: stored.rule for name, stored in self.questions.items()}
        return Calibration(
            model=model, model_digest="", max_error=self.max_error, confidence=self.confidence, questions=rules
        )


@dataclass(frozen=True, eq=False)
class TrainedQuestion:
    question: Question
    index: RowIndex
    head: TrainedHead
    stored: StoredHead


def is_trained(folder: Path) -> bool:
    return (folder / TRAINED_CONFIG).exists()


def read_trained_config(folder: Path) -> TrainedConfig:
    path = folder / TRAINED_CONFIG
    try:
        return as_stored(path, read_json(path), FORMAT, VERSION, TrainedConfig, _FIX)
    except FileError as error:
        raise CheckpointError(str(error)) from error


def stored_questions(folder: Path, config: TrainedConfig) -> tuple[Question, ...]:
    try:
        return tuple(parse_question(name, stored.rule.question) for name, stored in config.questions.items())
    except RequestError as error:
        raise CheckpointError(f"{folder / TRAINED_CONFIG} is damaged: {error}; {_FIX}") from None


def read_heads(folder: Path, config: TrainedConfig) -> list[TrainedQuestion]:
    path = folder / config.heads_file
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; {_FIX}")
    if file_digest(path) != config.heads_digest:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        raise CheckpointError(f"{path} is damaged: its digest is not the one in {TRAINED_CONFIG}; {_FIX}")
    weights = Weights(path, read_tensors(path))
    indexes = {number: _read_index(weights, number) for number in {each.index for each in config.questions.values()}}
    heads = []
    for place, question in enumerate(stored_questions(folder, config)):
        stored = config.questions[question.id]
        index = indexes[stored.index]
        heads.append(TrainedQuestion(question, index, _read_head(weights, place, question, stored, index), stored))
    return heads


def tensors_of(indexes: list[RowIndex], heads: list[TrainedHead]) -> dict[str, np.ndarray]:
    """Return what `read_heads` reads. Labels are whole numbers in float32, which any reader of weights takes."""
    tensors: dict[str, np.ndarray] = {}
    for place, index in enumerate(indexes):
        own: dict[str, np.ndarray] = {"centre": index.centre, "scale": index.scale, "rows": index.rows}
        tensors |= {f"indexes.{place}.{name}": values for name, values in own.items()}
    for place, head in enumerate(heads):
        own = {"labels": head.rows.labels.astype(np.float32), "weights": head.weights, "bias": head.bias}
        tensors |= {f"heads.{place}.{name}": values for name, values in own.items()}
    return tensors


def _read_index(weights: Weights, number: int) -> RowIndex:
    prefix = f"indexes.{number}"
    rows, width = _matrix_shape(weights, f"{prefix}.rows")
    centre, scale = (_floats(weights, f"{prefix}.{name}", width) for name in ("centre", "scale"))
    return RowIndex(centre, scale, _floats(weights, f"{prefix}.rows", rows, width).astype(np.float16))


def _read_head(weights: Weights, place: int, question: Question, stored: StoredHead, index: RowIndex) -> TrainedHead:
    prefix, options, count = f"heads.{place}", len(question.options), len(index.rows)
    landmarks = _matrix_shape(weights, f"{prefix}.weights")[1]
    rows = RowLabels(_floats(weights, f"{prefix}.labels", count).astype(np.int32), np.array(stored.names, np.int32))
    fits = len(rows.names) == options and rows.names.max() < count and 0 < landmarks <= len(rows.members)
    if not (fits and NO_LABEL <= rows.labels.min() <= rows.labels.max() < options):
        raise CheckpointError(f"{weights.path} does not match the question {quote(question.id)}; {_FIX}")
    ridge, bias = _floats(weights, f"{prefix}.weights", options, landmarks), _floats(weights, f"{prefix}.bias", options)
    return TrainedHead(rows, ridge, bias, stored.gamma, stored.blend)


def _matrix_shape(weights: Weights, name: str) -> tuple[int, ...]:
    """Of a tensor that is missing or no matrix, return one that `take` then refuses."""
    shape = weights.tensors[name].shape if name in weights else ()
    return shape if len(shape) == 2 else (1, 1)


def _floats(weights: Weights, name: str, *shape: int) -> Floats:
    """Return a copy, so that the file can be replaced while the model runs."""
    return np.array(weights.take(name, *shape).to_float32())
