"""The routes that describe the server."""

import logging
import time
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from adjudge.decisions.questions import definition_of
from adjudge.loading.loader import LoadedModel
from adjudge.server.dispatcher import Dispatcher
from adjudge.server.exchange import Exchange, Reply, encode
from adjudge.server.failures import device_lost
from adjudge.server.metrics import CONTENT_TYPE, Metrics
from adjudge.server.registry import Registry
from adjudge.tasks.decide.routing import LanguageRouter
from adjudge.version import __version__

_KINDS = {"embedder": "An embedder", "reranker": "A reranker", "classifier": "A classifier"}

_log = logging.getLogger(__name__)


class Health(Struct, omit_defaults=True):
    """`loaded` and `device` are left out for a caller without the API key."""

    status: Literal["ok"]
    version: str
    loaded: list[str] | None = None
    device: str | None = None


class OpenAiModel(Struct):
    """`calibrated` has the ids of the questions in the model's calibration, and `questions` those that it stores."""

    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "adjudge"
    calibrated: list[str] | UnsetType = UNSET
    questions: dict[str, dict[str, Any]] | UnsetType = UNSET


class TypeSafeModel(Struct):
    """Checkpoints state no date, so `release_date` is the day on which the server loaded it."""

    name: str
    description: str
    release_date: str


class Models(Struct):
    """The same models twice: `data` is for OpenAI's clients, and `models` for TypeSafe's."""

    data: list[OpenAiModel]
    models: list[TypeSafeModel]
    object: Literal["list"] = "list"


class Status:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._registry, self._dispatcher, self._metrics = registry, dispatcher, metrics
        self._logged: str | None = None

    def is_lost(self) -> bool:
        """Whether a device is lost. The cause names hardware, so it goes only to the log, and only once."""
        cause = self._registry.lost()
        if cause and cause != self._logged:
            _log.error("the server is unhealthy: %s", cause)
        self._logged = cause
        return cause is not None

    async def health(self, exchange: Exchange) -> Reply:
        if self.is_lost():
            raise device_lost()
        health = Health("ok", __version__)
        if exchange.authorized:
            health.loaded = [self._registry.variants.get(each.name, each.name) for each in self._registry.checkpoints]
            health.device = self._registry.first.decider.executor.backend
        return Reply(encode(health))

    async def ready(self, _: Exchange) -> Reply:
        """The port opens only once the models are loaded and warm, so loading is no way to be unready."""
        if self.is_lost():
            raise device_lost()
        self._dispatcher.check_room()
        return Reply(encode(Health("ok", __version__)))

    async def metrics(self, _: Exchange) -> Reply:
        return Reply(self._metrics.render(), content_type=CONTENT_TYPE)

    async def models(self, _: Exchange) -> Reply:
        models, created = self._registry.models, self._registry.created
        day = time.strftime("%Y-%m-%d", time.gmtime(created))
        cards = [TypeSafeModel(name, _description(model), day) for name, model in models.items()]
        return Reply(encode(Models(list(map(self._entry, models.values())), cards)))

    async def model(self, exchange: Exchange) -> Reply:
        name = exchange.scope["path_params"]["model"]
        model = self._registry.named(name) or self._registry.named(name.rstrip("/"))
        if not model:
            raise self._registry.unknown(name)
        return Reply(encode(self._entry(model)))

    def _entry(self, model: LoadedModel) -> OpenAiModel:
        rules = model.decider.fitted
        questions = {question.id: definition_of(question) for question in model.decider.questions}
        return OpenAiModel(
            model.name, self._registry.created, calibrated=list(rules) or UNSET, questions=questions or UNSET
        )


def _description(loaded: LoadedModel) -> str:
    generator = loaded.generator
    if generator:
        decoder, executor = generator.decoder, generator.engine.executors[0]
        return (
            f"A {decoder.architecture} language model of {decoder.parameters:,} parameters with a context of "
            f"{generator.context:,} tokens, {executor.backend} {executor.precision}"
        )
    model = loaded.decider
    if isinstance(model, LanguageRouter):
        return f"{model.english.name} for English states, and {model.multilingual.name} for all others"
    family, executor = model.family, model.executor
    kind = _KINDS.get(family.name, f"A {family.name} decision model")
    return f"{kind} of {family.parameters:,} parameters, {executor.backend} {model.precision}"
