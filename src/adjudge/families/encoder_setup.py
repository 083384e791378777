"""Telling from an encoder's configs what it is for: embedding, reranking, classifying or NLI."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from adjudge.checkpoint.config import read_config
from adjudge.checkpoint.location import SENTENCE_CONFIG, TRANSFORMERS_CONFIG
from adjudge.checkpoint.sentence_modules import Dense, Modules, Pooling, SentenceSettings, read_modules
from adjudge.errors import CheckpointError, quote
from adjudge.families.pooling import RowMap, activation
from adjudge.models.architectures import encoder_architectures
from adjudge.models.encoder import EncoderConfig

Purpose = Literal["embedder", "reranker", "classifier", "nli"]
Problem = Literal["regression", "single_label_classification", "multi_label_classification"]

# Models with two labels merge contradiction and neutral.
_NEGATIVE_LABELS = ("contradiction", "not_entailment", "non_entailment")
_CLASSIFIER = "ForSequenceClassification"
_HEADLESS = ("Model", "ForMaskedLM", "ForPreTraining")  # how the class names end whose encoder can be used alone


class _CrossEncoder(msgspec.Struct):
    activation_fn: str | None = None


class _HeadSettings(msgspec.Struct):
    """The keys of config.json that are about the head."""

    model_type: str
    architectures: list[str] | None = None
    id2label: dict[str, str] | None = None
    num_labels: Annotated[int, msgspec.Meta(ge=1, le=2**20)] | None = None
    problem_type: Problem | None = None
    sentence_transformers: _CrossEncoder | None = None
    sbert_ce_default_activation_function: str | None = None


class EncoderSetup(msgspec.Struct, frozen=True):
    architecture: EncoderConfig
    modules: Modules  # for a folder without modules.json, those that sentence-transformers would assume
    labels: tuple[str, ...]  # an embedder has none
    problem: Problem | None
    rerank_activation: RowMap

    @property
    def purpose(self) -> Purpose:
        if not self.labels:
            return "embedder"
        if len(self.labels) == 1 and (self.labels == ("LABEL_0",) or self.problem == "regression"):
            return "reranker"
        return "nli" if self.nli_columns else "classifier"

    @property
    def nli_columns(self) -> tuple[int, int] | None:
        """The places of contradiction and entailment among the labels, if it has both."""
        names = [re.sub("[ -]", "_", label.lower()) for label in self.labels]
        negative = next((name for name in _NEGATIVE_LABELS if name in names), None)
        return (names.index(negative), names.index("entailment")) if negative and "entailment" in names else None


def read_setup(folder: Path) -> EncoderSetup:
    """Read and check a folder's configs. It needs no weights, so an unknown part is refused before a download."""
    modules = read_modules(folder)
    path = (modules.encoder if modules else folder) / TRANSFORMERS_CONFIG
    head, known = read_config(path, _HeadSettings), encoder_architectures()
    if head.model_type not in known:
        raise CheckpointError(
            f"{path}: adjudge does not run {quote(head.model_type)} models; use Laya, or an encoder of one of the "
            f"types {', '.join(known)}"
        )
    architecture = read_config(path, known[head.model_type])
    if modules is None:
        pooling = None if _has_classifier(path, head) else Pooling()
        modules = Modules(folder, pooling, (), False, SentenceSettings(), None, False)
    if modules.pooling and type(architecture).hidden_states is EncoderConfig.hidden_states:
        raise CheckpointError(f"{path}: adjudge runs {quote(head.model_type)} models only with a classification head")
    denses = [(module, place) for module, place in modules.chain if isinstance(module, Dense)]
    for dense, place in denses:
        activation(dense.activation_function, place)
    labels = () if modules.pooling else _labels(path, head)
    if modules.writes_scores:
        labels = _chain_labels(path, head, denses[-1][0].out_features if denses else 0)
    return EncoderSetup(
        architecture, modules, labels, head.problem_type, _rerank_activation(folder, head, modules, labels)
    )


def _has_classifier(path: Path, head: _HeadSettings) -> bool:
    if not head.architectures:
        return bool(head.id2label or head.num_labels)
    name = head.architectures[0]
    if not name.endswith((_CLASSIFIER, *_HEADLESS)):
        raise CheckpointError(
            f"{path} has the head of a {quote(name)}, which adjudge does not run; use a sequence classifier, a "
            "reranker or an embedder"
        )
    return name.endswith(_CLASSIFIER)


def _labels(path: Path, head: _HeadSettings) -> tuple[str, ...]:
    """transformers leaves its default of two numbered labels out of the file."""
    if not head.id2label:
        return _numbered(head.num_labels or 2)
    labels = tuple(head.id2label.get(str(index), "") for index in range(len(head.id2label)))
    if not all(map(str.strip, labels)):
        raise CheckpointError(f"{path}: id2label must name each label from 0 to {len(labels) - 1}; correct it")
    return labels


def _chain_labels(path: Path, head: _HeadSettings, count: int) -> tuple[str, ...]:
    if not 0 < count <= 2**20:
        raise CheckpointError(
            f"{path.parent} has no Dense module that writes a score for each label; use another model"
        )
    return _labels(path, head) if len(head.id2label or ()) == count > 1 else _numbered(count)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _rerank_activation(folder: Path, head: _HeadSettings, modules: Modules, labels: tuple[str, ...]) -> RowMap:
    """Return what CrossEncoder applies to a lone logit. Each version stored it in another place."""
    nested = head.sentence_transformers and head.sentence_transformers.activation_fn
    stated = modules.settings.activation_fn or nested or head.sbert_ce_default_activation_function
    where = folder / SENTENCE_CONFIG if modules.settings.activation_fn else modules.encoder / TRANSFORMERS_CONFIG
    return activation(stated if stated and len(labels) == 1 else "torch.nn.Sigmoid", where)
